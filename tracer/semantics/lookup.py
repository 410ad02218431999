"""Types of values, what their classes define, and calls of methods that are written in C."""

from __future__ import annotations

import collections
import types
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import numpy as np

from stillframe.runtime.array import Array
from stillframe.runtime.plain import PlainArray
from stillframe.tracer.interpreter import Tracer
from stillframe.tracer.kinds import is_a
from stillframe.tracer.values import (
    DESCRIPTORS,
    FIELDS,
    MISSING,
    Bound,
    FreeRange,
    Generator,
    Ref,
    Super,
    is_builtin_type,
    is_named,
    is_own_module,
    natively,
    unsupported,
    would_raise,
)

_TUPLE_FIELD = type(vars(collections.namedtuple("Sample", "field"))["field"])
STANDS_FOR = {
    Bound: types.MethodType,
    Super: super,
    Generator: types.GeneratorType,
    FreeRange: range,
}


def type_of(t: Tracer, value: Any) -> Any:
    if type(value) is Ref:
        if value.used is MISSING or value.used is value:
            return t.require_type(value)
        value = value.used
    if is_a(value, PlainArray):
        return value._python_type
    return STANDS_FOR.get(type(value), type(value))


def class_attribute(t: Tracer, kind: type, name: str, after: type | None = None) -> Any:
    """The first definition of `name` along the MRO, or MISSING."""
    order = kind.__mro__
    for position in range(0 if after is None else order.index(after) + 1, len(order)):
        base = order[position]
        found = vars(base).get(name, MISSING)
        is_our_array = issubclass(base, Array) and is_own_module(base.__module__)
        if not (is_builtin_type(base) or is_our_array or id(base) in t.born):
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
    is_private = name.startswith("_") and name not in ("__call__", "__init__")
    if is_private and is_own_module(base.__module__) and (found is MISSING or is_named(found)):
        return found if found is MISSING else t.adopt(found, f"{base.__qualname__}.{name}")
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


def bind(t: Tracer, found: Any, instance: Any, owner: type) -> Any:
    """`found.__get__(instance, owner)` if it has one. On a class, `instance` is MISSING."""
    if not defines(t, found, "__get__"):
        return found
    found = t.use(found)
    kind = type(found)
    if kind is staticmethod:
        return t.field(found, "__func__")
    if kind is classmethod or kind is types.ClassMethodDescriptorType:
        return Bound(t.field(found, "__func__") if kind is classmethod else found, owner)
    if kind is types.FunctionType or kind in DESCRIPTORS or kind is type(np.sum):
        return found if instance is MISSING else Bound(found, instance)
    if kind in (types.MethodType, Bound):
        return found
    getter = class_attribute(t, kind, "__get__")
    if type(getter) not in DESCRIPTORS:
        return t.call(getter, found, None if instance is MISSING else instance, owner)
    if instance is MISSING:
        return found
    if is_a(found, property):
        return t.call(t.field(found, "fget"), instance)
    if kind is _TUPLE_FIELD:
        return t.contents(instance)[found.__reduce__()[1][0]]
    if kind not in FIELDS:
        raise unsupported(f"a {kind.__name__} attribute")
    return t.call(getter, found, instance)


def special(t: Tracer, value: Any, name: str) -> Any:
    """A special method, found on the type alone and bound; or MISSING."""
    kind = type_of(t, value)
    found = class_attribute(t, kind, name)
    return found if found is MISSING else bind(t, found, t.use(value), kind)


def required(t: Tracer, value: Any, name: str) -> Any:
    method = special(t, value, name)
    if method is MISSING or method is None:
        raise would_raise(f"a {type_of(t, value).__name__} has no {name}")
    return method


def refuse(t: Tracer, function: Any, *operands: Any) -> NoReturn:
    """Raise Python's own error for an operation that the operands' types do not define."""
    used = [t.use(operand) for operand in operands]
    if not any(is_a(each, Array) or type(each) in STANDS_FOR for each in used):
        natively(function, *(each.value if type(each) is Ref else each for each in used))
    kinds = " and ".join(type_of(t, each).__name__ for each in used)
    raise would_raise(f"{function.__name__} is not defined for {kinds}")


# Methods of builtin types, by the type that defines them: (t, descriptor, self, *args, **kwargs).
METHODS: dict[type, Callable[..., Any]] = {}

_Handler = TypeVar("_Handler", bound=Callable[..., Any])


def methods_of(*kinds: type) -> Callable[[_Handler], _Handler]:
    def register(handler: _Handler) -> _Handler:
        METHODS.update(dict.fromkeys(kinds, handler))
        return handler

    return register
