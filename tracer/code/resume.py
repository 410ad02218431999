"""Real frames for paused ones: to do one operation in, or to finish in."""

import inspect
from collections.abc import Callable, Sequence
from types import CodeType, FunctionType
from typing import Any

from bytecode import Bytecode, Instr, Label

from stillframe.tracer.code.decoder import disassemble
from stillframe.tracer.code.frames import Frame, Handling, Position, Request, handled_error
from stillframe.tracer.code.instructions import NULL, Kind
from stillframe.tracer.code.operations import throw
from stillframe.tracer.code.program import Program

Caller = Callable[[Any, Any, Any], Any]  # (function, args, kwargs)


def perform(function: Any, args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _raise(function: Any, args: Any, kwargs: Any) -> Any:
    """For a `raise` statement, whose traceback must end in the user's frame."""
    if args[1:]:
        raise args[0] from args[1]
    if args:
        raise args[0]
    return function()


def _stand_in(program: Program, scope: dict[str, Any], pc: int) -> Caller:
    """`perform`, in a frame that tracebacks, warnings and loggers take for the user's line."""
    body = _raise if program.instructions[pc].arg is throw else perform
    code, template = program.code, Bytecode.from_code(body.__code__)
    template.filename, template.first_lineno = code.co_filename, code.co_firstlineno
    template.name, template.qualname = code.co_name, code.co_qualname
    for instruction in template:
        if isinstance(instruction, Instr):
            instruction.location = program.instructions[pc].location
    return FunctionType(template.to_code(), scope)


def caller(positions: Sequence[Position]) -> Caller:
    """Makes a call from inside stand-ins for these frames."""
    outermost, *inner = [_stand_in(p.program, p.globals, p.pc) for p in positions] or [perform]

    def call(*request: Any) -> Any:
        for stand_in in reversed(inner):
            request = stand_in, request, {}
        return outermost(*request)

    return call if inner else outermost


def while_handling(error: BaseException | None, call: Callable[..., Any], *request: Any) -> Any:
    """Make a call as an `except` block for `error` would."""
    if error is None:
        return call(*request)
    traceback, context = error.__traceback__, error.__context__
    try:
        raise error
    except BaseException:
        error.__traceback__, error.__context__ = traceback, context
        return call(*request)


class Finisher:
    """Runs the rest of a frame that holds real values in CPython."""

    def __init__(self) -> None:
        self._codes: dict[Any, CodeType] = {}
        self._stand_ins: dict[int, Caller] = {}

    def prepare(self, frame: Frame) -> Request:
        """The call that finishes the frame."""
        while frame.instruction.original is None:
            if frame.instruction.kind is Kind.RETURN:
                return Request(lambda value: value, (frame.stack.pop(),), {})
            self._step(frame)
        code, stack = frame.program.code, frame.stack
        names = [name for name in frame.program.names if name not in code.co_freevars]
        unbound = tuple(name for name in names if name not in frame.locals)
        layout = tuple(x if x is NULL else Handling if type(x) is Handling else None for x in stack)
        key = frame.instruction.original, unbound, layout
        if key not in self._codes:
            self._codes[key] = _resume_code(code, names, *key)
        closure = tuple(frame.locals[name] for name in code.co_freevars)
        function = FunctionType(self._codes[key], frame.globals, closure=closure)
        slots = [x.error if type(x) is Handling else x for x in stack if x is not NULL]
        return Request(function, (*map(frame.locals.get, names), *slots), {})

    def _step(self, frame: Frame) -> None:
        """We are inside one of CPython's instructions, and have to finish that first."""
        instruction = frame.instruction
        if instruction.kind is Kind.RERAISE:
            if not frame.catch(error := frame.stack.pop()):
                _raise_again(error)
            return
        if instruction.kind not in (Kind.APPLY, Kind.CALL):
            frame.move(lambda value: value)
            return
        if frame.pc not in self._stand_ins:
            self._stand_ins[frame.pc] = _stand_in(frame.program, frame.globals, frame.pc)
        try:
            result = while_handling(
                handled_error([frame]), self._stand_ins[frame.pc], *frame.begin()
            )
        except BaseException as failure:
            if not frame.catch(failure):
                raise
        else:
            frame.complete(result)


def _raise_again(error: BaseException) -> None:
    context = error.__context__
    try:
        raise error
    finally:
        error.__context__ = context


def _resume_code(
    code: CodeType, names: Sequence[str], at: int, unbound: Sequence[str], layout: Sequence[Any]
) -> CodeType:
    """Code that takes every local (cells as they are), then the stack, and jumps to `at`."""
    body, entry = disassemble(code), Label()
    positions = [index for index, item in enumerate(body) if isinstance(item, Instr)]
    body.insert(positions[at], entry)
    slots = {depth: f".slot{depth}" for depth, slot in enumerate(layout) if slot is not NULL}
    body.argnames = [*names, *slots.values()]
    body.argcount, body.posonlyargcount, body.kwonlyargcount = len(body.argnames), 0, 0
    body.flags &= ~(inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)

    head: list[Any] = [Instr("COPY_FREE_VARS", len(body.freevars))] if body.freevars else []
    head += [Instr("RESUME", 0), *(Instr("DELETE_FAST", name) for name in unbound)]
    for depth, slot in enumerate(layout):
        if slot is NULL:
            head.append(Instr("PUSH_NULL"))
            continue
        head += [Instr("LOAD_FAST", slots[depth]), Instr("DELETE_FAST", slots[depth])]
        if slot is Handling:  # makes the exception current, and leaves the previous one here
            head += [Instr("PUSH_EXC_INFO"), Instr("POP_TOP")]
    body[:0] = [*head, Instr("JUMP_FORWARD", entry)]
    return body.to_code(stacksize=code.co_stacksize + 1, compute_exception_stack_depths=False)
