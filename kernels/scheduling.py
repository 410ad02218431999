"""Turns a graph into a program. Branches and loops become steps that hold blocks of steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from stillframe.ir.graph import Graph, Node, result
from stillframe.ir.ops.control import bind, cond, loop
from stillframe.ir.ops.indexing import scatter
from stillframe.ir.ops.reductions import matmul
from stillframe.ir.ops.sources import constant
from stillframe.ir.ops.views import afresh, permute, update
from stillframe.ir.sizes import Size, Symbol, product, symbols_in
from stillframe.ir.types import ArrayType
from stillframe.kernels.arena import plan_arena
from stillframe.kernels.banding import band
from stillframe.kernels.folding import join_folds
from stillframe.kernels.loops import (
    Barrier,
    Bind,
    Branch,
    Program,
    Region,
    Repeat,
    Seed,
    copy_loop,
)
from stillframe.kernels.lowering import Lowering


def schedule(graph: Graph, renders: Callable[[Node], bool], for_caches: bool = True) -> Program:
    """`renders` says whether the renderer has code for a node that does arithmetic."""
    inputs = [Region.fresh(node.type, node.attrs.get("strides")) for node in graph.inputs]
    outputs = [Region.fresh(node.type) for node in graph.outputs]
    program = Program([region.buffer for region in inputs], graph.symbols, outputs, for_caches)
    wanted = (*graph.outputs, *graph.writes.values())
    placement, values = _Block(program, renders).run(graph, inputs, wanted, own=set())
    for value, target in zip(values, outputs):
        placement.output(value, target)
    for value, node in zip(values[len(outputs) :], graph.writes):
        placement.write_input(value, inputs[graph.inputs.index(node)])
    program.steps = placement.finish()
    if for_caches:
        join_folds(program)
        band(program)
    plan_arena(program)
    return program


class _Block(Lowering):
    def lower(self, node: Node) -> None:
        if node.op is cond:
            self.branch(node)
        elif node.op is loop:
            self.repeat(node)
        elif node.op is afresh:
            self.regions[node] = self.region(node.inputs[0])
            self.steps.append(Barrier([], []))
        elif node.op is bind:
            self.regions[node] = self.region(node.inputs[0])
            self.steps.append(Bind([self.regions[node]], [], _symbol(node.attrs["symbol"])))
        else:
            super().lower(node)

    def seeds(self, node: Node, changed: dict[int, Region]) -> tuple[list[Region], list[Seed]]:
        """What a region reads for each operand. Those at `changed` it may overwrite."""
        for at, operand in enumerate(node.inputs):
            self.uses[operand] += at not in changed
        seeds = [self.seed(node.inputs[at], region) for at, region in changed.items()]
        for at, operand in enumerate(node.inputs):
            self.uses[operand] -= at not in changed
        return [changed.get(at) or self.region(x) for at, x in enumerate(node.inputs)], seeds

    def branch(self, node: Node) -> None:
        results = self.results(node)
        changed = {at: results[position] for position, at in _passed_through(node).items()}
        operands, seeds = self.seeds(node, changed)
        own, blocks = {region.buffer for region in changed.values()}, []
        for arm in node.regions:
            lowering = _Block(self.program, self.renders)
            placement, values = lowering.run(arm, operands[1:], arm.outputs, own)
            for value, target in zip(values, results):
                if target.buffer in own:
                    placement.write_own(value, target, may_move=False)
                else:
                    placement.output(value, target)
            blocks.append(placement.finish())
        unchanged = [region for region in operands if region.buffer not in own]
        self.steps.append(Branch(unchanged, results, seeds=seeds, blocks=blocks))

    def repeat(self, node: Node) -> None:
        (body,), attrs, results = node.regions, node.attrs, self.results(node)
        (condition, *outputs), split = body.outputs, attrs["carried"]
        following, carried = outputs[:split], results[:split]
        operands, seeds = self.seeds(node, dict(enumerate(carried)))
        for at in range(split, len(operands)) if self.program.for_caches else ():
            if _is_transposed_factor(body, body.inputs[at]) and operands[at].strides[-1] == 1:
                operands[at] = self.column_major(operands[at])
        endless = condition.op is constant and any(condition.attrs["data"])
        again = None if endless else Region.fresh(condition.type)
        wanted = following if endless else [*following, condition]
        own = {region.buffer for region in carried}
        lowering = _Block(self.program, self.renders)
        for noted, stack in zip(outputs[split:], results[split:]):
            size = product(noted.shape)
            stack.buffer.size = (attrs["index"] + 1) * size  # so it grows with each pass
            row = Region(stack.buffer, noted.shape, stack.strides[1:], attrs["index"] * size)
            lowering.copies[noted].append(row)
        placement, values = lowering.run(body, operands, wanted, own)
        for value, target in zip(values, carried):
            placement.write_own(value, target, may_move=True)
        if again is not None:
            placement.output(values[-1], again)
        self.steps.append(
            Repeat(
                operands[split:],
                results,
                attrs["count"],
                again,
                _symbol(attrs["index"]),
                _symbol(attrs["passes"]),
                moves=placement.moves,
                seeds=seeds,
                blocks=[placement.finish()],
            )
        )

    def column_major(self, matrix: Region) -> Region:
        copy = Region.fresh(ArrayType(matrix.buffer.dtype, matrix.shape), (1, matrix.shape[0]))
        self.steps.append(copy_loop(copy, matrix))
        return copy


def _is_transposed_factor(body: Graph, matrix: Node) -> bool:
    """As in `x @ w.T`, where every pass would have to turn `w` over again."""
    turned = [node for node in body.nodes if matrix in node.inputs]
    users = [node for node in body.nodes if any(each in node.inputs for each in turned)]
    return (
        len(matrix.shape) == 2
        and bool(users)
        and all(node.op is permute for node in turned)
        and all(n.op is matmul and n.inputs[1] in turned and n.shape[-2] != 1 for n in users)
    )


def _symbol(size: Size) -> Symbol:
    (symbol,) = symbols_in(size)
    return symbol


def _passed_through(branch: Node) -> dict[int, int]:
    """For each result that some arm makes by writing to an operand, or not even that, which one."""
    found: dict[int, int] = {}
    for position, outputs in enumerate(zip(*(arm.outputs for arm in branch.regions))):
        for at in _origins(branch.regions, outputs) if outputs[0].shape else ():
            if at not in found.values():
                found.setdefault(position, at)
    return found


def _origins(arms: Sequence[Graph], outputs: Sequence[Node]) -> list[int]:
    """An arm that writes comes first: it would have to copy what an arm that does not may move."""
    roots = [(_before_writes(output), output, arm) for arm, output in zip(arms, outputs)]
    roots.sort(key=lambda each: each[0] is each[1])
    return [1 + arm.inputs.index(root) for root, _, arm in roots if root in arm.inputs]


def _before_writes(node: Node) -> Node:
    while True:
        source, index = node.inputs[0] if node.inputs else node, node.attrs.get("index", 0)
        if node.op in (update, scatter):
            node = source
        elif node.op is result and source.op is loop and index < source.attrs["carried"]:
            node = source.inputs[index]
        elif node.op is result and source.op is cond:
            origins = _origins(source.regions, [arm.outputs[index] for arm in source.regions])
            if not origins:
                return node
            node = source.inputs[origins[0]]
        else:
            return node
