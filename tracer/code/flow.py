"""The shape of a function's control flow: its loops, and where the arms of its branches meet."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from stillframe.tracer.code.instructions import Instruction, Kind


class Cycle(NamedTuple):
    """A loop. What only leads out of it, such as the statement before a `break`, is outside."""

    header: int
    body: frozenset[int]
    exits: frozenset[int]
    handlers: frozenset[int]  # where an exception would leave it for
    is_for: bool


class Flow:
    def __init__(self, instructions: Sequence[Instruction]) -> None:
        self.instructions = instructions

    def successors(self, pc: int) -> list[int]:
        instruction = self.instructions[pc]
        following = [] if instruction.final or pc + 1 == len(self.instructions) else [pc + 1]
        return following if instruction.target is None else [*following, instruction.target]

    def _handlers(self, pc: int) -> list[int]:
        handler = self.instructions[pc].handler
        return [] if handler is None else [handler.target]

    def reached(self, starts: Iterable[int], ends: Collection[int | None]) -> set[int]:
        """What can run after `starts`, short of `ends`, if nothing raises."""
        return _closure(starts, self.successors, ends)

    @cached_property
    def loops(self) -> dict[int, Cycle]:
        """By header, the innermost first."""
        backward = [
            (pc, each.target)
            for pc, each in enumerate(self.instructions)
            if each.target is not None and each.target <= pc
        ]
        before: list[list[int]] = [[] for _ in self.instructions]
        for pc in range(len(self.instructions)) if backward else ():
            for after in (*self.successors(pc), *self._handlers(pc)):
                before[after].append(pc)
        bodies: dict[int, set[int]] = {}
        for pc, header in backward:
            body = _closure([pc], before.__getitem__, [header])
            if 0 not in body:  # else it is a handler, placed last, that jumps back to the main path
                bodies.setdefault(header, {header}).update(body)
        cycles = (self._cycle(header, body) for header, body in bodies.items())
        return {each.header: each for each in sorted(cycles, key=lambda each: len(each.body))}

    def _cycle(self, header: int, body: set[int]) -> Cycle:
        exits, handlers = (
            frozenset(after for pc in body for after in edges(pc)) - body
            for edges in (self.successors, self._handlers)
        )
        return Cycle(
            header, frozenset(body), exits, handlers, self.instructions[header].arg is next
        )

    def loops_around(self, pc: int) -> list[Cycle]:
        return [each for each in self.loops.values() if pc in each.body]

    def only_raises(self, pc: int) -> bool:
        return not self._returning >> pc & 1

    def join_point(self, starts: Iterable[int]) -> int | None:
        """The first instruction that all paths from `starts` pass, unless they raise."""
        after, common = self._always_reached, -1
        for pc in starts:
            common &= after[pc]
        return next(
            (at for at in range(len(after)) if common >> at & 1 and after[at] == common), None
        )

    @cached_property
    def _returning(self) -> int:
        """The instructions that can lead to something other than a `raise`, as a bit set."""
        doomed: set[int] = set()
        for pc in (*reversed(range(len(self.instructions))),) * 2:  # a handler may jump backwards
            if self.instructions[pc].kind is not Kind.RETURN and doomed.issuperset(
                self.successors(pc)
            ):
                doomed.add(pc)
        return sum(1 << pc for pc in range(len(self.instructions)) if pc not in doomed)

    @cached_property
    def _always_reached(self) -> list[int]:
        """Post-dominators, as bit sets."""
        count = len(self.instructions)
        reached = [(1 << count) - 1] * count
        changed = True
        while changed:
            changed = False
            for pc in (pc for pc in reversed(range(count)) if not self.only_raises(pc)):
                first, *others = [reached[at] for at in self.successors(pc)] or [0]
                for other in others:
                    first &= other
                changed |= reached[pc] != first | 1 << pc
                reached[pc] = first | 1 << pc
        return reached


def _closure(
    starts: Iterable[int], edges: Callable[[int], Iterable[int]], ends: Collection[int | None]
) -> set[int]:
    seen: set[int] = set()
    pending = list(starts)
    while pending:
        pc = pending.pop()
        if pc not in seen and pc not in ends:
            seen.add(pc)
            pending += edges(pc)
    return seen
