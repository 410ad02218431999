"""The small instruction set that every version of CPython is decoded into.

The stack holds exactly what CPython's would, so that CPython can take a frame over.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any, NamedTuple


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
