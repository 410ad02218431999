"""Turns straight-line code into steps: which values get memory, and the loop that computes each.

Elementwise ops and views are not computed where they stand. They are functions of an index, and
are evaluated inside the loop of whatever stores them.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from stillframe.ir.graph import Graph, Node, result
from stillframe.ir.op import Elementwise, Reduction, View
from stillframe.ir.ops.elementwise import add, maximum, multiply, negative, subtract
from stillframe.ir.ops.indexing import gather, positions, scatter
from stillframe.ir.ops.reductions import matmul, transposed
from stillframe.ir.ops.sources import constant, iota, size_value
from stillframe.ir.ops.views import (
    Hop,
    Path,
    broadcast,
    broadcast_index,
    concatenate,
    follow_strides,
    part,
    permute,
    update,
)
from stillframe.ir.sizes import Shape, example, product
from stillframe.ir.types import INDEX, ArrayType, broadcast_shapes, dense_strides
from stillframe.kernels import stages, unfolding
from stillframe.kernels.fusion import fuse
from stillframe.kernels.loops import (
    Affine,
    Apply,
    Buffer,
    Call,
    Compress,
    Expr,
    Literal,
    Loop,
    Place,
    Position,
    Product,
    Program,
    Region,
    Seed,
    Step,
    Store,
    copy_loop,
    loop_index,
    sum_of_products,
)
from stillframe.kernels.memory import Placement

_DEEPEST = 48  # ops in one expression; fusion joins the pieces of a longer chain again
_CHEAP, _CHEAPEST = (add, subtract, multiply, negative, maximum), 3  # and how many of them
_WORTH_SPARING = 16_384  # elements


class Lowering:
    def __init__(self, program: Program, renders: Callable[[Node], bool]) -> None:
        self.program, self.renders = program, renders
        self.steps: list[Step] = []
        self.regions: dict[Node, Region] = {}
        self.parts: dict[Node, Sequence[Region]] = {}  # of nodes with several results
        self.weight: dict[Node, int] = {}  # of the values that wait to be evaluated
        self.free: set[Node] = set()  # those of them that involve no arithmetic
        self.uses: Counter[Node] = Counter()  # that are still to come
        self.sources: dict[Node, set[Buffer]] = {}  # what a window, or a value that waits, reads
        self.readers: defaultdict[Buffer, list[Node]] = defaultdict(list)  # the reverse
        # Reshaped windows that overlap: each user gets its own copy, which it can keep in cache.
        self.unfolded: dict[Node, tuple[Node, Path]] = {}
        self.copies: defaultdict[Node, list[Region]] = defaultdict(list)  # to fill at once

    def run(
        self, graph: Graph, inputs: Sequence[Region], wanted: Sequence[Node], own: set[Buffer]
    ) -> tuple[Placement, list[Region]]:
        """Gives each `wanted` node a whole buffer, which is new or one of `own`."""
        self.regions.update(zip(graph.inputs, inputs))
        given = {region.buffer for region in inputs}
        self.uses.update([*wanted, *(operand for n in graph.nodes for operand in n.inputs)])
        for node in (*graph.inputs, *graph.nodes):
            self.uses.subtract(node.inputs)
            if node not in self.regions:
                self.lower(node)
            if isinstance(node.op, View) or node in self.weight:
                self.note_sources(node)
            if node in self.weight:
                shared = self.uses[node] + (node in self.copies) > 1 and node not in self.free
                shared = shared and (node in wanted or not self.is_cheap(node, given))
                if shared or node.may_fail or self.weight[node] > _DEEPEST:
                    self.region(node)
            for target in self.copies.get(node, ()):
                self.steps.append(replace(self.filling(target, node), partial=True))
        for node, held in self.regions.items():
            if node.inputs and not isinstance(node.op, View):
                held.buffer.origin = held.buffer.origin or node.origin
        unclaimed = own | {buffer for step in self.steps for buffer in step.writes()}
        values = []
        for node in wanted:
            region = self.regions.get(node)
            if region is None or not region.is_whole or region.buffer not in unclaimed:
                region = self.store(node)
            unclaimed.discard(region.buffer)
            values.append(region)
        kept = {region.buffer for region in values}
        return Placement(fuse(self.steps, kept), kept, own), values

    def lower(self, node: Node) -> None:
        op = node.op
        if op is result:
            self.regions[node] = self.parts[node.inputs[0]][node.attrs["index"]]
        elif op is constant and node.shape:
            self.regions[node] = Region.fresh(node.type)
            self.program.constants[self.regions[node].buffer] = node.attrs["data"]
        elif op in (constant, iota, size_value):
            self.defer(node, free=True)
        elif isinstance(op, View) and op is not part:
            self.view(node, op)
        elif op is gather:
            self.region(node.inputs[0])
            self.defer(node, free=False)
        elif op is update:
            self.update(node)
        elif op is concatenate:
            self.concatenate(node)
        elif op is positions:
            self.compress(node)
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
        self.regions.update((x, self.region(x)) for x in node.inputs if x in self.unfolded)
        waiting = [operand for operand in node.inputs if operand not in self.regions]
        self.weight[node] = 1 + sum(self.weight[operand] for operand in waiting)
        if free and self.free.issuperset(waiting):
            self.free.add(node)

    def is_cheap(self, node: Node, given: set[Buffer]) -> bool:
        """Whether to compute it at each use, from one temporary no larger than itself."""
        size = example(product(node.shape))
        large = [each for each in self.sources[node] if 4 * example(each.size) > size]
        if size < _WORTH_SPARING or len(large) != 1 or large[0] in given:
            return False
        pending, ops = [node], 0
        while pending and ops <= _CHEAPEST:
            each = pending.pop()
            if each not in self.regions and each not in self.free:
                ops += 1 if each.op in _CHEAP else 0 if isinstance(each.op, View) else _CHEAPEST + 1
                pending += each.inputs
        return (
            ops <= _CHEAPEST
            and example(large[0].size) * large[0].dtype.itemsize <= size * node.dtype.itemsize
        )

    def before_broadcast(self, node: Node, shape: Shape) -> None:
        """Compute a value once, rather than once for each element that it is stretched over."""
        if node not in self.free and product(node.shape) != product(shape):
            self.region(node)

    def view(self, node: Node, op: View) -> None:
        (operand,), hop = node.inputs, Hop(op, node.attrs["to"])
        if op is broadcast:
            self.before_broadcast(operand, node.shape)
        if operand in self.unfolded and op is permute:
            source, path = self.unfolded[operand]
            self.unfolded[node] = source, (*path, hop)
            return
        if operand in self.regions or operand in self.unfolded:
            held = self.region(operand)
            shown = window(held, (hop,))
            if shown is None and example(product(held.shape)) > 2 * example(held.buffer.size):
                self.unfolded[node] = operand, (hop,)
                return
        elif op.index([0] * len(node.shape), operand.shape, hop.to) is not None:
            self.defer(node, free=True)
            return
        else:
            shown = None
        if shown is None:
            self.regions[operand] = self.store(operand)
            shown = window(self.regions[operand], (hop,))
        assert shown is not None
        self.regions[node] = shown

    def element(self, node: Node, index: Sequence[Affine], origin: Affine) -> Expr:
        """The value of `node`, broadcast as needed, at an index."""
        op, index = node.op, [origin + i for i in broadcast_index(index, node.shape)]
        if node in self.regions or node in self.unfolded:
            return self.region(node).at(index, origin)
        if op is constant:
            return Literal(node.attrs["data"], node.dtype)
        if op is size_value:
            return Position(origin + node.attrs["size"])
        if op is iota:
            return Position(index[0])
        if isinstance(op, View) and op is not part:
            inner = op.index(index, node.inputs[0].shape, node.attrs["to"])
            return self.element(node.inputs[0], inner or (), origin)
        if op is gather:
            return self.picked(self.regions[node.inputs[0]], node.inputs[1:], index, origin)
        assert isinstance(op, Elementwise)
        args = tuple(self.element(operand, index, origin) for operand in node.inputs)
        return Apply(op, args, tuple(node.attrs.items()), node.dtype, node.origin)

    def picked(
        self, region: Region, indices: Sequence[Node], index: Sequence[Affine], origin: Affine
    ) -> Place:
        split = len(index) - len(region.shape) + len(indices)
        picks = [self.element(each, index[:split], origin) for each in indices]
        return region.at(index[split:], origin, picks)

    # Values in memory

    def note_sources(self, node: Node) -> None:
        def sources(each: Node) -> set[Buffer]:
            return {self.regions[each].buffer} if each in self.regions else self.sources[each]

        operands = [node] if node in self.regions else node.inputs
        self.sources[node] = {buffer for each in operands for buffer in sources(each)}
        for buffer in self.sources[node]:
            self.readers[buffer].append(node)

    def seed(self, old: Node, new: Region) -> Seed:
        """Prepare to change `old` in place: what is still wanted of it is taken out first."""
        is_fill = old not in self.regions and old in self.free and not self.sources[old]
        base = self.store(old) if is_fill else self.region(old)
        for node in self.readers.pop(base.buffer, ()):
            held = self.regions.get(node)
            lingers = self.uses[node] and (held is None or held.buffer is base.buffer)
            small = example(product(node.shape)) <= example(base.buffer.size)
            if lingers and small and base.is_whole and not (held and held.is_whole):
                self.regions[node] = self.store(node)
        return Seed(base, new.buffer)

    def region(self, node: Node) -> Region:
        if node in self.unfolded and node not in self.regions:
            source, path = self.unfolded[node]
            shown = window(self.store(source), path)
            assert shown is not None
            return shown
        if node not in self.regions:
            self.regions[node] = self.store(node)
        return self.regions[node]

    def store(self, node: Node) -> Region:
        """Compute `node` into a new row-major buffer."""
        target = Region.fresh(node.type)
        target.buffer.origin = node.origin
        self.steps.append(self.filling(target, node))
        return target

    def filling(self, target: Region, value: Node) -> Loop:
        index, origin = loop_index(target.shape)
        store = Store(target.at(index, origin), self.element(value, index, origin))
        return Loop(target.shape, [store])

    def update(self, node: Node) -> None:
        self.regions[node] = out = Region.fresh(node.type)
        seed, value = self.seed(node.inputs[0], out), node.inputs[1]
        target = window(out, node.attrs["path"])
        assert target is not None
        self.before_broadcast(value, target.shape)
        loop = self.filling(target, value)
        same_element = replace(loop.stores[0].place, buffer=seed.base.buffer)
        if any(load.buffer is seed.base.buffer and load != same_element for load in loop.loads()):
            # As in `x[1:] = x[:-1]`. Finish reading first, so that the write can be in place.
            loop = copy_loop(target, _stretched(self.store(value), target.shape))
        self.steps.append(replace(loop, partial=True, seeds=[seed]))

    def scatter(self, node: Node) -> None:
        x, value, *indices = node.inputs
        self.regions[node] = out = Region.fresh(node.type)
        seed = self.seed(x, out)
        shape = broadcast_shapes(*(each.shape for each in indices)) + x.shape[len(indices) :]
        index, origin = loop_index(shape)
        for operand in (value, *indices):  # a write may not change what later ones read
            loads = self.filling(Region.fresh(operand.type), operand).loads()
            if any(load.buffer is seed.base.buffer for load in loads):
                self.regions[operand] = self.store(operand)
        place = self.picked(out, indices, index, origin)
        element = self.element(value, index, origin)
        if node.attrs["add"]:
            element = Apply(add, (place, element), (), node.dtype)
        store = Store(place, element)
        self.steps.append(Loop(shape, [store], partial=True, seeds=[seed], ordered=True))

    def compress(self, node: Node) -> None:
        mask = self.region(node.inputs[0])
        mask = mask if mask.strides == (1,) else self.store(node.inputs[0])
        found, _ = self.results(node)
        found.buffer.size += Compress.SLACK
        self.steps.append(Compress([mask], self.parts[node]))

    def concatenate(self, node: Node) -> None:
        self.regions[node] = out = Region.fresh(node.type)
        axis, start = node.attrs["axis"], out.offset
        for operand in node.inputs:
            target = Region(out.buffer, operand.shape, out.strides, start)
            self.steps.append(replace(self.filling(target, operand), partial=True))
            start = start + operand.shape[axis] * out.strides[axis]

    def reduce(self, node: Node, op: Reduction) -> None:
        (operand,), axes = node.inputs, node.attrs["axes"]
        split = stages.split(operand.type, axes) if self.program.for_caches else None
        if split is None:
            index, origin = loop_index(operand.shape)
            value = self.element(operand, index, origin)
            self.regions[node] = self.fold(op, value, operand.shape, axes)
            return
        at, shape, first, second = split
        index, origin = loop_index(shape)
        joined = [*index[:at], index[at] * shape[at + 1] + index[at + 1], *index[at + 2 :]]
        partial = self.fold(op, self.element(operand, joined, origin), shape, first)
        total = self.fold(op, partial.at(*loop_index(partial.shape)), partial.shape, second)
        self.regions[node] = Region(total.buffer, node.shape, dense_strides(node.shape))

    def fold(self, op: Reduction, value: Expr, shape: Shape, axes: tuple[int, ...]) -> Region:
        kept = tuple(1 if at in axes else size for at, size in enumerate(shape))
        out = Region.fresh(ArrayType(value.dtype, kept))
        place = _stretched(out, shape).at(*loop_index(shape))
        self.steps.append(Loop(shape, [Store(place, value)], op, axes))
        return out

    def product(self, node: Node) -> None:
        *batch, rows, columns = node.shape
        if self.product_of_windows(node):
            return
        a, b = (_stretched(self.factor(x), (*batch, *x.shape[-2:])) for x in node.inputs)
        self.regions[node] = out = Region.fresh(node.type)
        if node.dtype.kind == "f" and not {0, 1} & {rows, columns, a.shape[-1]} and 0 not in batch:
            self.steps.append(Product([a, b], [out]))
        else:  # no element is reused, or there is no tile for the dtype
            self.steps.append(sum_of_products(a, b, out))

    def factor(self, node: Node) -> Region:
        """A product reads either layout of a matrix, so a transpose need not move anything."""
        waits = self.program.for_caches and node in self.weight and node not in self.regions
        if waits and node.op is permute and len(node.shape) - 1 in node.attrs["to"][-2:]:
            return _view(self.region(node.inputs[0]), permute, node.attrs["to"])
        return self.region(node)

    def product_of_windows(self, node: Node) -> bool:
        (a, b), (*batch, rows, columns) = node.inputs, node.shape
        if not (
            self.program.for_caches
            and b in self.unfolded
            and b not in self.regions
            and b.shape[:-2] == tuple(batch)
            and node.dtype.kind == "f"
            and unfolding.is_worth_turning(rows, a.shape[-1], columns)
        ):
            return False
        source, path = self.unfolded[b]
        found = unfolding.transposed(self.region(source), path)
        if found is None:
            return False
        tables = Buffer(INDEX, columns), Buffer(INDEX, a.shape[-1])
        self.program.constants.update(zip(tables, (found.rows, found.columns)))
        self.regions[node] = out = Region.fresh(node.type)
        factor = _stretched(self.region(a), (*batch, *a.shape[-2:]))
        self.steps.append(Product([found.region, _turned(factor)], [_turned(out)], tables))
        return True

    def call(self, node: Node) -> None:
        self.steps.append(Call([self.region(x) for x in node.inputs], self.results(node), node))

    def results(self, node: Node) -> Sequence[Region]:
        self.parts[node] = [Region.fresh(each) for each in node.types]
        if node.has_one_result:
            self.regions[node] = self.parts[node][0]
        return self.parts[node]


def window(region: Region, path: Path) -> Region | None:
    layout = follow_strides(path, region.shape, region.strides, region.offset)
    return layout and Region(region.buffer, *layout)


def _view(region: Region, op: View, to: object) -> Region:
    shown = window(region, (Hop(op, to),))
    assert shown is not None
    return shown


def _stretched(region: Region, shape: Shape) -> Region:
    return _view(region, broadcast, shape)


def _turned(region: Region) -> Region:
    return _view(region, permute, transposed(len(region.shape)))
