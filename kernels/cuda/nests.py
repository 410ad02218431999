"""Renders a loop nest as kernels: a thread for each element, or a team of them for each total."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from stillframe.ir.op import Reduction
from stillframe.ir.ops.elementwise import add
from stillframe.ir.sizes import Size, example, product
from stillframe.ir.types import INDEX, DType
from stillframe.kernels.axes import Axis, accesses, collapse, suitability
from stillframe.kernels.cuda.source import HALF, SINGLE, Code, Value, held_type
from stillframe.kernels.loops import (
    Affine,
    Apply,
    Buffer,
    Expr,
    Literal,
    Loop,
    Place,
    Position,
    Store,
)

BLOCK, _WARP = 256, 32
_ENOUGH_BLOCKS = 512  # to keep a large GPU busy


class Launch(NamedTuple):
    """A kernel that any number of blocks can run, each taking `per_block` of `tasks` at a time."""

    code: Code
    tasks: Size
    per_block: int


def render(loop: Loop, new_code: Callable[[], Code]) -> tuple[list[Launch], Buffer | None]:
    """The launches, and any buffer that they need besides the loop's."""
    kept, folded = collapse(loop)
    if loop.ordered:
        return _scatter(new_code, loop, kept)
    if loop.fold is None:
        return [_map(new_code(), kept, lambda body: body.run(loop.stores))], None
    (place, value, _), fold = loop.stores[0], loop.fold
    count, length = (product(axis.extent for axis in axes) for axes in (kept, folded))
    along = bool(folded) and (not kept or suitability(loop, folded) >= suitability(loop, kept))
    team = _team(length, along)
    dtype = SINGLE if place.dtype == HALF else place.dtype

    def term(code: Code, total: Any, at: Any) -> Value:
        index = _unravel(code, kept, total) | _unravel(code, folded, at)
        return code.cast(_Body(code, index).value(value), dtype)

    def finish(code: Code, total: Any, x: Value) -> None:
        _Body(code, _unravel(code, kept, total)).store(place, code.cast(x, place.dtype))

    # Few totals of many terms would leave most of the GPU idle, so each is made in pieces.
    blocks = -(-max(example(count), 1) * team // BLOCK)
    pieces = min(_ENOUGH_BLOCKS // blocks, example(length) // (16 * team))
    if pieces < 2 or not isinstance(count, int):
        return [_Fold(new_code(), fold, dtype, team, along).run(count, length, term, finish)], None
    partials = Buffer(dtype, count * pieces)
    first = _Fold(new_code(), fold, dtype, team, along).run(
        count, length, term, lambda code, task, x: code.store(partials, task, x), pieces
    )
    second = _Fold(new_code(), fold, dtype, _team(pieces, True), along=True).run(
        count, pieces, lambda code, total, at: code.load(partials, at * count + total), finish
    )
    return [first, second], partials


def _team(length: Size, along: bool) -> int:
    """The threads that share one total. Across totals, a warp's worth read side by side."""
    return min(
        1 << (max(example(length) // 4, 1).bit_length() - 1), BLOCK if along else BLOCK // _WARP
    )


def _unravel(code: Code, axes: Sequence[Axis], position: Any) -> dict[int, Any]:
    index = {}
    for number, extent in reversed(axes[1:]):
        index[number], position = position % code.extent(extent), position / code.extent(extent)
    return index | {axis.number: position for axis in axes[:1]}


def _map(code: Code, axes: Sequence[Axis], visit: Callable[[_Body], None]) -> Launch:
    count = product(axis.extent for axis in axes)
    thread, threads = f"blockIdx.x * {BLOCK}LL + threadIdx.x", f"gridDim.x * {BLOCK}LL"
    with code.grid_loop(thread, code.extent(count), threads) as position:
        visit(_Body(code, _unravel(code, axes, position)))
    return Launch(code, count, BLOCK)


def _scatter(
    new_code: Callable[[], Code], loop: Loop, axes: Sequence[Axis]
) -> tuple[list[Launch], Buffer | None]:
    """Several threads may write to one place. All their sums count, or else the last write."""
    ((place, value, _),) = loop.stores
    if isinstance(value, Apply) and value.op is add and value.args[0] == place:
        term = value.args[1]

        def accumulate(body: _Body) -> None:
            body.code.add_atomically(place.buffer, body.position(place), body.value(term))

        return [_map(new_code(), axes, accumulate)], None

    picks = [axis for axis in axes if place.position.strides[axis.number] == 0]
    inputs = accesses(Loop(loop.shape, [Store(replace(place, indirect=()), value)]))
    if all(at.strides[axis.number] == 0 for at in inputs for axis in picks):
        return [_map(new_code(), axes, lambda body: body.run(loop.stores))], None

    # For each row that is written, the last pick to name it is found first.
    row = place.indirect[-1][1]
    row = max(row, 1) if isinstance(row, int) else 1  # a free size may be zero
    lasts = Buffer(INDEX, place.buffer.size // row)

    def last_and_own(body: _Body) -> tuple[str, Any]:
        own: Any = 0
        for number, extent in picks:
            own = own * body.code.extent(extent) + body.index[number]
        return body.code.element(lasts, body.picked(place) / row), own

    def claim(statement: str) -> Launch:
        return _map(
            new_code(), picks, lambda body: body.code.emit(statement.format(*last_and_own(body)))
        )

    def write(body: _Body) -> None:
        with body.code.block("if ({} == {})".format(*last_and_own(body))):
            body.run(loop.stores)

    return [claim("{} = -1;"), claim("atomicMax(&{}, {});"), _map(new_code(), axes, write)], lasts


class _Fold(NamedTuple):
    """With `along`, a team's threads are neighbours; else neighbours work on different totals."""

    code: Code
    fold: Reduction
    dtype: DType
    team: int
    along: bool

    def run(
        self,
        count: Size,
        length: Size,
        term: Callable[[Code, Any, Any], Value],
        finish: Callable[[Code, Any, Value], None],
        pieces: int = 1,
    ) -> Launch:
        code, team, teams = self.code, self.team, BLOCK // self.team
        thread, tasks = code.value("threadIdx.x", INDEX), code.extent(count * pieces)
        member, own = (
            (thread % team, thread / team) if self.along else (thread / teams, thread % teams)
        )
        code.emit(f"__shared__ {held_type(self.dtype)} shared[{BLOCK}];")
        with code.grid_loop(f"blockIdx.x * {teams}LL", tasks, f"gridDim.x * {teams}LL") as first:
            task, total = (
                first + own,
                code.value(code.const(self.fold.start(self.dtype), self.dtype).text, self.dtype),
            )
            with code.block(f"if ({task < tasks})"):
                which, piece = (task % count, task / count) if pieces > 1 else (task, 0)
                with code.loop(member + piece * team, code.extent(length), team * pieces) as at:
                    self._add(total, term(code, which, at))
            self._gather(total, member)
            with code.block(f"if ({(member == 0) & (task < tasks)})"):
                finish(code, task, total)
        return Launch(code, count * pieces, teams)

    def _add(self, total: Value, term: Value) -> None:
        assert self.fold.combine.scalar is not None
        self.code.emit(f"{total} = {self.fold.combine.scalar(self.code, total, term)};")

    def _gather(self, total: Value, member: Value) -> None:
        """Leaves the team's total with its first member."""
        code, done = self.code, min(self.team, _WARP) if self.along else 1
        wide = held_type(
            np.promote_types(self.dtype, np.int32) if self.dtype.itemsize < 4 else self.dtype
        )
        for distance in (1 << bit for bit in range(done.bit_length() - 1)):
            other = f"__shfl_xor_sync(0xffffffffu, ({wide}){total}, {distance})"
            self._add(total, code.value(other, self.dtype))
        if done < self.team:
            apart = done if self.along else BLOCK // self.team
            code.emit(f"__syncthreads(); shared[threadIdx.x] = {total}; __syncthreads();")
            with code.block(f"if ({member == 0})"), code.loop(1, self.team // done, 1) as at:
                self._add(total, code.value(f"shared[threadIdx.x + {at * apart}]", self.dtype))


class _Body:
    """Evaluates expressions at one index."""

    def __init__(self, code: Code, index: Mapping[int, Any]) -> None:
        self.code, self.index = code, index
        self.known: dict[Expr, Value] = {}

    def value(self, expr: Expr) -> Value:
        code = self.code
        if isinstance(expr, Apply):
            assert expr.op.scalar is not None
            result: Value = expr.op.scalar(code, *map(self.value, expr.args), **dict(expr.attrs))
            return result
        if isinstance(expr, Literal):
            return code.literal(expr.data, expr.dtype)
        if isinstance(expr, Position):
            return code.unify(self._affine(expr.position))[0]
        if expr not in self.known:
            self.known[expr] = code.load(expr.buffer, self.position(expr))
        return self.known[expr]

    def run(self, stores: Sequence[Store]) -> None:
        for store in stores:
            self.known[store.place] = self.value(store.value)
        for store in (store for store in stores if not store.private):
            self.store(store.place, self.known[store.place])

    def store(self, place: Place, x: Value) -> None:
        self.code.store(place.buffer, self.position(place), x)

    def position(self, place: Place) -> Any:
        at = self._affine(place.position)
        return at + self.picked(place) if place.indirect else at

    def picked(self, place: Place) -> Any:
        return sum(self.value(index) * self.code.extent(stride) for index, stride in place.indirect)

    def _affine(self, at: Affine) -> Any:
        steps = (
            i * self.code.extent(at.strides[a]) for a, i in self.index.items() if at.strides[a] != 0
        )
        return sum(steps, self.code.extent(at.offset))
