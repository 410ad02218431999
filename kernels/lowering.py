"""Turns a graph into a schedule: which values get memory, and the loop that computes each.

Elementwise ops and views are not computed where they stand. They are functions of an index, and
are evaluated inside the loop of whatever stores them.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from stillframe.ir.graph import Graph, Node, result
from stillframe.ir.op import Elementwise, Reduction, View
from stillframe.ir.ops.control import cond
from stillframe.ir.ops.elementwise import add, multiply
from stillframe.ir.ops.indexing import gather, scatter
from stillframe.ir.ops.reductions import matmul, reduce_sum
from stillframe.ir.ops.sources import constant, iota
from stillframe.ir.ops.views import (
    Hop,
    Path,
    broadcast,
    broadcast_index,
    concatenate,
    follow_strides,
    update,
)
from stillframe.ir.sizes import Shape, product
from stillframe.ir.types import broadcast_shapes
from stillframe.kernels.fusion import fuse
from stillframe.kernels.loops import (
    Affine,
    Apply,
    Branch,
    Call,
    Expr,
    Literal,
    Loop,
    Place,
    Position,
    Product,
    Program,
    Region,
    Step,
    Store,
    copy_loop,
    loop_index,
)
from stillframe.kernels.memory import place_results, plan_arena

_DEEPEST = 48  # ops in one expression; fusion joins the pieces of a longer chain again


def schedule(graph: Graph, renders: Callable[[Node], bool]) -> Program:
    """`renders` says whether the renderer has code for a node that does arithmetic."""
    inputs = [Region.fresh(node.type, node.attrs.get("strides")) for node in graph.inputs]
    outputs = [Region.fresh(node.type) for node in graph.outputs]
    program = Program([region.buffer for region in inputs], graph.symbols, outputs)
    program.steps = _Lowering(program, renders).run(graph, inputs, outputs)
    plan_arena(program)
    return program


class _Lowering:
    def __init__(self, program: Program, renders: Callable[[Node], bool]) -> None:
        self.program, self.renders = program, renders
        self.steps: list[Step] = []
        self.regions: dict[Node, Region] = {}
        self.parts: dict[Node, Sequence[Region]] = {}  # of nodes with several results
        self.weight: dict[Node, int] = {}  # of the values that wait to be evaluated
        self.free: set[Node] = set()  # those of them that involve no arithmetic

    def run(self, graph: Graph, inputs: Sequence[Region], outputs: Sequence[Region]) -> list[Step]:
        self.regions.update(zip(graph.inputs, inputs))
        uses = Counter([*graph.roots, *(operand for n in graph.nodes for operand in n.inputs)])
        for node in graph.nodes:
            self.lower(node)
            if node in self.weight:
                shared = uses[node] > 1 and node not in self.free
                if shared or node.may_fail or self.weight[node] > _DEEPEST:
                    self.region(node)
        unclaimed = {buffer for step in self.steps for buffer in step.writes()}
        values = []
        for node in (*graph.outputs, *graph.writes.values()):
            region = self.regions.get(node)
            if region is None or not region.is_whole or region.buffer not in unclaimed:
                region = self.store(node)
            unclaimed.discard(region.buffer)
            values.append(region)
        steps = fuse(self.steps, keep={region.buffer for region in values})
        written = [inputs[graph.inputs.index(node)] for node in graph.writes]
        return place_results(steps, values, outputs, written)

    def lower(self, node: Node) -> None:
        op = node.op
        if op is result:
            self.regions[node] = self.parts[node.inputs[0]][node.attrs["index"]]
        elif op is constant and node.shape:
            self.regions[node] = Region.fresh(node.type)
            self.program.constants[self.regions[node].buffer] = node.attrs["data"]
        elif op in (constant, iota):
            self.defer(node, free=True)
        elif isinstance(op, View):
            self.view(node, op)
        elif op is gather:
            self.region(node.inputs[0])
            self.defer(node, free=False)
        elif op is update:
            self.update(node)
        elif op is concatenate:
            self.concatenate(node)
        elif op is cond:
            self.branch(node)
        elif op is scatter and (not node.attrs["add"] or self.renders(node)):
            self.scatter(node)
        elif not self.renders(node):
            self.call(node)
        elif isinstance(op, Reduction):
            self.reduce(node, op)
        elif op is matmul:
            self.product(node)
        else:
            for operand in node.inputs:
                self.before_broadcast(operand, node.shape)
            self.defer(node, free=False)

    # Values as functions of an index

    def defer(self, node: Node, free: bool) -> None:
        waiting = [operand for operand in node.inputs if operand not in self.regions]
        self.weight[node] = 1 + sum(self.weight[operand] for operand in waiting)
        if free and self.free.issuperset(waiting):
            self.free.add(node)

    def before_broadcast(self, node: Node, shape: Shape) -> None:
        """Compute a value once, rather than once for each element that it is stretched over."""
        if node not in self.free and product(node.shape) != product(shape):
            self.region(node)

    def view(self, node: Node, op: View) -> None:
        (operand,), hop = node.inputs, Hop(op, node.attrs["to"])
        if op is broadcast:
            self.before_broadcast(operand, node.shape)
        if operand in self.regions:
            window = _window(self.regions[operand], (hop,))
        elif op.index([0] * len(node.shape), operand.shape, hop.to) is not None:
            self.defer(node, free=True)
            return
        else:
            window = None
        if window is None:
            self.regions[operand] = self.store(operand)
            window = _window(self.regions[operand], (hop,))
        assert window is not None
        self.regions[node] = window

    def element(self, node: Node, index: Sequence[Affine], origin: Affine) -> Expr:
        """The value of `node`, broadcast as needed, at an index."""
        op, index = node.op, [origin + i for i in broadcast_index(index, node.shape)]
        if node in self.regions:
            return self.regions[node].at(index, origin)
        if op is constant:
            return Literal(node.attrs["data"], node.dtype)
        if op is iota:
            return Position(index[0])
        if isinstance(op, View):
            inner = op.index(index, node.inputs[0].shape, node.attrs["to"])
            return self.element(node.inputs[0], inner or (), origin)
        if op is gather:
            return self.picked(self.regions[node.inputs[0]], node.inputs[1:], index, origin)
        assert isinstance(op, Elementwise)
        args = tuple(self.element(operand, index, origin) for operand in node.inputs)
        return Apply(op, args, tuple(node.attrs.items()), node.dtype)

    def picked(
        self, region: Region, indices: Sequence[Node], index: Sequence[Affine], origin: Affine
    ) -> Place:
        split = len(index) - len(region.shape) + len(indices)
        picks = [self.element(each, index[:split], origin) for each in indices]
        return region.at(index[split:], origin, picks)

    # Values in memory

    def region(self, node: Node) -> Region:
        if node not in self.regions:
            self.regions[node] = self.store(node)
        return self.regions[node]

    def store(self, node: Node) -> Region:
        """Compute `node` into a new row-major buffer."""
        target = Region.fresh(node.type)
        self.steps.append(self.filling(target, node))
        return target

    def filling(self, target: Region, value: Node) -> Loop:
        index, origin = loop_index(target.shape)
        store = Store(target.at(index, origin), self.element(value, index, origin))
        return Loop(target.shape, [store])

    def update(self, node: Node) -> None:
        base, value = self.region(node.inputs[0]), node.inputs[1]
        self.regions[node] = out = Region.fresh(node.type)
        target = _window(out, node.attrs["path"])
        assert target is not None
        self.before_broadcast(value, target.shape)
        loop = self.filling(target, value)
        same_element = replace(loop.stores[0].place, buffer=base.buffer)
        if any(load.buffer is base.buffer and load != same_element for load in loop.loads()):
            # As in `x[1:] = x[:-1]`. Finish reading first, so that the write can be in place.
            loop = copy_loop(target, _stretched(self.store(value), target.shape))
        self.steps.append(replace(loop, partial=True, base=base))

    def scatter(self, node: Node) -> None:
        x, value, *indices = node.inputs
        base = self.region(x)
        self.regions[node] = out = Region.fresh(node.type)
        shape = broadcast_shapes(*(each.shape for each in indices)) + x.shape[len(indices) :]
        index, origin = loop_index(shape)
        place, element = (
            self.picked(out, indices, index, origin),
            self.element(value, index, origin),
        )
        if node.attrs["add"]:
            element = Apply(add, (place, element), (), node.dtype)
        self.steps.append(
            Loop(shape, [Store(place, element)], partial=True, base=base, ordered=True)
        )

    def concatenate(self, node: Node) -> None:
        self.regions[node] = out = Region.fresh(node.type)
        axis, start = node.attrs["axis"], out.offset
        for operand in node.inputs:
            target = Region(out.buffer, operand.shape, out.strides, start)
            self.steps.append(replace(self.filling(target, operand), partial=True))
            start = start + operand.shape[axis] * out.strides[axis]

    def reduce(self, node: Node, op: Reduction) -> None:
        (operand,) = node.inputs
        index, origin = loop_index(operand.shape)
        self.regions[node] = out = Region.fresh(node.type)
        place = _stretched(out, operand.shape).at(index, origin)
        store = Store(place, self.element(operand, index, origin))
        self.steps.append(Loop(operand.shape, [store], op, node.attrs["axes"]))

    def product(self, node: Node) -> None:
        *batch, rows, columns = node.shape
        a, b = (_stretched(self.region(x), (*batch, *x.shape[-2:])) for x in node.inputs)
        self.regions[node] = out = Region.fresh(node.type)
        if node.dtype.kind == "f" and not {0, 1} & {rows, columns, a.shape[-1]} and 0 not in batch:
            self.steps.append(Product([a, b], [out]))
            return
        # No element is reused, or there is no tile for the dtype: it is a sum of products.
        shape = (*node.shape, a.shape[-1])
        (*outer, i, j, k), origin = loop_index(shape)
        factors = a.at([*outer, i, k], origin), b.at([*outer, k, j], origin)
        store = Store(out.at([*outer, i, j], origin), Apply(multiply, factors, (), node.dtype))
        self.steps.append(Loop(shape, [store], reduce_sum, (len(shape) - 1,)))

    def call(self, node: Node) -> None:
        self.steps.append(Call([self.region(x) for x in node.inputs], self.results(node), node))

    def branch(self, node: Node) -> None:
        operands, results = [self.region(x) for x in node.inputs], self.results(node)
        lowerings = ((_Lowering(self.program, self.renders), arm) for arm in node.regions)
        arms = [lowering.run(arm, operands[1:], results) for lowering, arm in lowerings]
        self.steps.append(Branch(operands, results, arms))

    def results(self, node: Node) -> Sequence[Region]:
        self.parts[node] = [Region.fresh(each) for each in node.types]
        if node.types[:1] == (node.type,):
            self.regions[node] = self.parts[node][0]
        return self.parts[node]


def _window(region: Region, path: Path) -> Region | None:
    layout = follow_strides(path, region.shape, region.strides, region.offset)
    return layout and Region(region.buffer, *layout)


def _stretched(region: Region, shape: Shape) -> Region:
    window = _window(region, (Hop(broadcast, shape),))
    assert window is not None
    return window
