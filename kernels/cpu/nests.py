"""Renders a loop nest, with explicit vectors along one axis."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from stillframe.ir.op import Reduction
from stillframe.ir.ops.reductions import reduce_sum
from stillframe.ir.sizes import Size, example, product
from stillframe.ir.types import BOOL, INDEX, DType
from stillframe.kernels.axes import Axis, accesses, collapse, suitability
from stillframe.kernels.cpu.builder import Function, Module, Value
from stillframe.kernels.cpu.kernel import Emitter, Kernel
from stillframe.kernels.cpu.pairs import PART_OF
from stillframe.kernels.cpu.threads import thread_count
from stillframe.kernels.loops import (
    Affine,
    Apply,
    Expr,
    Literal,
    Loop,
    Place,
    Position,
    Store,
    subexpressions,
)

PARTIALS = 64  # the most pieces that a reduction of a whole array is cut into
_SHORT_STEPS = (1, -1, 2, 3, 4)  # which are worth loading whole and shuffling
_SHORT_SUM = 4096
_FEW_ROWS, _WIDE, _STRIP, _ROWS_AT_ONCE = 32, 128, 2048, 4


class _Lanes(NamedTuple):
    """Where the vectors lie. Masked-off lanes repeat lane 0, so they raise no new errors."""

    axis: int = -1
    width: int = 1
    mask: Value | None = None


class Nest:
    def __init__(self, module: Module, loop: Loop, in_parts: bool = False) -> None:
        self.loop = loop
        self.expressions = [*loop.expressions(), *(store.place for store in loop.stores)]
        self.accesses = accesses(loop)
        self.kept, self.folded = collapse(loop)
        sizes = (PART_OF.get(e.dtype, e.dtype).itemsize for e in self.expressions)
        self.width = module.target.vector_bytes // max(4, *sizes)
        self.stub = Axis(-1, 1)
        # A last axis of two or three would leave most lanes idle, so the one before it gets them.
        if loop.fold is None and len(self.kept) > 1 and _is_stub(self.kept[-1], self.kept[-2]):
            self.stub = self.kept.pop()
        outer, *inner = self.kept + self.folded or [Axis(-1, 1)]
        cost = sum(map(_cost, self.expressions)) * self.stub.extent
        self.kernel = Kernel(
            module, outer.extent, product(a.extent for a in inner) * cost, in_parts
        )
        self.kernel.shared &= not loop.ordered
        self.outer, self.k = outer, Emitter(self.kernel)
        if loop.fold is None:
            self._map()
        elif self._suits_folding_along():
            self._fold_along_vectors(loop.fold)
        else:
            self._fold_across_vectors(loop.fold)

    @property
    def leaves_partials(self) -> bool:
        """Each task then stores its share of the result, for the caller to combine."""
        return self.kernel.shared and not self.kept

    def _suits_folding_along(self) -> bool:
        if not self.folded or not self.kept or len(self.loop.stores) > 1:
            return bool(self.folded)
        along, across = (suitability(self.loop, axes) for axes in (self.folded, self.kept))
        return along >= across and not _is_stub(self.folded[-1], self.kept[-1])

    def start(self, code: Function, dtype: DType) -> Value:
        """A long float32 sum stays as accurate as NumPy's pairwise one by running in float64."""
        fold = self.loop.fold
        assert fold is not None
        terms = product(axis.extent for axis in self.folded)
        is_long = not isinstance(terms, int) or terms > _SHORT_SUM
        is_wide = fold is reduce_sum and dtype.kind in "fc" and is_long
        return code.const(fold.start(dtype), np.promote_types(dtype, float) if is_wide else dtype)

    # Iteration

    def _bounds(self, axis: Axis) -> tuple[Any, Any]:
        return self.kernel.bounds if axis is self.outer else (0, self.kernel.size(axis.extent))

    @contextlib.contextmanager
    def _loops(
        self, axes: Sequence[Axis], index: Mapping[int, Value]
    ) -> Iterator[dict[int, Value]]:
        with contextlib.ExitStack() as stack:
            yield {
                **index,
                **{a.number: stack.enter_context(self.kernel.loop(*self._bounds(a))) for a in axes},
            }

    def _lane_count(self, axis: Axis) -> int:
        """Several registers at once hide latency, unless they would spill or go unused."""
        simple = all(at.strides[axis.number] in (0, 1, -1) for at in self.accesses)
        simple &= not any(isinstance(e, Place) and e.indirect for e in self.expressions)
        simple &= not any(e.dtype in PART_OF for e in self.expressions)
        count = self.width * (1 if not simple else 4 if len(self.expressions) < 12 else 2)
        if isinstance(axis.extent, int):
            count = min(count, 1 << max(axis.extent - 1, 0).bit_length())
            tolerable = max(self.width - 1, axis.extent // 16)  # lanes beyond the end
            while count > self.width and -axis.extent % count > tolerable:
                count //= 2  # a short axis would spend much of its time in masked lanes
        return max(count, 4)  # LLVM would pad fewer with junk, which can raise errors

    def _vectors(
        self, axes: Sequence[Axis], index: Mapping[int, Value]
    ) -> Iterator[tuple[dict[int, Value], _Lanes]]:
        """Emits the loops over `axes`, pausing for the body of whole vectors, then of the rest."""
        if not axes or (self.loop.ordered and not self._is_row(axes[-1])):
            with self._loops(axes, index) as inner:
                yield inner, _Lanes()
            return
        with self._loops(axes[:-1], index) as outer:
            if axes[-1] is self.outer:
                self.kernel.multiple = self._lane_count(self.outer)
            yield from self._along(axes[-1], outer, *self._bounds(axes[-1]))

    def _is_row(self, axis: Axis) -> bool:
        """Whether a scatter writes consecutive elements along this axis, whatever its indices."""
        ((place, _, _),) = self.loop.stores
        indices = (each for index, _ in place.indirect for each in subexpressions(index))
        varying = (each.position for each in indices if isinstance(each, Place | Position))
        return place.position.strides[axis.number] == 1 and not any(
            at.strides[axis.number] != 0 for at in varying
        )

    def _along(
        self, axis: Axis, outer: Mapping[int, Value], start: Any, stop: Any
    ) -> Iterator[tuple[dict[int, Value], _Lanes]]:
        code, count, known = self.kernel, self._lane_count(axis), isinstance(stop, int)
        whole = stop - ((stop - start) & count - 1)
        if not known or whole:
            with code.loop(start, whole, count) as i:
                yield {**outer, axis.number: i}, _Lanes(axis.number, count)
        if not known or whole < stop:
            with code.loop(whole, stop, count) as i:
                mask = code.first_lanes(stop - i, count)
                yield {**outer, axis.number: i}, _Lanes(axis.number, count, mask)

    def _map(self) -> None:
        for index, lanes in self._vectors(self.kept, {}):
            for at in range(example(self.stub.extent)):
                fixed = {self.stub.number: at} if at else {}
                _Body(self.kernel, index | fixed, lanes).run(self.loop.stores)

    def _fold_along_vectors(self, fold: Reduction) -> None:
        code, stores, folds = self.kernel, self.loop.stores, self.loop.folds
        with self._loops(self.kept, {}) as outer:
            starts = [self.start(code, store.place.dtype) for store in stores[-folds:]]
            totals = [code.variable(each, self._lane_count(self.folded[-1])) for each in starts]
            for index, lanes in self._vectors(self.folded, outer):
                body = _Body(code, index, lanes)
                body.run(stores[:-folds])
                for store, start, total in zip(stores[-folds:], starts, totals):
                    term = self.k.cast(body.value(store.value), start.dtype)
                    term = term if lanes.mask is None else code.where(lanes.mask, term, start)
                    total.set(combine(code, fold, total.get(), term))
            for (place, _, _), total in zip(stores[-folds:], totals):
                result = combine_lanes(code, fold, total.get())
                if self.leaves_partials:
                    task = code.args[1] / code.argument("grain", INDEX)
                    code.store(result, code.offset(code.argument("partials"), task, total.dtype))
                else:
                    _Body(code, outer, _Lanes()).store(place, self.k.cast(result, place.dtype))

    def _fold_across_vectors(self, fold: Reduction) -> None:
        code, ((place, value, _),) = self.kernel, self.loop.stores
        start, rows = self.start(code, place.dtype), product(a.extent for a in self.folded)
        if self.kept and example(rows) > _FEW_ROWS and example(self.kept[-1].extent) > _WIDE:
            self._fold_rows(fold, start)
            return
        for outer, lanes in self._vectors(self.kept, {}):
            total = code.variable(start, lanes.width)
            with self._loops(self.folded, outer) as index:
                term = self.k.cast(_Body(code, index, lanes).value(value), total.dtype)
                total.set(combine(code, fold, total.get(), term))
            _Body(code, outer, lanes).store(place, self.k.cast(total.get(), place.dtype))

    def _fold_rows(self, fold: Reduction, start: Value) -> None:
        """Long rows are read in memory order, into a strip of totals that stays in cache."""
        code, ((place, value, _),), axis = self.kernel, self.loop.stores, self.kept[-1]
        count = self._lane_count(axis)
        totals = code.private(start.dtype, _STRIP + count)
        first, last = self._bounds(axis)
        if axis is self.outer:  # narrow strips would defeat the prefetcher
            code.multiple, code.most_chunks = count, thread_count()

        def add_rows(rows: list[dict[int, Value]], left: Value, right: Value) -> None:
            for column, lanes in self._along(axis, {}, left, right):
                place = code.offset(totals, column[axis.number] - left, start.dtype)
                total = code.load(place, start.dtype, count)
                for row in rows:
                    term = self.k.cast(_Body(code, row | column, lanes).value(value), start.dtype)
                    total = combine(code, fold, total, term)
                code.store(total, place)

        with self._loops(self.kept[:-1], {}) as outer, code.loop(first, last, _STRIP) as left:
            right = code.smaller(left + _STRIP, last)
            with code.loop(0, right - left, count) as at:
                code.store(code.splat(start, count), code.offset(totals, at, start.dtype))
            with self._loops(self.folded[:-1], outer) as plane:
                height, down = code.size(self.folded[-1].extent), self.folded[-1].number
                whole = height & -_ROWS_AT_ONCE if len(self.expressions) < 12 else 0
                for top, bottom, step in ((0, whole, _ROWS_AT_ONCE), (whole, height, 1)):
                    if top is not bottom:
                        with code.loop(top, bottom, step) as row:
                            add_rows([{**plane, down: row + at} for at in range(step)], left, right)
            for index, lanes in self._along(axis, outer, left, right):
                total = code.offset(totals, index[axis.number] - left, start.dtype)
                result = self.k.cast(code.load(total, start.dtype, count), place.dtype)
                _Body(code, index, lanes).store(place, result)


def combine(code: Function, fold: Reduction, a: Value, b: Value) -> Value:
    assert fold.combine.scalar is not None
    combined: Value = fold.combine.scalar(Emitter(code), a, b)
    return combined


def combine_lanes(code: Function, fold: Reduction, x: Value) -> Value:
    distance = x.lanes // 2
    while distance:
        lanes = range(max(distance, 4))
        halves = (code.shuffle(x, x, [lane ^ flip for lane in lanes]) for flip in (0, distance))
        x, distance = combine(code, fold, *halves), distance // 2
    return code.lane(x, 0)


def _is_stub(axis: Axis, other: Axis) -> bool:
    return axis.extent in (2, 3, 4) and example(other.extent) >= 2 * example(axis.extent)


def _cost(expr: Expr) -> int:
    if isinstance(expr, Apply):
        return 16 if expr.op.function else 1
    return expr.dtype.itemsize if isinstance(expr, Place) else 0


def is_scalar(loop: Loop) -> bool:
    return loop.fold is None and all(size == 1 for size in loop.shape)


def run_scalar(code: Any, loop: Loop) -> None:
    """One element is not worth a call, so this goes right into `code`."""
    _Body(code, {}, _Lanes()).run(loop.stores)


class _Body:
    """Evaluates expressions at one index."""

    def __init__(self, code: Kernel, index: Mapping[int, Any], lanes: _Lanes) -> None:
        self.code, self.index, self.lanes = code, index, lanes
        self.known: dict[Expr, Value] = {}

    def run(self, stores: Sequence[Store]) -> None:
        for place, value, _ in stores:
            self.known[place] = self.value(value)
        for place, _, private in stores:
            if not private:
                self.store(place, self.known[place])

    def value(self, expr: Expr) -> Value:
        code = self.code
        if isinstance(expr, Apply):
            assert expr.op.scalar is not None
            result: Value = expr.op.scalar(
                Emitter(code), *map(self.value, expr.args), **dict(expr.attrs)
            )
            return result
        if isinstance(expr, Literal):
            return code.literal(expr.data, expr.dtype)
        if isinstance(expr, Position):
            return code.operand(self._first(expr.position) + self._spread(expr.position))
        if expr not in self.known:
            self.known[expr] = self._load(expr)
        return self.known[expr]

    def _load(self, place: Place) -> Value:
        code, (_, count, mask), dtype = self.code, self.lanes, place.dtype
        if pointers := self._one_by_one(place):
            return code.vector([code.load(each, dtype) for each in pointers])
        pointer, step = self._address(place)
        if step is None:
            return code.load(pointer, dtype, pointer.lanes)
        first = None if mask is None else code.load(pointer, dtype)
        if step == 1:
            return code.load(pointer, dtype, count, mask, first)
        start, owners, wide_mask = self._run_of(pointer, step, dtype)
        run = code.load(start, dtype, len(owners), wide_mask, first)
        return code.shuffle(run, run, [owners.index(lane) for lane in range(count)])

    def store(self, place: Place, x: Value) -> None:
        code, mask = self.code, self.lanes.mask
        x = code.splat(x, self.lanes.width)
        if pointers := self._one_by_one(place):
            for lane, each in enumerate(pointers):
                code.store(code.lane(x, lane), each)
            return
        pointer, step = self._address(place)
        if step not in (None, 1):
            pointer, owners, mask = self._run_of(pointer, step, place.dtype)
            x = code.shuffle(x, x, owners)
        code.store(x, pointer, mask)

    def _run_of(self, pointer: Value, step: int, dtype: DType) -> tuple[Value, list[int], Any]:
        """The memory that the lanes lie in: its start, each element's lane or none, and a mask."""
        code, (_, count, mask) = self.code, self.lanes
        if step == -1:
            owners = list(reversed(range(count)))
            reverse = None if mask is None else code.shuffle(mask, mask, owners)
            return code.offset(pointer, 1 - count, dtype), owners, reverse
        owners = [count if at % step else at // step for at in range(count * step)]
        yes, no = (code.splat(code.const(truth, BOOL), count) for truth in (True, False))
        return pointer, owners, code.shuffle(yes if mask is None else mask, no, owners)

    def _address(self, place: Place) -> tuple[Value, int | None]:
        """A pointer, and the short step from it to each next lane; or a pointer for each lane."""
        position = self.code.operand(self._first(place.position))
        for index, stride in place.indirect:
            position += self.value(index) * self.code.size(stride)
        step = self._stride(place.position)
        if isinstance(step, int) and step in _SHORT_STEPS and position.lanes == 1:
            return self.code.address(place.buffer, position), step
        return self.code.address(place.buffer, position + self._spread(place.position)), None

    def _one_by_one(self, place: Place) -> list[Value] | None:
        """A pointer for each lane, if they are evenly far apart. That beats a gather or scatter."""
        code, step = self.code, self._stride(place.position)
        if place.indirect or self.lanes.mask is not None or step in (0, *_SHORT_STEPS):
            return None
        pointers, apart = [code.address(place.buffer, self._first(place.position))], code.size(step)
        for _ in range(1, self.lanes.width):
            pointers.append(code.offset(pointers[-1], apart, place.dtype))
        return pointers

    def _stride(self, at: Affine) -> Size:
        return at.strides[self.lanes.axis] if self.lanes.width > 1 else 0

    def _first(self, at: Affine) -> Any:
        position = self.code.size(at.offset)
        for axis, i in self.index.items():
            if at.strides[axis] != 0:
                position = position + i * self.code.size(at.strides[axis])
        return position

    def _spread(self, at: Affine) -> Any:
        """How far each lane is from the first."""
        if self._stride(at) == 0:
            return 0
        lanes = self.code.counting(self.lanes.width)
        lanes = lanes if self.lanes.mask is None else self.code.where(self.lanes.mask, lanes, 0)
        return lanes * self.code.size(self._stride(at))
