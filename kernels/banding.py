"""Runs neighbouring loops band by band, so that what one writes is in cache for the next.

Softmax, say, makes three passes over each row, and this way only one over memory.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator

from stillframe.ir.sizes import Size, example, is_local
from stillframe.kernels.axes import collapse
from stillframe.kernels.loops import (
    Bands,
    Branch,
    Buffer,
    Loop,
    Place,
    Program,
    Repeat,
    Step,
    flatten,
)

_LARGE = 100_000  # bytes; less stays in cache anyway
_BAND = 24_000  # bytes that a band should touch, to stay in the first cache
_MOST_PRIVATE = 256_000  # bytes on a thread's stack
_FEWEST = 8  # bands, or they could not be shared out evenly


def band(program: Program) -> None:
    users: Counter[Buffer] = Counter(region.buffer for region in program.outputs)
    users.update(program.inputs)
    for step in flatten(program.steps):
        users.update({each.memory for each in (*step.reads(), *step.writes())})

    def rewrite(steps: list[Step]) -> None:
        for step in steps:
            for block in step.blocks if isinstance(step, Branch | Repeat) else ():
                rewrite(block)
        steps[:] = [each for run in _runs(steps) for each in run.finish(users)]

    rewrite(program.steps)


def _runs(steps: list[Step]) -> Iterator[_Run]:
    run = _Run()
    for step in steps:
        if not run.take(step):
            yield run
            run = _Run()
            if not run.take(step):
                run.before.append(step)
    yield run


class _Run:
    def __init__(self) -> None:
        self.before: list[Step] = []
        self.loops: list[Loop] = []
        self.count: Size = 0
        self.written: set[Buffer] = set()
        self.touched: set[Buffer] = set()
        self.scattered: set[Buffer] = set()  # that some loop does not walk from end to end

    def take(self, step: Step) -> bool:
        if not isinstance(step, Loop) or step.ordered or step.may_fail() or is_local(step.shape):
            return False
        kept, _ = collapse(step)
        if not kept or 0 in step.shape or (step.axes and min(step.axes) < kept[0].number):
            return False
        (axis, extent), places = kept[0], _places(step)
        count = _common_factor(self.count, extent) if self.loops else extent
        written = {each.memory for each in step.writes()}
        touched = {place.buffer.memory for place in places}
        scattered = {p.buffer.memory for p in places if not _walks(step, p, axis, extent)}
        clashes = (self.scattered | scattered) & (self.written | written)
        if example(count) < _FEWEST or clashes or (self.loops and touched.isdisjoint(self.touched)):
            return False
        self.loops.append(step)
        self.count = count
        self.written |= written
        self.touched |= touched
        self.scattered |= scattered
        return True

    def finish(self, users: Counter[Buffer]) -> list[Step]:
        walked = self.touched - self.scattered
        sizes = {each: each.size * each.dtype.itemsize for each in walked}
        total = sum(map(example, sizes.values()))
        if len(self.loops) < 2 or total < _LARGE:
            return [*self.before, *self.loops]
        height = max(1, _BAND * example(self.count) // total)
        height = 1 << (height.bit_length() - 1)
        inside = Counter(m for loop in self.loops for m in {p.buffer.memory for p in _places(loop)})
        private: dict[Buffer, int] = {}
        for buffer in (each.memory for loop in self.loops for each in loop.writes()):
            row = _exact_quotient(buffer.size, self.count)
            if users[buffer] == inside[buffer] and isinstance(row, int) and not buffer.roams:
                held = sum(n * each.dtype.itemsize for each, n in (private | {buffer: row}).items())
                private |= {buffer: row} if held * height <= _MOST_PRIVATE else {}
        return [*self.before, Bands(self.loops, self.count, height, private)]


def _places(loop: Loop) -> list[Place]:
    held = {store.place.buffer for store in loop.stores if store.private}
    places = (*loop.loads(), *(store.place for store in loop.stores))
    return [place for place in places if place.buffer not in held]


def _walks(loop: Loop, place: Place, axis: int, extent: Size) -> bool:
    """Whether each step along the axis stays within its own equal share of the buffer."""
    at, size = place.position, place.buffer.memory.size
    share = at.strides[axis]
    reaches = [(n - 1) * step for n, step in zip(loop.shape[axis + 1 :], at.strides[axis + 1 :])]
    if place.indirect or share * extent != size or is_local((at.offset, *reaches)):
        return False
    slack = share - 1 - at.offset - sum(reaches)
    return all(example(each) >= 0 for each in reaches) and all(
        isinstance(each, int) and each >= 0 for each in (at.offset, slack)
    )


def _common_factor(a: Size, b: Size) -> Size:
    if isinstance(a, int) and isinstance(b, int):
        return math.gcd(a, b)
    return next((x for x, y in ((a, b), (b, a)) if _exact_quotient(y, x) is not None), 1)


def _exact_quotient(a: Size, b: Size) -> int | None:
    ratio = example(a) // max(example(b), 1)
    return ratio if b * ratio == a else None
