"""Parts of the standard library that are written in C, or that lean on locks and addresses."""

import builtins
import contextlib
import copy
import copyreg
import dataclasses
import enum
import functools
import importlib
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from stillframe.runtime.plain import PlainArray, PlainScalar
from stillframe.tracer.interpreter import DECLINED, Tracer, handles, refines
from stillframe.tracer.kinds import is_a
from stillframe.tracer.semantics.calls import SUBSTITUTES
from stillframe.tracer.semantics.lookup import class_attribute, defines, special
from stillframe.tracer.semantics.scalars import is_scalar
from stillframe.tracer.values import (
    MISSING,
    Raised,
    Ref,
    builtin_base,
    is_named,
    natively,
    unsupported,
    would_raise,
)

# C functions that have a twin in Python


def _without_accelerator(name: str) -> dict[str, Any]:
    """The globals of a second copy of a module, which cannot import its C version."""

    def load(module: str, *rest: Any) -> Any:
        if module == f"_{name}":
            raise ImportError(module)
        return __import__(module, *rest)

    scope = {"__name__": name, "__builtins__": vars(builtins) | {"__import__": load}}
    loader: Any = importlib.import_module(name).__loader__
    exec(loader.get_code(name), scope)
    return scope


def _register_twin(module: str, name: str) -> None:
    @handles(getattr(importlib.import_module(module), name))
    def run(t: Tracer, *args: Any, **kwargs: Any) -> Any:
        try:
            return t.call(_twins(module)[name], *args, **kwargs)
        except Raised:
            raise would_raise(f"{name}() fails, and its twin words errors differently") from None


_twins = functools.cache(_without_accelerator)
for _module, _names in {
    "bisect": "bisect_left bisect_right insort_left insort_right",
    "collections": "_count_elements",
    "functools": "cmp_to_key",
    "heapq": "heapify heappop heappush heappushpop heapreplace",
    "operator": "concat iconcat inv length_hint",
}.items():
    for _name in _names.split():
        _register_twin(_module, _name)


# Python functions, known by their code


def _substitute(function: Any) -> Callable[[Callable[..., Any]], None]:
    return functools.partial(SUBSTITUTES.__setitem__, function.__code__)


@_substitute(functools.cached_property.__get__)
def _cached_property(t: Tracer, _: Any, descriptor: Any, instance: Any, owner: Any = None) -> Any:
    if t.use(instance) is None:
        return descriptor
    name = t.key(t.call(getattr, descriptor, "attrname"))
    namespace = t.instance_dict(t.use(instance))
    if name is None or namespace is None or is_a(t.use(instance), type):
        raise would_raise("a cached_property has nowhere to keep its value")
    if t.item(namespace, name) is MISSING:
        t.set_item(namespace, name, t.call(t.call(getattr, descriptor, "func"), instance))
    return t.item(namespace, name)


@_substitute(functools.singledispatch(print).dispatch)
def _dispatch(t: Tracer, dispatch: Any, kind: Any) -> Any:
    """All that it changes is a private cache, so a guard may call it."""
    kind = t.use(kind)
    function, argument = t.entry(dispatch), t.entry(kind)
    if function is None or argument is None:
        raise unsupported("singledispatch on a function or a class that is made here")
    expression = f"{function.ref.expr}({argument.ref.expr})"
    return t.read(natively(dispatch, kind), expression, f"the function for {argument.ref.label}")


@_substitute(dataclasses.make_dataclass("Sample", []).__repr__)
def _repr_once(t: Tracer, wrapper: Any, instance: Any) -> Any:
    """Without its check for cycles. One runs into the limit on depth, and so runs in Python."""
    cell = t.use(t.field(wrapper, "__closure__"))[
        wrapper.__code__.co_freevars.index("user_function")
    ]
    return t.call(t.field(t.use(cell), "cell_contents"), instance)


def _lookup_special(t: Tracer, _: Any, instance: Any, name: Any, default: Any) -> Any:
    method = special(t, instance, t.key(name))
    return default if method is MISSING else method


if "_lookup_special" in vars(contextlib):  # how ExitStack finds `__enter__`, through `inspect`
    _substitute(vars(contextlib)["_lookup_special"])(_lookup_special)


@refines(enum.Enum.__new__)
def _flag_combination(t: Tracer, kind: Any, value: Any, /) -> Any:
    """A Flag makes each combination once, and keeps it. Made now, it is there to be looked up."""
    kind, value = t.use(kind), value.value if type(value) is Ref else value
    if is_a(kind, type) and issubclass(kind, enum.Flag) and type(value) is int:
        is_usual = (
            getattr(kind._missing_, "__func__", None) is vars(enum.Flag)["_missing_"].__func__
        )
        if is_usual and vars(kind).get("_member_type_") in (int, object):
            with contextlib.suppress(ValueError):
                enum.Enum.__new__(kind, value)
    return DECLINED


# Copies

_COPY_HOOKS = (
    "__copy__ __deepcopy__ __reduce__ __reduce_ex__ __getstate__ __setstate__ __getnewargs__"
    " __getnewargs_ex__ __slots__ __getattr__"
).split()


@_substitute(copy.copy)
def _copy(t: Tracer, _: Any, value: Any, /) -> Any:
    return _duplicate(t, value, lambda part: part, {})


@_substitute(copy.deepcopy)
def _deepcopy(t: Tracer, _: Any, value: Any, /) -> Any:
    copies: dict[int, tuple[Any, Any]] = {}

    def deep(part: Any) -> Any:
        part = t.use(part)
        if id(part) not in copies:
            entry = t.outside.get(id(part))
            if entry is not None:
                entry.distinct = True
            copies[id(part)] = part, _duplicate(t, part, deep, copies)
        return copies[id(part)][1]

    return deep(value)


def _duplicate(t: Tracer, value: Any, inner: Callable[[Any], Any], copies: dict[int, Any]) -> Any:
    """A copy that holds `inner` of each part. It enters `copies` before its parts are made."""
    value = t.use(value)
    kind: Any = type(value)
    is_shared = is_named(value) and kind is not object
    if is_scalar(value) or is_shared or kind in (types.FunctionType, PlainScalar):
        return value
    if kind is PlainArray:
        return t.call(np.copy, value)
    if kind is tuple:
        parts = tuple(map(inner, value))
        return value if all(t.use(a) is t.use(b) for a, b in zip(parts, value)) else parts
    if kind not in (list, dict) and not _is_copied_by_attributes(t, value):
        raise unsupported(f"copying a {kind.__name__}")
    result = t.call(builtin_base(kind).__new__, kind)
    copies[id(value)] = value, result
    if kind is list:
        result.extend([inner(part) for part in t.contents(value)])
        return result
    source, target = (each if kind is dict else t.instance_dict(each) for each in (value, result))
    for key, part in t.contents(source).items():
        t.set_item(target, t.key(inner(key)), inner(part))
    return result


def _is_copied_by_attributes(t: Tracer, value: Any) -> bool:
    kind, usual = type(value), vars(object)
    if builtin_base(kind) is not object or kind.__module__.startswith("stillframe."):
        return False
    return (
        all(class_attribute(t, kind, name) is usual.get(name, MISSING) for name in _COPY_HOOKS)
        and class_attribute(t, kind, "__new__") is usual["__new__"]
        and defines(t, value, "__dict__")
        and t.item(t.adopt(copyreg.dispatch_table, "copyreg.dispatch_table"), kind) is MISSING
    )
