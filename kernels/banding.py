"""Runs neighbouring steps band by band, so that what one writes is in cache for the next.

Softmax, say, makes three passes over each row, and this way only one over memory. Likewise each
image goes through a convolution, its bias and its pooling before the next is touched.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stillframe.ir.sizes import Shape, Size, exact_quotient, example, is_local
from stillframe.kernels.axes import collapse
from stillframe.kernels.loops import (
    Bands,
    Buffer,
    Loop,
    Product,
    Program,
    Step,
    memory_of,
    rewrite_blocks,
    users_of,
)

# In bytes.
_LARGE = 100_000  # less stays in cache anyway
_BAND = 24_000  # what a band should touch, to stay in the first cache
_TALLEST_BAND = 1_000_000  # and the second
_MOST_PRIVATE = 2_000_000  # of each thread

_NEAR, _FAR = 64_000, 20_000_000  # prefetch rows below the first, out of more than the second
_FEWEST = 4  # rows, or they could not be shared out evenly
_MOST_DEFERRED, _LONGEST = 12, 32  # steps


def band(program: Program) -> None:
    users = users_of(program)
    rewrite_blocks(program.steps, lambda steps: _banded(steps, users))


def _banded(steps: Sequence[Step], users: Counter[Buffer]) -> Iterator[Step]:
    """A step that does not fit a run waits behind it, unless a later one that joins needs it."""
    walks = {step: _Walk.of(step) for step in steps}
    memory = {step: (memory_of(step), {b.memory for b in step.writes()}) for step in steps}

    def conflict(a: Step, b: Step) -> bool:
        return any(not memory[x][0].isdisjoint(memory[y][1]) for x, y in ((a, b), (b, a)))

    def joined(run: _Run | None, step: Step, deferred: list[Step]) -> _Run | None:
        needed = [step]
        for other in reversed(deferred):
            needed += [other] * any(conflict(other, each) for each in needed)
        walk = walks[step]
        if walk is None or (run is not None and run.even.isdisjoint(walk.even)):
            return None
        for each in reversed(needed):
            walk = walks[each]
            if walk is None or (run := _Run.extending(run, each, walk)) is None:
                return None
        return run

    pending = list(reversed(steps))
    while pending:
        run, deferred = None, list[Step]()
        while pending and len(deferred) < _MOST_DEFERRED:
            step = pending[-1]
            if (longer := joined(run, step, deferred)) is not None:
                run, deferred = longer, [each for each in deferred if each not in longer.steps]
            elif run is None or not isinstance(step, Loop | Product) or step.may_fail():
                break
            elif _bytes(memory[step][0]) < _BAND and not any(
                conflict(step, each) for each in (*run.steps, *deferred)
            ):
                yield step  # as the scale of a batch norm, which every band will want
            else:
                deferred.append(step)
            pending.pop()
        yield from [pending.pop()] if run is None else run.finish(users)
        pending += reversed(deferred)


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
            kept, folded = collapse(step)
            if not kept or step.ordered or any(each.number < kept[0].number for each in folded):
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


class _Run(NamedTuple):
    steps: list[Loop | Product]
    rows: Size
    written: set[Buffer]
    even: set[Buffer]
    scattered: set[Buffer]

    @staticmethod
    def extending(run: _Run | None, step: Step, walk: _Walk) -> _Run | None:
        assert isinstance(step, Loop | Product)
        run = run or _Run([], walk.extent, set(), set(), set())
        rows, scattered = _common_factor(run.rows, walk.extent), run.scattered | walk.scattered
        written = run.written | {each.memory for each in step.writes()}
        if (
            example(rows) < _FEWEST
            or len(run.steps) == _LONGEST
            or not written.isdisjoint(scattered)
        ):
            return None
        steps, even = [*run.steps, step], run.even | walk.even
        if any(map(_folds_rows, steps)) and _bytes(even) // example(rows) > _TALLEST_BAND:
            return None
        return _Run(steps, rows, written, even, scattered)

    def finish(self, users: Counter[Buffer]) -> Sequence[Step]:
        if len(self.steps) < 2 or _bytes(self.even) < _LARGE:
            return self.steps
        most = max(1, _BAND * example(self.rows) // _bytes(self.even))
        bands = Bands(self.steps, self.rows, height=1 << (most.bit_length() - 1))
        remaining = Counter(each for step in self.steps for each in memory_of(step))
        own = {each for each in self.written if users[each] == remaining[each] and not each.roams}
        free: defaultdict[int, list[int]] = defaultdict(list)
        for step in self.steps:
            for buffer in (each.memory for each in step.writes()):
                row = _fixed_ratio(buffer.size, self.rows)
                if buffer in own and row is not None and buffer not in bands.private:
                    size = -(-row * bands.height * buffer.dtype.itemsize // 64) * 64
                    if not free[size] and bands.scratch + size <= _MOST_PRIVATE:
                        free[size].append(bands.scratch)
                        bands.scratch += size
                    if free[size]:
                        bands.private[buffer] = free[size].pop(), size, row
                    own.discard(buffer)
            remaining.subtract(memory_of(step))
            for buffer, (start, size, _) in bands.private.items():
                if buffer in memory_of(step) and not remaining[buffer]:
                    free[size].append(start)
        shared = self.even - set(bands.private)
        if _bytes(self.even) // example(self.rows) < _NEAR and _bytes(shared) > _FAR:
            for buffer in dict.fromkeys(b.memory for step in self.steps for b in _in_order(step)):
                row = _fixed_ratio(buffer.size, self.rows)
                if row and buffer in shared and row * bands.height * buffer.dtype.itemsize > 1024:
                    bands.streamed[buffer] = row
        return [bands]


def _folds_rows(step: Loop | Product) -> bool:
    """Such a step takes many rows at once, so it makes the bands of its neighbours taller."""
    if not isinstance(step, Loop):
        return False
    kept, folded = collapse(step)
    return len(kept) == 2 and len(folded) == 1 and folded[0].number < kept[1].number


def _in_order(step: Loop | Product) -> list[Buffer]:
    """A set's order would change the code from one process to the next."""
    reads = step.loads() if isinstance(step, Loop) else step.operands
    return [*(each.buffer for each in reads), *step.writes()]


def _bytes(buffers: set[Buffer]) -> int:
    return sum(example(each.size) * each.dtype.itemsize for each in buffers)


def _common_factor(a: Size, b: Size) -> Size:
    if isinstance(a, int) and isinstance(b, int):
        return math.gcd(a, b)
    return next((x for x, y in ((a, b), (b, a)) if _fixed_ratio(y, x) is not None), 1)


def _fixed_ratio(a: Size, b: Size) -> int | None:
    ratio = exact_quotient(a, b)
    return ratio if isinstance(ratio, int) else None
