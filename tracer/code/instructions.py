"""The small instruction set that every version of CPython is decoded into.

The stack holds exactly what CPython's would, so that CPython can take a frame over.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from types import CodeType
from typing import Any, NamedTuple

# Code that names one of these may look at any of its own variables.
_INTROSPECTION = {
    "locals",
    "vars",
    "dir",
    "eval",
    "exec",
    "breakpoint",
    "_getframe",
    "currentframe",
}


class Kind(enum.Enum):
    SHUFFLE = enum.auto()  # replace the top `takes` slots by `gives`
    APPLY = enum.auto()  # the same, where RESULT stands for `arg(*operands)`
    CALL = enum.auto()  # a call with `takes` slots; `arg` is the keyword names, or a CallForm
    SPREAD = enum.auto()  # replace a tuple by its items, the first on top
    LOAD = enum.auto()  # the local `arg`
    TAKE = enum.auto()  # the same, unbinding it, or NULL if it was unbound
    STORE = enum.auto()  # NULL unbinds
    JUMP = enum.auto()
    JUMP_IF = enum.auto()  # if the bool on top is `arg`; shuffles by `gives` or `jump_gives`
    BEGIN_HANDLER = enum.auto()  # slip a Handling under the exception on top
    RERAISE = enum.auto()
    RETURN = enum.auto()
    SUSPEND = enum.auto()  # return this frame as a generator
    YIELD = enum.auto()
    UNKNOWN = enum.auto()  # CPython must run the rest of the frame


class CallForm(enum.Enum):
    NAMES_ON_TOP = enum.auto()
    UNPACKED = enum.auto()  # f(*args) or f(*args, **kwargs)


class Slot(enum.Enum):
    """In `operands` and `gives`, an int is one of the slots taken, counted from the lowest."""

    NULL = enum.auto()
    RESULT = enum.auto()
    GLOBALS = enum.auto()
    NAMESPACE = enum.auto()  # of a class body


NULL, RESULT = Slot.NULL, Slot.RESULT


class Const(NamedTuple):
    value: Any


class Cell(NamedTuple):
    """The cell in a local variable."""

    name: str


class Handler(NamedTuple):
    target: int
    depth: int
    push_offset: bool


@dataclass(slots=True)
class Instruction:
    kind: Kind
    arg: Any = None
    takes: int = 0
    operands: tuple[Any, ...] = ()
    gives: tuple[Any, ...] = ()
    jump_gives: tuple[Any, ...] = ()
    target: Any = None
    handler: Handler | None = None
    location: Any = None
    original: int | None = None  # the instruction of CPython's at which it can take over from here
    final: bool = False  # never continues to the next one


@dataclass(eq=False)
class Program:
    code: CodeType
    instructions: list[Instruction]

    @cached_property
    def names(self) -> tuple[str, ...]:
        code = self.code
        return tuple(dict.fromkeys(code.co_varnames + code.co_cellvars + code.co_freevars))

    def successors(self, pc: int) -> Iterator[int]:
        instruction = self.instructions[pc]
        if not instruction.final:
            yield pc + 1
        if instruction.target is not None:
            yield instruction.target

    @cached_property
    def live(self) -> list[frozenset[str]]:
        """The locals that may still be read, on reaching each instruction."""
        code = self.code
        always = frozenset(code.co_cellvars + code.co_freevars)
        if "super" in code.co_names:
            always |= set(code.co_varnames[:1])
        if not _INTROSPECTION.isdisjoint(code.co_names):
            always = frozenset(self.names)
        live = [always] * (len(self.instructions) + 1)
        changed = True
        while changed:
            changed = False
            for pc, instruction in reversed(list(enumerate(self.instructions))):
                names = always.union(*(live[after] for after in self.successors(pc)))
                if instruction.kind is Kind.STORE and instruction.arg not in always:
                    names -= {instruction.arg}
                elif instruction.kind in (Kind.LOAD, Kind.TAKE):
                    names |= {instruction.arg}
                elif instruction.kind is Kind.UNKNOWN:
                    names = frozenset(self.names)
                if instruction.handler:
                    names |= live[instruction.handler.target]
                changed |= names != live[pc]
                live[pc] = names
        return live

    def join_point(self, pc: int) -> int | None:
        """The first instruction that every path from `pc` passes; None if that is only the exit."""
        after = self._always_reached
        later = after[pc] & ~(1 << pc)
        return next(
            (at for at in range(len(after)) if later >> at & 1 and after[at] == later), None
        )

    @cached_property
    def _always_reached(self) -> list[int]:
        """Post-dominators, as bit sets."""
        count = len(self.instructions)
        reached = [(1 << count) - 1] * count
        changed = True
        while changed:
            changed = False
            for pc in reversed(range(count)):
                first, *others = [reached[at] for at in self.successors(pc) if at < count] or [0]
                for other in others:
                    first &= other
                changed |= reached[pc] != first | 1 << pc
                reached[pc] = first | 1 << pc
        return reached
