"""Runs frames on the tracer's values."""

from __future__ import annotations

import contextlib
import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from stillframe.runtime import devices
from stillframe.runtime.array import Array
from stillframe.runtime.modes import MODES, Untraceable, current_modes
from stillframe.runtime.numbers import is_python
from stillframe.tracer.code.frames import Frame, Request, handled_error
from stillframe.tracer.code.instructions import Kind
from stillframe.tracer.code.operations import EXHAUSTED
from stillframe.tracer.history import History
from stillframe.tracer.inputs import Inputs
from stillframe.tracer.kinds import is_a
from stillframe.tracer.pacing import Pacing
from stillframe.tracer.script import Script
from stillframe.tracer.values import (
    SCALARS,
    Generator,
    Raised,
    Ref,
    Remade,
    Retrace,
    TooLarge,
    would_raise,
)
from stillframe.tracer.world import Birth, World

MOST_INSTRUCTIONS = 1_000_000
MOST_OPS = 100_000
MOST_LAPS = 10_000  # of the loops in one frame
DEEPEST_CALL = 200

JOINED: Any = object()  # what `run` returns for an arm of a branch that has reached its end
BRANCH: Any = object()  # called with an array, to trace both ways of a jump on it
LOOP: Any = object()  # called at the top of each pass of a loop
CUPY: Any = object()  # called for a function of CuPy's, with NumPy's of the same name
NO_LISTS = ("no lists",)  # in `must_roll`: no loop that appends to a list is to be rolled
DECLINED: Any = object()  # what a handler returns to leave a call to the next one

# How to call things: by the identity of the callable, and failing that by its type.
# A handler gets the tracer, and returns the result or a Frame that will return it.
_BY_IDENTITY: dict[int, tuple[Any, Callable[..., Any]]] = {}
_REFINEMENTS: dict[int, tuple[Callable[..., Any], inspect.Signature]] = {}
_BY_TYPE: dict[type, Callable[..., Any]] = {}

_COPYABLE: tuple[type, ...] = type(iter([])), type(iter(())), Remade

_Handler = TypeVar("_Handler", bound=Callable[..., Any])


def handles(*functions: Any) -> Callable[[_Handler], _Handler]:
    """Register `handler(t, *args, **kwargs)` for calls of these functions."""

    def register(handler: _Handler) -> _Handler:
        _BY_IDENTITY.update((id(function), (function, handler)) for function in functions)
        return handler

    return register


def refines(*functions: Any) -> Callable[[_Handler], _Handler]:
    """The same, for a handler that is asked first, if the arguments fit it, and may decline."""

    def register(handler: _Handler) -> _Handler:
        _REFINEMENTS.update((id(each), (handler, inspect.signature(handler))) for each in functions)
        return handler

    return register


def _fits(signature: inspect.Signature, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    try:
        signature.bind(None, *args, **kwargs)
    except TypeError:
        return False
    return True


def calls(*kinds: type) -> Callable[[_Handler], _Handler]:
    """Register `handler(t, callable, args, kwargs)` for callables of these types."""

    def register(handler: _Handler) -> _Handler:
        _BY_TYPE.update(dict.fromkeys(kinds, handler))
        return handler

    return register


class Stopped(Exception):
    """The trace has reached the step that it was told to break at."""


@dataclass
class Yielded:
    value: Any


class Tracer(World):
    def __init__(
        self, script: Script, history: History, stop: int | None, home: str, must_roll: set[Any]
    ) -> None:
        super().__init__(script, history)
        self.must_roll = must_roll  # the sites of loops, as earlier attempts have found
        self.rolled_count = 0
        self.passes = 0  # of all loops
        self.pacing: Pacing | None = None  # None if there may be no break
        self.anonymous: set[int] = set()  # the iterators that only a `for` statement holds
        self.stop = stop
        self.home = home  # the top-level package of the compiled function
        self.frames: list[Frame] = []
        self.inputs = Inputs(self)
        self.generators: list[Generator] = []
        self.uses_tape = False

    def array_input(self, ref: Ref) -> Array | None:
        return self.inputs.array(ref)

    def discard(self) -> None:
        """Let go of the caller's objects now, rather than when the collector finds our cycles."""
        vars(self.inputs).clear()
        vars(self).clear()

    @property
    def is_break_cheap(self) -> bool:
        """It would not split a gradient's graph, or take a loop or a branch around it along."""
        return self.pacing is not None and not self.uses_tape and not self.arms

    def computes_with(self, array: Array) -> bool:
        """Whether a Python number that is made from this array stays in the graph."""
        return is_python(array) or self.frames[-1].capturing or bool(self.inputs.loops)

    def start_again_rolling(self, site: Any) -> None:
        """Have this loop rolled from its first pass, unless that has been tried."""
        if site not in self.must_roll:
            self.must_roll.add(site)
            raise Retrace

    def may_avoid_break(self, problem: Untraceable) -> bool:
        """Whether to trace again: unrolled, a loop that appends leaves more for Python to know."""
        if self.collected and (self.pacing is None or problem.kind.startswith("branch-")):
            self.must_roll.add(NO_LISTS)
            return True
        return False

    def for_loop(self, iterator: Any) -> Any:
        self.anonymous.add(id(iterator))
        return self.made(iterator)

    @contextlib.contextmanager
    def undone_on_failure(self) -> Iterator[None]:
        """For a block that traces only inside arms, where nothing older can change."""
        frames, arms, generators = list(self.frames), len(self.arms), len(self.generators)
        ops, before = self.inputs.op_count, current_modes()
        try:
            yield
        except Exception as error:
            if is_a(error, Untraceable):
                error.frames = error.frames or self.frames[:]
            self.frames[:], self.inputs.op_count = frames, ops
            del self.arms[arms:], self.generators[generators:]
            for mode, value in zip(MODES, before):
                mode.set(value)
            raise

    # Calls

    def invoke(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The result, or a Frame to run for it. Only the last thing a handler does may use this."""
        function = self.use(function)
        if id(function) in _REFINEMENTS:
            handler, signature = _REFINEMENTS[id(function)]
            result = handler(self, *args, **kwargs) if _fits(signature, args, kwargs) else DECLINED
            if result is not DECLINED:
                return result
        if id(function) not in _BY_IDENTITY:
            if (twin := devices.numpy_twin(function)) is not None:
                return self.invoke(CUPY, (function, twin, args, kwargs), {})
            kind = next(base for base in type(function).__mro__ if base in _BY_TYPE)
            return _BY_TYPE[kind](self, function, args, kwargs)
        try:
            return _BY_IDENTITY[id(function)][1](self, *args, **kwargs)
        except TypeError as error:
            if error.__traceback__ is not None and error.__traceback__.tb_next is None:
                raise would_raise(
                    f"these arguments of {function.__name__}() are not traced"
                ) from None
            raise

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call to the end. A break on the way is moved back to the instruction that is running."""
        return self.finish(self.invoke(function, args, kwargs))

    def finish(self, outcome: Any) -> Any:
        if type(outcome) is not Frame:
            return outcome
        outcome.pausable = False
        self.push(outcome)
        return self.run(len(self.frames) - 1)

    def push(self, frame: Frame) -> None:
        if len(self.frames) >= DEEPEST_CALL:
            raise TooLarge(f"calls nest more than {DEEPEST_CALL} deep")
        if self.frames:
            frame.pausable &= self.frames[-1].pausable
            frame.capturing |= self.frames[-1].capturing
        self.frames.append(frame)

    def truth(self, value: Any) -> bool:
        return bool(self.pin(self.call(operator.truth, value)))

    def iterate(self, iterable: Any) -> Iterator[Any]:
        iterator = self.call(iter, iterable)
        while (item := self.call(next, iterator, EXHAUSTED)) is not EXHAUSTED:
            self.tick()
            yield item

    def collect(self, iterable: Any) -> list[Any]:
        iterable = self.use(iterable)
        if type(iterable) in (tuple, list):
            return list(self.contents(iterable))
        return list(self.iterate(iterable))

    def perform(self, request: Request) -> Any:
        function, args, kwargs = request
        kwargs = self.use(kwargs)
        if type(kwargs) is not dict or not all(type(name) is str for name in self.contents(kwargs)):
            raise would_raise("the keyword arguments are not a dict with string keys")
        return self.invoke(function, self.collect(args), dict(self.contents(kwargs)))

    # Instructions

    def run(self, base: int, until: int | None = None) -> Any:
        """Run until the frame at depth `base` returns, yields, or reaches the pc `until`."""
        frames = self.frames
        while True:
            frame = frames[-1]
            entering, frame.entering = frame.entering, False
            at_end = frame.pc in frame.stops or (frame.pc == until and len(frames) == base + 1)
            if at_end and not entering:
                return JOINED
            self.clock += 1
            if frame.pausable:
                self.step += 1
                if self.step == self.stop:
                    raise Stopped
            try:
                at_header = frame.pc in frame.program.flow.loops and not entering
                result = self.invoke(LOOP, (), {}) if at_header else DECLINED
                result = self._execute(frame) if result is DECLINED else result
            except Raised as raised:
                self.unwind(raised, base)
                continue
            if result is not JOINED:
                frames.pop()
                if len(frames) == base:
                    return result
                frames[-1].complete(result)

    def _execute(self, frame: Frame) -> Any:
        """Returns what the frame gives its caller, or JOINED while it has more to do."""
        instruction = frame.instruction
        kind = instruction.kind
        if kind is Kind.APPLY or kind is Kind.CALL:
            request = frame.begin()
            if request.function is operator.truth and kind is Kind.APPLY:
                condition = self.use(request.args[0])
                if is_a(condition, Array) and (frame.capturing or is_python(condition)):
                    return self.invoke(BRANCH, (condition,), {})
            result = self.invoke(*request) if kind is Kind.APPLY else self.perform(request)
            if type(result) is Frame:
                self.push(result)
                self.tick()
            else:
                is_iterator = instruction.arg is iter and is_a(result, _COPYABLE)
                if is_iterator and (result is not request.args[0] or self._is_just_made(result)):
                    self.for_loop(result)
                frame.complete(self.note(result))
        elif kind is Kind.RETURN:
            return frame.stack.pop()
        elif kind is Kind.YIELD:
            return Yielded(frame.stack.pop())
        elif kind is Kind.SUSPEND:
            self.generators.append(Generator(frame))
            return self.note(self.generators[-1])
        elif kind is Kind.RERAISE:
            raise Raised(frame.stack.pop())
        elif kind is Kind.UNKNOWN:
            cause = f"the instruction {instruction.arg} is not traced, so Python runs the rest"
            raise Untraceable("frame", cause)
        elif kind is Kind.LOAD and instruction.arg not in frame.locals:
            raise would_raise(f"{instruction.arg} is unbound")
        else:
            laps = frame.laps
            frame.move(self._read_control)
            if frame.laps != laps:
                self.tick()
        return JOINED

    def _is_just_made(self, value: Any) -> bool:
        """By the last instruction, so that only the stack can hold it."""
        return id(value) in self.born and self.born[id(value)].clock == self.clock - 1

    def note(self, result: Any) -> Any:
        """Remember where an object came from, in case a break has to be moved back to there."""
        plain = type(result) in SCALARS or is_a(result, Ref | tuple | type | Array)
        return result if plain or result is None or result is EXHAUSTED else self.made(result)

    def _read_control(self, value: Any) -> Any:
        value = self.use(value)
        return self.contents(value) if type(value) is tuple else value

    def tick(self) -> None:
        """Count a pass of a loop, or a call, against the limits."""
        self.clock += 1
        if self.clock > MOST_INSTRUCTIONS:
            raise TooLarge(f"it runs more than {MOST_INSTRUCTIONS:,} instructions")
        if self.frames and self.frames[-1].laps > MOST_LAPS:
            raise TooLarge(f"its loops make more than {MOST_LAPS:,} passes")
        if self.inputs.op_count > MOST_OPS:
            raise TooLarge(f"its graph has more than {MOST_OPS:,} ops")

    # Exceptions

    def raising(self, error: Any) -> None:
        """Chain a new exception, and date it: only a real raise gives it a traceback."""
        birth = self.born.get(id(error))
        self.born[id(error)] = Birth(error, self.step, birth.clock if birth else self.clock)
        context = self.use(handled_error(self.frames))
        if context is not error and context is not None:
            error.__context__ = context

    def unwind(self, raised: Raised, base: int) -> None:
        error = raised.error
        if type(error) is not Ref and id(error) not in self.born and id(error) not in self.outside:
            self.raising(error)  # a builtin raised it
        while not self.frames[-1].catch(raised.error):
            self.frames.pop()
            if len(self.frames) == base:
                raise raised
