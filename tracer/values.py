"""The tracer's values.

Nearly all are ordinary Python objects: constants, the runtime's traced arrays, objects that the
traced code made (which the tracer changes freely), and objects from outside (which it never
changes; see `world`). `Ref` stands for one not yet looked at; `Bound`, `Super` and `Generator` for
objects that CPython could not make of such values.
"""

from __future__ import annotations

import collections
import enum
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from stillframe.ir.sizes import Size, Symbolic, is_local
from stillframe.runtime.modes import Untraceable
from stillframe.tracer.code.frames import Frame
from stillframe.tracer.kinds import is_a
from stillframe.tracer.script import HEAP_TYPE, IMMUTABLE_TYPE, Script

MISSING: Any = type("Missing", (), {"__repr__": lambda self: "<missing>"})()


class Ref:
    """A value from outside that nothing has looked at yet, so no guard depends on it.

    A number or string that is `free` stays a Ref once used: the translation computes with it.
    """

    __slots__ = ("_expression", "_script", "free", "label", "size", "trusted", "used", "value")

    def __init__(self, value: Any, expression: str, label: str, script: Script | None) -> None:
        self.value = value
        self.label = label  # the same in every translation of a function, and readable
        self._expression, self._script = expression, script
        self.used: Any = MISSING
        self.free = False
        self.trusted = False  # its type follows from where it was read
        self.size: Symbolic | None = None  # for a free int

    @property
    def expr(self) -> str:
        """How the translation names it. The first use adds the read to the guards."""
        if self._script is not None:
            self._expression, self._script = self._script.read(self._expression, self.label), None
        return self._expression


@dataclass(frozen=True, eq=False)
class Bound:
    function: Any
    instance: Any

    def __call__(self) -> None:
        """Only so that builtins which insist on a callable will hold one."""
        raise AssertionError("only the tracer calls its methods")


@dataclass(frozen=True, eq=False)
class Super:
    owner: type
    instance: Any


@dataclass(eq=False)
class Generator:
    frame: Frame | None  # None once it has finished
    started: bool = False
    running: bool = False


class Remade:
    """Stands for a builtin object."""

    def recipe(self) -> tuple[Any, ...] | None:
        """A function and its arguments that make the real one, if any do."""
        raise NotImplementedError


class FreeRange(Remade):
    """A range whose bounds are sizes. Any use but a loop over it needs their real values."""

    def __init__(self, start: Size, stop: Size, step: int) -> None:
        self.bounds = start, stop, step

    def recipe(self) -> tuple[Any, ...]:
        return range, *self.bounds

    def pinned(self) -> range:
        if is_local(self.bounds):
            raise unknown_length()
        return range(*self.bounds)


@dataclass(eq=False)
class Rows:
    """Stands, in a list, for the items that a rolled loop has appended."""

    array: Any
    kind: type  # of each item
    aliases: list[Any]  # the arrays that an item may be
    state: list[Any]  # of those, when the loop ended
    pinned: Callable[[], None]  # starts the trace again, with real items


class TraceSignal(Exception):
    """Unwinds the tracer. Builtins that it runs must pass these on, not take them for their own."""


class TooLarge(TraceSignal):
    pass


class Retrace(TraceSignal):
    """Start again: a loop has turned out to need rolling."""


class Raised(TraceSignal):
    """The traced code raised `error`."""

    def __init__(self, error: Any) -> None:
        self.error = error


class InternalFault(TraceSignal):
    """Carries a bug of ours through code that would take it for the traced program's error."""


def natively(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run a builtin on the traced code's behalf."""
    try:
        return function(*args, **kwargs)
    except (TraceSignal, Untraceable, RecursionError):
        raise
    except Exception as error:
        raise Raised(error.with_traceback(None)) from None


def would_raise(problem: str) -> Untraceable:
    """The operation looks wrong. Doing it for real gives the very error that Python gives."""
    return Untraceable("error", problem)


def unknown_length() -> Untraceable:
    cause = "the number of items is known only while the graph runs"
    return Untraceable("data-dependent-length", cause, "take them in a `for` loop")


def unsupported(what: str) -> Untraceable:
    return Untraceable("unsupported", f"{what} cannot be traced", "move it out of the function")


NUMBERS: frozenset[type] = frozenset(
    {int, float, complex, *(t for t in np.sctypeDict.values() if np.dtype(t).kind in "iufc")}
)
SCALARS: frozenset[type] = NUMBERS | {bool, np.bool_, str, bytes}
SINGLETONS = frozenset({types.NoneType, types.EllipsisType, types.NotImplementedType})
DESCRIPTORS = frozenset(
    {types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType}
)
FIELDS = frozenset({types.MemberDescriptorType, types.GetSetDescriptorType})
CONTAINERS = (
    collections.OrderedDict,
    collections.defaultdict,
    dict,
    list,
    tuple,
    set,
    frozenset,
    collections.deque,
)

_SELF_CONTAINED = (range, np.dtype, np.finfo, np.iinfo, types.CodeType)
_NAMED = (
    type,
    types.ModuleType,
    np.ufunc,
    type(np.sum),
    enum.Enum,
    types.UnionType,
    types.GenericAlias,
    *DESCRIPTORS,
    *FIELDS,
)


def is_self_contained(value: Any) -> bool:
    """Whether it is immutable through and through, so that anything pure can be run on it."""
    kind = type(value)
    if kind is frozenset:
        return all(map(is_self_contained, value))
    return kind in SCALARS or kind in SINGLETONS or issubclass(kind, _SELF_CONTAINED)


def is_nan(value: Any) -> bool:
    return type(value) in NUMBERS and bool(value != value)


def is_named(value: Any) -> bool:
    """Whether it is one of a kind, like a class or a module, and so is guarded by identity."""
    kind = type(value)
    if kind is types.BuiltinFunctionType:
        return value.__self__ is None or issubclass(type(value.__self__), _NAMED)
    if kind is types.FunctionType:
        return is_leaf(value) or module_of(value).partition(".")[0] == "numpy" or is_ours(value)
    return kind is object or issubclass(kind, _NAMED)


def module_of(function: types.FunctionType) -> str:
    """Where its code is, whatever `functools.wraps` has made it claim."""
    return str(function.__globals__.get("__name__", ""))


def is_leaf(function: types.FunctionType) -> bool:
    return module_of(function).startswith("stillframe.runtime.")


def is_ours(function: types.FunctionType) -> bool:
    """A function of this package, which is taken to keep its code and its defaults."""
    module = module_of(function)
    is_nested = "<locals>" in function.__code__.co_qualname
    return module == "stillframe.tracer.code.operations" or (
        is_own_module(module) and not is_nested
    )


def is_own_module(name: object) -> bool:
    return type(name) is str and name.startswith("stillframe.")


def builtin_base(kind: type) -> Any:
    """The nearest ancestor that is written in C."""
    return next(base for base in kind.__mro__ if is_builtin_type(base))


def is_builtin_type(kind: type) -> bool:
    return bool(kind.__flags__ & IMMUTABLE_TYPE) or not kind.__flags__ & HEAP_TYPE


def same_constant(a: Any, b: Any) -> bool:
    """Equality that tells -0.0 from 0.0, and finds a NaN equal to one of its own sign."""
    if type(a) is not type(b):
        return False
    by_text = is_a(a, float | complex | np.inexact | range | frozenset)
    if is_nan(a) and any(np.signbit([a.real, a.imag]) != np.signbit([b.real, b.imag])):
        return False
    return repr(a) == repr(b) if by_text else bool(a == b)
