"""Temporaries share one block of memory, whose layout is planned ahead."""

import bisect
import itertools
from collections import defaultdict

from stillframe.ir.sizes import Size
from stillframe.kernels.loops import Buffer, Program, flatten, memory_of

_LINE = 64  # bytes


def plan_arena(program: Program) -> None:
    """Give each temporary a slot, which others take over once it is dead.

    Single elements, and buffers whose size is found only as the program runs, get none.
    """
    fixed = {*program.inputs, *program.constants, *(region.buffer for region in program.outputs)}
    steps = list(flatten(program.steps))
    born: defaultdict[int, list[Buffer]] = defaultdict(list)
    last_use: dict[Buffer, int] = {}
    for at, step in enumerate(steps):
        for buffer in (each.memory for each in step.writes()):
            planned = buffer.size != 1 and program.is_known(buffer.size)
            if planned and buffer not in fixed and buffer not in last_use:
                born[0 if buffer.roams else at].append(buffer)
                last_use[buffer] = at
        for buffer in memory_of(step):
            if buffer in last_use:
                last_use[buffer] = len(steps) if buffer.roams else at

    dying: defaultdict[int, list[Buffer]] = defaultdict(list)
    heap, starts = _Heap(), dict[Buffer, int]()
    free_symbolic: defaultdict[Size, list[int]] = defaultdict(list)
    for at in range(len(steps)):
        for buffer in born[at]:
            size = _bytes(buffer)
            if isinstance(size, int):
                starts[buffer] = heap.take(size)
            else:
                if not free_symbolic[size]:
                    free_symbolic[size].append(len(program.slots))
                    program.slots.append(size)
                program.slot_of[buffer] = free_symbolic[size].pop()
            dying[last_use[buffer]].append(buffer)
        for buffer in dying[at]:
            if isinstance(size := _bytes(buffer), int):
                heap.give_back(starts[buffer], size)
            else:
                free_symbolic[size].append(program.slot_of[buffer])
    # A slot begins wherever one of these buffers does, so a large buffer covers several.
    edges = sorted({*starts.values(), heap.end})
    slot_at = {start: slot for slot, start in enumerate(edges, len(program.slots))}
    program.slots += (end - start for start, end in itertools.pairwise(edges))
    program.slot_of.update((buffer, slot_at[start]) for buffer, start in starts.items())


def _bytes(buffer: Buffer) -> Size:
    size = buffer.size * buffer.dtype.itemsize
    return -(-max(size, 1) // _LINE) * _LINE if isinstance(size, int) else size


class _Heap:
    """Hands out offsets. It takes the tightest gap, and joins gaps that touch."""

    def __init__(self) -> None:
        self.end = 0
        self._gaps: list[tuple[int, int]] = []  # (size, start), smallest first
        self._by_start: dict[int, int] = {}
        self._by_end: dict[int, int] = {}

    def take(self, size: int) -> int:
        fit = bisect.bisect(self._gaps, (size, -1))
        start = (
            self._gaps[fit][1] if fit < len(self._gaps) else self._by_end.get(self.end, self.end)
        )
        end = self._remove(start)
        self.end = max(self.end, start + size)
        if end > start + size:
            self.give_back(start + size, end - start - size)
        return start

    def give_back(self, start: int, size: int) -> None:
        end, start = self._remove(start + size), self._by_end.get(start, start)
        self._remove(start)
        self._by_start[start], self._by_end[end] = end, start
        bisect.insort(self._gaps, (end - start, start))

    def _remove(self, start: int) -> int:
        """The end of the gap that was at `start`, which may be empty."""
        end = self._by_start.pop(start, start)
        if end != start:
            del self._by_end[end], self._gaps[bisect.bisect_left(self._gaps, (end - start, start))]
        return end
