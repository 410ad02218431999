"""Frames. They hold the tracer's values during a trace, and real ones after a fallback."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from stillframe.tracer.code.flow import Cycle
from stillframe.tracer.code.instructions import (
    NULL,
    RESULT,
    CallForm,
    Cell,
    Const,
    Instruction,
    Kind,
    Slot,
)
from stillframe.tracer.code.program import Program


@dataclass(frozen=True, eq=False)
class Handling:
    """The stack slot that marks an `except` or `finally` block as running for an exception."""

    error: Any


class Request(NamedTuple):
    """`function(*args, **kwargs)`: what an instruction needs done."""

    function: Any
    args: Any
    kwargs: Any


class Progress(NamedTuple):
    """How far the tracer is with one run of a loop."""

    iterator: Any  # None for a `while`
    first_op: int
    first_step: int
    first_pass: int  # among those of all loops
    passes: int = 0
    refusal: Any = None  # why the rest of it cannot be rolled


@dataclass(eq=False)
class Frame:
    program: Program
    globals: dict[str, Any]
    locals: dict[str, Any]  # a cell variable holds its cell; an unbound one is absent
    stack: list[Any] = field(default_factory=list)
    pc: int = 0
    namespace: dict[str, Any] | None = None  # of a class body
    pausable: bool = True  # its result goes straight to its caller's stack, so it can be resumed
    capturing: bool = False
    laps: int = 0
    progress: dict[int, Progress] = field(default_factory=dict)  # by the loop's header
    # While it is one pass of a rolled loop: the loop, the stack at each way out, and where to stop.
    lap: tuple[Cycle, dict[int, list[Any]]] | None = None
    stops: frozenset[int] = frozenset()
    entering: bool = False  # the pass has yet to run its first instruction

    @property
    def instruction(self) -> Instruction:
        return self.program.instructions[self.pc]

    def copy(self) -> Frame:
        copies = {name: getattr(self, name).copy() for name in ("locals", "stack", "progress")}
        return replace(self, **copies)

    def site(self, pc: int) -> tuple[int, int]:
        return id(self.program.code), pc

    def _pick(self, slots: Sequence[Any], taken: Sequence[Any]) -> list[Any]:
        picked = []
        for slot in slots:
            if type(slot) is int:
                slot = taken[slot]
            elif type(slot) is Const:
                slot = slot.value
            elif type(slot) is Cell:
                slot = self.locals[slot.name]
            elif slot is Slot.GLOBALS or slot is Slot.NAMESPACE:
                slot = self.globals if slot is Slot.GLOBALS else self.namespace
            picked.append(slot)
        return picked

    def _shuffle(self, takes: int, gives: Sequence[Any]) -> list[Any]:
        keep = len(self.stack) - takes
        taken = self.stack[keep:]
        self.stack[keep:] = self._pick(gives, taken)
        return taken

    def begin(self) -> Request:
        """Start an APPLY or a CALL, leaving a hole on the stack for `complete` to fill."""
        instruction = self.instruction
        taken = self._shuffle(instruction.takes, instruction.gives)
        if instruction.kind is Kind.APPLY:
            operands = self._pick(instruction.operands, taken)
            return Request(instruction.arg, tuple(x for x in operands if x is not NULL), {})
        function, *args = (slot for slot in taken if slot is not NULL)
        if instruction.arg is CallForm.UNPACKED:
            return Request(function, args[0], args[1] if len(args) > 1 else {})
        names = args.pop() if instruction.arg is CallForm.NAMES_ON_TOP else instruction.arg
        names = getattr(names, "value", names)  # a constant, even if a pause has come between
        split = len(args) - len(names)
        return Request(function, tuple(args[:split]), dict(zip(names, args[split:])))

    def complete(self, result: Any) -> None:
        for depth in range(1, min(len(self.stack), 2) + 1):
            if self.stack[-depth] is RESULT:
                self.stack[-depth] = result
                break
        self.pc += 1

    def move(self, read: Callable[[Any], Any]) -> None:
        """Run an instruction that only moves values or control. `read` opens a bool or a tuple."""
        instruction, stack = self.instruction, self.stack
        kind, following = instruction.kind, self.pc + 1
        if kind is Kind.LOAD:
            stack.append(self.locals[instruction.arg])
        elif kind is Kind.STORE:
            self.locals[instruction.arg] = stack.pop()
            if self.locals[instruction.arg] is NULL:
                del self.locals[instruction.arg]
        elif kind is Kind.SHUFFLE:
            self._shuffle(instruction.takes, instruction.gives)
        elif kind is Kind.JUMP_IF:
            jumps = read(stack[-1]) is instruction.arg
            self._shuffle(instruction.takes, instruction.jump_gives if jumps else instruction.gives)
            following = instruction.target if jumps else following
        elif kind is Kind.JUMP:
            following = instruction.target
        elif kind is Kind.SPREAD:
            stack.extend(reversed(read(stack.pop())))
        elif kind is Kind.TAKE:
            stack.append(self.locals.pop(instruction.arg, NULL))
        else:
            assert kind is Kind.BEGIN_HANDLER, kind
            stack.insert(-1, Handling(stack[-1]))
        self.laps += following <= self.pc
        self.pc = following

    def catch(self, error: Any) -> bool:
        """Go to the handler of the current instruction, if it has one."""
        handler = self.instruction.handler
        if handler is None:
            return False
        self.stack[handler.depth :] = [0, error] if handler.push_offset else [error]
        self.pc = handler.target
        return True

    def pause(self, worth_keeping: Callable[[Any], bool]) -> tuple[Position, list[Any]]:
        """Split a frame that awaits a result into its position and its values."""
        program, handler = self.program, self.instruction.handler
        live = program.live[self.pc + 1] | program.live[handler.target if handler else -1]
        names = tuple(name for name in program.names if name in self.locals or name not in live)
        held = (self.locals.get(name) for name in names)
        values = [v if name in live or worth_keeping(v) else None for name, v in zip(names, held)]
        layout = tuple(
            x if type(x) is Slot else Handling if type(x) is Handling else None for x in self.stack
        )
        values += [x.error if type(x) is Handling else x for x in self.stack if type(x) is not Slot]
        return Position(program, self.globals, self.pc, names, layout, self.capturing), values


@dataclass(frozen=True, eq=False)
class Position:
    """A paused frame without its values."""

    program: Program
    globals: dict[str, Any]
    pc: int
    names: tuple[str, ...]
    layout: tuple[Any, ...]  # for each stack slot: NULL, RESULT, Handling, or None for a value
    capturing: bool

    @property
    def key(self) -> tuple[Any, ...]:
        return id(self.program.code), id(self.globals), self.pc, self.names, self.layout

    @property
    def labels(self) -> list[str]:
        """A name for each of its values."""
        temporaries = (slot for slot in self.layout if type(slot) is not Slot)
        return [*self.names, *(f"<temporary {at}>" for at, _ in enumerate(temporaries))]

    def frame(self, values: Iterator[Any]) -> Frame:
        variables = {name: next(values) for name in self.names}
        stack = [
            next(values) if slot is None else Handling(next(values)) if slot is Handling else slot
            for slot in self.layout
        ]
        return Frame(
            self.program, self.globals, variables, stack, self.pc, capturing=self.capturing
        )


def handled_error(frames: Sequence[Frame]) -> Any:
    """The exception that `sys.exception()` would give, or None."""
    slots = (slot for frame in reversed(frames) for slot in reversed(frame.stack))
    return next((slot.error for slot in slots if type(slot) is Handling), None)
