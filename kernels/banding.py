"""Runs neighbouring steps band by band, so that what one writes is in cache for the next.

Softmax, say, makes three passes over each row, and this way only one over memory. Likewise each
image goes through a convolution, its bias and its pooling before the next is touched.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stillframe.ir.sizes import Shape, Size, example, is_local
from stillframe.kernels.axes import collapse
from stillframe.kernels.loops import (
    Bands,
    Branch,
    Buffer,
    Loop,
    Product,
    Program,
    Repeat,
    Step,
    flatten,
)

# In bytes.
_LARGE = 100_000  # less stays in cache anyway
_BAND = 24_000  # what a band should touch, to stay in the first cache
_WIDEST = 700_000  # what one row may touch, to stay in the second
_MOST_PRIVATE = 1_000_000  # on a thread's stack

_FEWEST = 4  # rows, or they could not be shared out evenly
_MOST_DEFERRED = 12


def band(program: Program) -> None:
    users: Counter[Buffer] = Counter(region.buffer for region in program.outputs)
    users.update(program.inputs)
    for step in flatten(program.steps):
        users.update(_memory_of(step))

    def rewrite(steps: list[Step]) -> None:
        for step in steps:
            for block in step.blocks if isinstance(step, Branch | Repeat) else ():
                rewrite(block)
        steps[:] = _banded(steps, users)

    rewrite(program.steps)


def _banded(steps: Sequence[Step], users: Counter[Buffer]) -> Iterator[Step]:
    """A step that does not fit a run waits behind it, if those that join later can pass it."""
    walks = {step: _Walk.of(step) for step in steps}
    pending = list(reversed(steps))
    while pending:
        run, deferred = _Run(), list[Step]()
        while pending and len(deferred) < _MOST_DEFERRED:
            step, walk = pending[-1], walks[pending[-1]]
            if walk and all(_commute(step, other) for other in deferred) and run.take(step, walk):
                pending.pop()
            elif run.steps and isinstance(step, Loop | Product) and not step.may_fail():
                deferred.append(pending.pop())
            else:
                break
        yield from run.finish(users) if run.steps else [pending.pop()]
        pending += reversed(deferred)


def _memory_of(step: Step) -> set[Buffer]:
    return {each.memory for each in (*step.reads(), *step.writes())}


def _commute(a: Step, b: Step) -> bool:
    return all(
        _memory_of(y).isdisjoint(each.memory for each in x.writes()) for x, y in ((a, b), (b, a))
    )


class _Walk(NamedTuple):
    """How a step moves through memory along its outermost axis."""

    extent: Size
    even: set[Buffer]  # each index of the axis stays within its own equal share of these
    scattered: set[Buffer]

    @staticmethod
    def of(step: Step) -> _Walk | None:
        accesses: list[tuple[Buffer, Size, Shape, Shape, bool]]
        if isinstance(step, Product):
            batch = step.results[0].shape[:-2]
            axis = next((at for at, size in enumerate(batch) if size != 1), None)
            if axis is None:
                return None
            regions, extent = (*step.operands, *step.results), batch[axis]
            accesses = [(r.buffer, r.offset, r.shape, r.strides, True) for r in regions]
        elif isinstance(step, Loop) and not step.may_fail():
            kept, _ = collapse(step)
            if not kept or step.ordered or any(at < kept[0].number for at in step.axes):
                return None
            (axis, extent), held = kept[0], {s.place.buffer for s in step.stores if s.private}
            accesses = [
                (p.buffer, p.position.offset, step.shape, p.position.strides, not p.indirect)
                for p in (*step.loads(), *(store.place for store in step.stores))
                if p.buffer not in held
            ]
        else:
            return None
        if example(extent) < _FEWEST or any(0 in each[2] or is_local(each[2]) for each in accesses):
            return None
        scattered = {
            buffer.memory
            for buffer, offset, shape, strides, is_affine in accesses
            if not is_affine
            or strides[axis] * extent != buffer.memory.size
            or not _stays_within(strides[axis], offset, shape[axis + 1 :], strides[axis + 1 :])
        }
        return _Walk(extent, {each[0].memory for each in accesses} - scattered, scattered)


def _stays_within(share: Size, offset: Size, shape: Shape, strides: Shape) -> bool:
    slack = share - 1 - offset - sum((size - 1) * step for size, step in zip(shape, strides))
    forwards = not is_local(strides) and all(example(step) >= 0 for step in strides)
    return forwards and all(isinstance(each, int) and each >= 0 for each in (offset, slack))


class _Run:
    def __init__(self) -> None:
        self.steps: list[Loop | Product] = []
        self.count: Size = 0
        self.written: set[Buffer] = set()
        self.even: set[Buffer] = set()
        self.scattered: set[Buffer] = set()

    def take(self, step: Step, walk: _Walk) -> bool:
        assert isinstance(step, Loop | Product)
        count = _common_factor(self.count, walk.extent) if self.steps else walk.extent
        written = self.written | {each.memory for each in step.writes()}
        if example(count) < _FEWEST or not written.isdisjoint(self.scattered | walk.scattered):
            return False
        shared = self.even & walk.even
        if self.steps and (not shared or _bytes(self.even - shared) > _WIDEST * example(count)):
            return False
        self.steps.append(step)
        self.count, self.written = count, written
        self.even |= walk.even
        self.scattered |= walk.scattered
        return True

    def finish(self, users: Counter[Buffer]) -> Sequence[Step]:
        if len(self.steps) < 2 or _bytes(self.even) < _LARGE:
            return self.steps
        most = max(1, _BAND * example(self.count) // _bytes(self.even))
        bands = Bands(self.steps, self.count, height=1 << (most.bit_length() - 1))
        remaining = Counter(each for step in self.steps for each in _memory_of(step))
        own = {each for each in self.written if users[each] == remaining[each] and not each.roams}
        free: defaultdict[int, list[int]] = defaultdict(list)
        for step in self.steps:
            for buffer in (each.memory for each in step.writes()):
                row = _exact_quotient(buffer.size, self.count)
                if buffer in own and row is not None and buffer not in bands.private:
                    size = -(-row * bands.height * buffer.dtype.itemsize // 64) * 64
                    if not free[size] and bands.scratch + size <= _MOST_PRIVATE:
                        free[size].append(bands.scratch)
                        bands.scratch += size
                    if free[size]:
                        bands.private[buffer] = free[size].pop(), size, row
                    own.discard(buffer)
            remaining.subtract(_memory_of(step))
            for buffer, (start, size, _) in bands.private.items():
                if buffer in _memory_of(step) and not remaining[buffer]:
                    free[size].append(start)
        return [bands]


def _bytes(buffers: set[Buffer]) -> int:
    return sum(example(each.size) * each.dtype.itemsize for each in buffers)


def _common_factor(a: Size, b: Size) -> Size:
    if isinstance(a, int) and isinstance(b, int):
        return math.gcd(a, b)
    return next((x for x, y in ((a, b), (b, a)) if _exact_quotient(y, x) is not None), 1)


def _exact_quotient(a: Size, b: Size) -> int | None:
    ratio = example(a) // max(example(b), 1)
    return ratio if b * ratio == a else None
