"""Buffer placement: a graph's writes become stores in place again."""

from collections.abc import Collection
from dataclasses import replace

from stillframe.ir.sizes import example, is_local
from stillframe.ir.types import dense_strides
from stillframe.kernels.loops import Bands, Buffer, Loop, Region, Step, copy_loop

_WORTH_MOVING = 256  # bytes; fewer are copied


class Placement:
    """Gets the values that a block computes to where they belong, in place wherever that is safe.

    `own` are the buffers from before the block that it may overwrite at will.
    """

    def __init__(self, steps: list[Step], values: Collection[Buffer], own: set[Buffer]) -> None:
        self.steps, self.own = steps, own
        self.first_write: dict[Buffer, int] = {}
        self.last_read: dict[Buffer, int] = {}
        for at, step in enumerate(steps):
            self.last_read.update(dict.fromkeys(step.reads(), at))
            for buffer in step.writes():
                self.first_write.setdefault(buffer, at)
        self.last_read.update(dict.fromkeys(values, len(steps)))
        self.last_failure = max((at for at, s in enumerate(steps) if s.may_fail()), default=-1)
        self.staging: list[Step] = []
        self.commits: list[Step] = []
        self.moves: dict[Buffer, Buffer] = {}
        for step in steps:
            for base, new in step.seeds:
                old = base.buffer.memory
                if base.is_whole and (old in self.first_write or old in own):
                    self._reuse(old, new)

    def output(self, value: Region, target: Region) -> None:
        """`target` has held nothing so far."""
        start = value.buffer.memory
        if start in self.own or start.roams:
            self.staging.append(copy_loop(target, value))
        else:
            start.home = target.buffer

    def write_input(self, value: Region, target: Region) -> None:
        """A call that fails must leave its inputs as they were."""
        start = value.buffer.memory
        early = self.first_write[start] <= self.last_failure
        if early or not target.is_whole or not self._reuse(target.buffer, start):
            self.commits.append(copy_loop(target, value))

    def write_own(self, value: Region, target: Region, may_move: bool) -> None:
        start, size = value.buffer.memory, target.buffer.size
        if start is target.buffer or (start not in self.own and self._reuse(target.buffer, start)):
            return
        if may_move and not is_local(size) and example(size) * start.dtype.itemsize > _WORTH_MOVING:
            self.moves[target.buffer] = start
            target.buffer.roams = start.roams = True
            return
        if start in self.own:  # another commit may overwrite it
            held = replace(value, buffer=Buffer(start.dtype, size))
            self.staging.append(copy_loop(held, value))
            value = held
        self.commits.append(copy_loop(target, value))

    def finish(self) -> list[Step]:
        seeded = [each for step in self.steps for each in (*_initial_copies(step), step)]
        return seeded + self.staging + self.commits

    def _reuse(self, old: Buffer, new: Buffer) -> bool:
        at, last = self.first_write[new], self.last_read.get(old, -1)
        if new.roams or last > at or (last == at and not _in_step(self.steps[at], old, new)):
            return False
        new.home, self.last_read[old] = old, max(at, self.last_read.get(new, -1))
        return True


def _in_step(step: Step, old: Buffer, new: Buffer) -> bool:
    """Whether a step reads each element of `old` only just before writing it in `new`."""
    for base, buffer in step.seeds:
        if (base.buffer.memory is old and base.is_whole) != (buffer is new):
            return False
        if base.buffer.memory is old and not base.is_whole:
            return False
    assert not isinstance(step, Bands)  # which are formed later
    if not isinstance(step, Loop):
        return all(region.buffer.memory is not old for region in step.operands)
    if step.fold:
        return False
    (place,) = (store.place for store in step.stores if store.place.buffer is new)
    loads = (load for load in step.loads() if load.buffer.memory is old)
    return all(not step.ordered and replace(load, buffer=new) == place for load in loads)


def _initial_copies(step: Step) -> list[Loop]:
    seeds, step.seeds = step.seeds, ()
    return [
        copy_loop(Region(new, base.shape, dense_strides(base.shape)), base)
        for base, new in seeds
        if new.memory is not base.buffer.memory
    ]
