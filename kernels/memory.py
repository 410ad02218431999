"""Buffer planning: writes become stores again, and temporaries share an arena."""

import bisect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from stillframe.ir.sizes import Size
from stillframe.ir.types import dense_strides
from stillframe.kernels.loops import Buffer, Loop, Program, Region, Step, copy_loop, flatten


def place_results(
    steps: list[Step],
    values: Sequence[Region],
    outputs: Sequence[Region],
    written: Sequence[Region],
) -> list[Step]:
    """Get `values` into the outputs and then the written inputs, in place wherever that is safe."""
    first_write: dict[Buffer, int] = {}
    last_read: dict[Buffer, int] = {}
    for at, step in enumerate(steps):
        last_read.update(dict.fromkeys(step.reads(), at))
        for buffer in step.writes():
            first_write.setdefault(buffer, at)
    last_read.update((value.buffer, len(steps)) for value in values)

    def may_overwrite(old: Buffer, new: Buffer) -> bool:
        at = first_write[new]
        return last_read.get(old, -1) < at or (
            last_read[old] == at and _in_step(steps[at], old, new)
        )

    for step in steps:
        if isinstance(step, Loop) and step.base and step.base.buffer in first_write:
            (new,) = step.writes()
            if may_overwrite(step.base.buffer, new):
                new.home = step.base.buffer

    # A call that fails must leave its inputs as they were.
    last_failure = max((at for at, step in enumerate(steps) if step.may_fail()), default=-1)
    commits = []
    for position, (value, target) in enumerate(zip(values, (*outputs, *written))):
        start = value.buffer.memory
        if position < len(outputs) or (
            target.is_whole
            and first_write[start] > last_failure
            and may_overwrite(target.buffer, start)
        ):
            start.home = target.buffer
        else:
            commits.append(copy_loop(target, value))
    return [each for step in steps for each in (*_initial_copy(step), step)] + commits


def _in_step(step: Step, old: Buffer, new: Buffer) -> bool:
    """Whether a step reads each element of `old` only just before writing it in `new`."""
    if not isinstance(step, Loop) or step.fold:
        return False
    if step.base and not (step.base.buffer is old and step.base.is_whole):
        return False
    (place,) = (store.place for store in step.stores if store.place.buffer is new)
    same = None if step.ordered else replace(place, buffer=old)
    return all(load == same for load in step.loads() if load.buffer is old)


def _initial_copy(step: Step) -> list[Loop]:
    if not isinstance(step, Loop) or step.base is None:
        return []
    base, step.base = step.base, None
    (new,) = step.writes()
    if new.memory is base.buffer.memory and base.is_whole:
        return []
    return [copy_loop(Region(new, base.shape, dense_strides(base.shape)), base)]


def plan_arena(program: Program) -> None:
    """Give each temporary a slot, which others take over once it is dead."""
    fixed = {*program.inputs, *program.constants, *(region.buffer for region in program.outputs)}
    steps = list(flatten(program.steps))
    born: defaultdict[int, list[Buffer]] = defaultdict(list)
    last_use: dict[Buffer, int] = {}
    for at, step in enumerate(steps):
        for buffer in (each.memory for each in step.writes()):
            if buffer not in fixed and buffer not in last_use:
                born[at].append(buffer)
                last_use[buffer] = at
        for buffer in (each.memory for each in (*step.reads(), *step.writes())):
            if buffer in last_use:
                last_use[buffer] = at

    dying: defaultdict[int, list[int]] = defaultdict(list)
    free_fixed: list[tuple[int, int]] = []  # (bytes, slot), smallest first
    free_symbolic: defaultdict[Size, list[int]] = defaultdict(list)
    for at in range(len(steps)):
        for buffer in born[at]:
            size = buffer.size * buffer.dtype.itemsize
            fit = (
                bisect.bisect(free_fixed, (size, -1)) if isinstance(size, int) else len(free_fixed)
            )
            if fit < len(free_fixed):
                slot = free_fixed.pop(fit)[1]
            elif free_symbolic[size]:
                slot = free_symbolic[size].pop()
            else:
                slot = len(program.slots)
                program.slots.append(size)
            program.slot_of[buffer] = slot
            dying[last_use[buffer]].append(slot)
        for slot in dying[at]:
            size = program.slots[slot]
            if isinstance(size, int):
                bisect.insort(free_fixed, (size, slot))
            else:
                free_symbolic[size].append(slot)
