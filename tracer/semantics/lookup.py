"""Types of values, what their classes define, and calls of methods that are written in C."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from types import GeneratorType, MethodType
from typing import Any, TypeVar

from stillframe.runtime.array import Array
from stillframe.runtime.plain import PlainArray
from stillframe.tracer.code.frames import Frame
from stillframe.tracer.interpreter import Tracer
from stillframe.tracer.values import MISSING, Ref, is_builtin_type, would_raise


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


_STANDS_FOR = {Bound: MethodType, Super: super, Generator: GeneratorType}


def type_of(t: Tracer, value: Any) -> Any:
    if type(value) is Ref:
        if value.used is MISSING or value.used is value:
            return t.require_type(value)
        value = value.used
    if isinstance(value, PlainArray):
        return value._python_type
    return _STANDS_FOR.get(type(value), type(value))


def class_attribute(t: Tracer, kind: type, name: str, after: type | None = None) -> Any:
    """The first definition of `name` along the MRO, or MISSING."""
    order = kind.__mro__
    for position in range(0 if after is None else order.index(after) + 1, len(order)):
        base = order[position]
        found = vars(base).get(name, MISSING)
        if not (is_builtin_type(base) or issubclass(base, Array) or id(base) in t.born):
            found = _guarded(t, kind, position, name, found)
        if found is not MISSING:
            return found
    return MISSING


def _guarded(t: Tracer, kind: type, position: int, name: str, found: Any) -> Any:
    base = kind.__mro__[position]
    entry, root = t.entry(base), t.entry(kind)
    assert entry is not None
    if name in entry.items:
        return entry.items[name]
    owner = f"{root.ref.expr}.__mro__[{position}]" if root and position else entry.ref.expr
    namespace, key = t.script.read(f"{owner}.__dict__", base.__name__), t.script.constant(name)
    label = f"{base.__qualname__}.{name}"
    if found is MISSING:
        t.script.require(f"{key} not in {namespace}", f"{label} is absent")
        return MISSING
    entry.items[name] = t.read(found, f"{namespace}[{key}]", label)
    return entry.items[name]


def defines(t: Tracer, value: Any, name: str) -> bool:
    return class_attribute(t, type_of(t, value), name) is not MISSING


def special(t: Tracer, value: Any, name: str) -> Any:
    """A special method, found on the type alone and bound; or MISSING."""
    kind = type_of(t, value)
    found = class_attribute(t, kind, name)
    return found if found is MISSING else t.bind(found, t.use(value), kind)


def required(t: Tracer, value: Any, name: str) -> Any:
    method = special(t, value, name)
    if method is MISSING or method is None:
        raise would_raise(f"a {type_of(t, value).__name__} has no {name}")
    return method


# Methods of builtin types, by the type that defines them: (t, descriptor, self, *args, **kwargs).
METHODS: dict[type, Callable[..., Any]] = {}

_Handler = TypeVar("_Handler", bound=Callable[..., Any])


def methods_of(*kinds: type) -> Callable[[_Handler], _Handler]:
    def register(handler: _Handler) -> _Handler:
        METHODS.update(dict.fromkeys(kinds, handler))
        return handler

    return register
