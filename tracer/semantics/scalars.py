"""Pure functions of numbers and strings: run now, or in each call if an argument is free."""

import cmath
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from stillframe.ir.sizes import Size, Symbolic, example
from stillframe.runtime.array import Array
from stillframe.runtime.modes import Untraceable
from stillframe.tracer.code import operations
from stillframe.tracer.interpreter import Tracer, handles
from stillframe.tracer.kinds import is_a
from stillframe.tracer.script import tuple_of
from stillframe.tracer.semantics.lookup import methods_of
from stillframe.tracer.values import (
    NUMBERS,
    SCALARS,
    Raised,
    Ref,
    builtin_base,
    is_named,
    is_self_contained,
    natively,
    unsupported,
)

_INFIX = {
    operator.add: "+",
    operator.sub: "-",
    operator.mul: "*",
    operator.truediv: "/",
    operator.floordiv: "//",
    operator.mod: "%",
    operator.lt: "<",
    operator.le: "<=",
    operator.eq: "==",
    operator.ne: "!=",
    operator.gt: ">",
    operator.ge: ">=",
}


def is_scalar(value: Any) -> bool:
    """For a value that has been through `use`."""
    return type(value) is Ref or is_self_contained(value)


def plain(t: Tracer, value: Any, leaf: Callable[[Any], Any] | None = None) -> Any:
    """Builtin data made real all the way down. `leaf` converts free numbers and arrays."""
    value = t.use(value)
    kind: Any = type(value)
    if kind is Ref or is_a(value, Array):
        if leaf is not None:
            return leaf(value)
        return t.pin(value) if kind is Ref else value._real("this operation")
    if is_self_contained(value) or is_named(value):
        return value
    if kind is slice:
        return slice(*(plain(t, part, leaf) for part in (value.start, value.stop, value.step)))
    if kind is dict:
        return {key: plain(t, item, leaf) for key, item in t.contents(value).items()}
    if kind is list or builtin_base(kind) is tuple:
        items = [plain(t, item, leaf) for item in t.contents(value)]
        return items if kind is list else tuple.__new__(kind, items)
    if kind in (set, frozenset) and t.entry(value) is None:
        return value
    raise unsupported(f"passing a {kind.__name__} to this function")


def fold(t: Tracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    free: list[Ref] = []

    def example_of(value: Any) -> Any:
        if type(value) is not Ref:
            return value._real(f"{getattr(function, '__name__', 'this function')}()")
        free.append(value)
        return value.value

    real_args, real_kwargs = plain(t, args, example_of), plain(t, kwargs, example_of)
    try:
        with np.errstate(all="raise", under="ignore"):
            result = natively(function, *real_args, **real_kwargs)
    except Raised as raised:
        list(map(t.pin, free))
        if is_a(raised.error, FloatingPointError):
            raise Untraceable("warning", f"NumPy warns here: {raised.error}") from None
        raise
    if is_a(result, np.ndarray):
        raise unsupported(f"an array from {function.__name__}")
    if not free:
        return result
    texts = [_text(t, arg) for arg in args]
    named = {t.script.constant(name): _text(t, arg) for name, arg in kwargs.items()}
    if None in (*texts, *named.values()) or not (type(result) in SCALARS or type(result) is tuple):
        list(map(t.pin, free))
        return result
    size = _as_size(t, function, [t.use(arg) for arg in args])
    if size is not None:
        return from_size(t, size)
    if function in _INFIX:
        expression = f" {_INFIX[function]} ".join(map(str, texts))
    else:
        texts += [f"**{{{name}: {text}}}" for name, text in named.items()]
        expression = f"{t.script.constant(function)}({', '.join(map(str, texts))})"
    name = _INFIX.get(function, getattr(function, "__name__", ""))
    derived = t.read(result, expression, f"({free[0].label[:60]} {name} ...)")
    derived.free = True
    return derived


def _text(t: Tracer, value: Any) -> str | None:
    value = t.use(value)
    if type(value) is Ref:
        return value.expr
    if type(value) is slice:
        bounds = _text(t, (value.start, value.stop, value.step))
        return bounds and f"slice{bounds}"
    if type(value) in (tuple, list):
        parts = [_text(t, item) for item in t.contents(value)]
        text = tuple_of([part for part in parts if part is not None])
        return None if None in parts else text if type(value) is tuple else f"[*{text}]"
    return t.script.constant(value) if is_self_contained(value) or is_named(value) else None


def _as_size(t: Tracer, function: Any, args: list[Any]) -> Size | None:
    """Linear arithmetic on ints stays symbolic, so `x[i : i + 2]` is known to have two rows."""
    if not all(type(arg.value if type(arg) is Ref else arg) is int for arg in args):
        return None
    scaled = function is operator.mul and any(type(arg) is int for arg in args)
    if not (scaled or function in (operator.add, operator.sub, operator.neg)):
        return None
    size: Size = function(*(t.inputs.size_of(arg) if type(arg) is Ref else arg for arg in args))
    return size


def from_size(t: Tracer, size: Size) -> Any:
    if not is_a(size, Symbolic):
        return size
    ref = t.read(example(size), str(size), str(size), lazy=True)
    ref.free, ref.trusted, ref.size = True, True, size
    return ref


def _folding(function: Any) -> None:
    handles(function)(lambda t, *args, **kwargs: fold(t, function, *args, **kwargs))


for _function in (
    *(f for f in (*vars(math).values(), *vars(cmath).values()) if type(f) is type(math.sqrt)),
    *(ord, chr, bin, hex, oct, range, bytes, ascii, operations.build_string),
    *(np.dtype, np.finfo, np.iinfo, np.promote_types, np.can_cast, np.issubdtype),
    np.broadcast_shapes,
):
    _folding(_function)


@handles(math.fsum)
def _fsum(t: Tracer, iterable: Any, /) -> Any:
    return fold(t, math.fsum, t.collect(iterable))


@handles(slice.indices)
def _indices(t: Tracer, span: Any, length: Any, /) -> Any:
    return fold(t, slice.indices, span, length)


@methods_of(*SCALARS, np.generic, np.number, np.integer, np.floating, range, np.dtype, type(None))
def _method(t: Tracer, descriptor: Any, instance: Any, /, *args: Any, **kwargs: Any) -> Any:
    name = descriptor.__name__
    if name == "join" and len(args) == 1:
        args = (t.collect(args[0]),)
    is_operator = name.startswith("__") and len(args) == 1 and name != "__format__"
    if is_operator and not is_scalar(t.use(args[0])) and not is_named(t.use(args[0])):
        if descriptor.__objclass__ in NUMBERS - {int, float, complex}:
            raise unsupported("a NumPy scalar with an object that is not an array")
        if (
            name not in ("__mod__", "__getitem__", "__contains__")
            or descriptor.__objclass__ in NUMBERS
        ):
            return NotImplemented
    return fold(t, descriptor, instance, *args, **kwargs)
