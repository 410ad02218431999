"""Calls into the runtime, which the tracer makes for real, on traced arrays."""

import collections
import functools
import re
from numbers import Number
from typing import Any

import numpy as np

from stillframe.ir.graph import origin
from stillframe.ir.sizes import Symbolic, example, is_local
from stillframe.ir.types import same_shape
from stillframe.runtime import devices, modes, numbers
from stillframe.runtime.array import Array
from stillframe.runtime.branching import Fork
from stillframe.runtime.forms import Either, Form
from stillframe.runtime.functions import NUMPY, assembly, creation, flat, ufuncs
from stillframe.runtime.functions.library import LIBRARY
from stillframe.runtime.functions.table import PLAIN, as_size, implements
from stillframe.runtime.modes import Untraceable
from stillframe.runtime.plain import DeviceArray, PlainArray, PlainScalar
from stillframe.runtime.promotion import FreeFloat, arrays_in, as_array, leader
from stillframe.runtime.tensor import Tensor
from stillframe.tracer.interpreter import Tracer, calls, handles
from stillframe.tracer.kinds import is_a
from stillframe.tracer.reports import locate
from stillframe.tracer.semantics.lookup import STANDS_FOR, methods_of, type_of
from stillframe.tracer.semantics.merging import merge
from stillframe.tracer.semantics.scalars import fold, from_size, is_scalar, plain
from stillframe.tracer.values import (
    NUMBERS,
    Ref,
    Remade,
    is_self_contained,
    unsupported,
    would_raise,
)

# With no array among their arguments these give a number, which Python can go on using.
_NUMERIC: tuple[Any, ...] = (
    np.prod,
    np.sum,
    np.max,
    np.min,
    np.mean,
    np.any,
    np.all,
    np.clip,
    np.round,
    np.dot,
)
_NUMERIC += (np.real, np.imag, np.allclose, np.array_equal)
_MOST_ITEMS = 256  # each of which would be a guarded input
_REFUSALS = (
    TypeError,
    ValueError,
    IndexError,
    OverflowError,
    ZeroDivisionError,
    RuntimeError,
    AttributeError,
)
_SHOWN = {
    "FreeFloat": "changing float",
    "Symbolic": "changing int",
    "PlainArray": "ndarray",
    "PlainScalar": "NumPy scalar",
}
_STAND_INS = re.compile("|".join(_SHOWN))


def leaf(t: Tracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    operand = functools.partial(_operand, t)
    return _apply(t, function, plain(t, args, operand), plain(t, kwargs, operand))


def _operand(t: Tracer, value: Any) -> Any:
    if type(value) is Ref and type(value.value) is complex:
        return numbers.Complex(t.inputs.number(value))
    operand = t.inputs.operand(value)
    if type(operand) is FreeFloat:  # a library call tries itself on this, to learn its types
        t.inputs.known[operand.node, example] = value.value
    return operand


def _apply(t: Tracer, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    origin.set(locate(t.frames, ("<unknown>", 0, "", None))[:3])
    for array in arrays_in((args, *kwargs.values())):
        if is_a(array, Either):
            return _on_both(t, array, function, args, kwargs)
    try:
        result = function(*args, **kwargs)
    except RecursionError:
        raise
    except _REFUSALS as error:
        reason = _STAND_INS.sub(lambda name: _SHOWN[name[0]], str(error))
        raise would_raise(f"this form of the operation is not traced ({reason})") from error
    tensors = (is_a(array, Tensor) for array in arrays_in((args, result)))
    t.uses_tape |= getattr(function, "__module__", "") == modes.__name__ or any(tensors)
    return lift(t, result)


def _on_both(t: Tracer, either: Either, function: Any, args: Any, kwargs: Any) -> Any:
    """Apply an operation to a number that is Python's on some paths, and NumPy's on others."""

    def apply(number: Any) -> Any:
        def put(value: Any) -> Any:
            if type(value) in (tuple, list):
                return type(value)(map(put, value))
            if type(value) is slice:
                return slice(*put((value.start, value.stop, value.step)))
            return number if value is either else value

        return _apply(t, function, put(args), {name: put(x) for name, x in kwargs.items()})

    fork, since = Fork(either.is_weak, t.step), t.clock
    try:
        with fork.arm():
            weak = apply(either.weak)
    except Untraceable:
        t.inputs.expect((~either.is_weak)._value())
        return apply(either.strong)
    with fork.arm():
        strong = apply(either.strong)
    # NumPy checks that a Python number fits where it lets one of its own wrap.
    is_alike = _forms(weak) == _forms(strong) and len(fork.checks[0]) <= len(fork.checks[1])
    return apply(either.strong) if is_alike else merge(t, fork, since, weak, strong)


def _forms(value: Any) -> Any:
    return list(map(_forms, value)) if is_a(value, tuple | list) else Form.of(value)


def lift(t: Tracer, value: Any) -> Any:
    """A result of the runtime's as a value of the tracer's."""
    if is_a(value, Symbolic):
        return numbers.from_size(value) if is_local(value) else from_size(t, value)
    if is_a(value, flat.Flat):
        return _FlatIterator(value.array)
    if is_a(value, list):
        return [lift(t, item) for item in value]
    if is_a(value, tuple):
        return tuple.__new__(type(value), [lift(t, item) for item in value])
    if is_a(value, Array) or is_self_contained(value):
        return value
    raise unsupported(f"a {type(value).__name__} from an array")


def has_arrays(t: Tracer, *values: Any) -> bool:
    return any(True for _ in arrays_in(plain(t, values, lambda value: value)))


def member(array: Array, name: str) -> Any:
    """Our definition of an attribute of arrays."""
    owners = (base for base in type(array).__mro__ if issubclass(base, Array))
    found = next((vars(base)[name] for base in owners if name in vars(base)), None)
    if found is None or name in ("__hash__", "__init__", "__repr__", "__reduce__", "__array__"):
        raise Untraceable(
            "tensor-to-python",
            f"{name} needs the memory of a {array._data.type}, "
            "which exists only once the graph has run",
            "use it outside the compiled function",
        )
    return found


def call_method(t: Tracer, name: str, array: Array, /, *args: Any, **kwargs: Any) -> Any:
    if name == "__iter__" and array.ndim:
        return t.call(iter, array)
    if name == "item" and not args and t.computes_with(array):
        return leaf(t, numbers.to_python, array)
    return leaf(t, lambda x, *a, **k: member(x, name)(x, *a, **k), array, *args, **kwargs)


@calls(type(np.sum))
def call_numpy(
    t: Tracer, function: Any, args: Any, kwargs: dict[str, Any], on_host: bool = True
) -> Any:
    if args and function is not np.block:  # which tells lists from other sequences
        args = (_listed(t, args[0]), *args[1:])
    if (
        on_host
        and function in _NUMERIC
        and not has_arrays(t, args, kwargs)
        and "axis" not in kwargs
    ):
        return fold(t, function, *args, **kwargs)
    ours = NUMPY.get(function) or LIBRARY.get(function) or PLAIN.get(function)
    if ours is None:
        raise unsupported(f"{function.__module__}.{function.__name__}")
    given = list(arrays_in(plain(t, (args, tuple(kwargs.values())), lambda value: value)))
    if function in PLAIN and (not on_host or any(is_a(x, Tensor | DeviceArray) for x in given)):
        raise unsupported(f"numpy.{function.__name__} on anything but NumPy's arrays")
    dispatches = type(function) is type(np.sum)  # to CuPy, if it is given one of its arrays
    if on_host and all(
        is_a(x, PlainScalar) or (is_a(x, DeviceArray) and not dispatches) for x in given
    ):
        t.inputs.use_device(devices.CPU)
    return leaf(t, ours, *args, **kwargs)


def _listed(t: Tracer, value: Any) -> Any:
    """A deque as a list. It refuses one that still grows, and a long list: both cost too much."""
    window = t.use(value)
    is_given = type(window) is list and t.entry(window) is not None
    if is_given and t.is_break_cheap and _item_count(window) > _MOST_ITEMS:
        raise unsupported(f"passing NumPy a list of more than {_MOST_ITEMS} items from outside")
    if type(window) is not collections.deque:
        return value
    entry = t.entry(window)
    if entry is not None and t.history.varies(f"len({entry.ref.label})", len(window)):
        raise unsupported("passing NumPy a deque whose length changes")
    return t.collect(window)


def _item_count(items: Any, depth: int = 3) -> int:
    is_nested = depth and type(items) in (list, tuple) and items
    return len(items) * _item_count(items[0], depth - 1) if is_nested else 1


@implements(np.allclose, table=PLAIN)
def _allclose(a: Any, b: Any, *args: Any, **kwargs: Any) -> Any:
    return numbers.to_bool(LIBRARY[np.isclose](a, b, *args, **kwargs).all())


@implements(np.array_equal, table=PLAIN)
def _array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Any:
    a, b = as_array(a1), as_array(a2)
    if not same_shape(a.shape, b.shape):
        return False
    return numbers.to_bool(((a == b) | ((a != a) & (b != b)) if equal_nan else a == b).all())


def _register(function: Any) -> None:
    handles(function)(lambda t, *args, **kwargs: call_numpy(t, function, args, kwargs))


for _function in (*NUMPY, *LIBRARY, *PLAIN):
    _register(_function)


def _spans(t: Tracer, key: Any) -> Any:
    """A complex step is a number of points, and so has to be a constant."""
    key = t.use(key)
    if type(key) is tuple:
        return tuple(_spans(t, each) for each in t.contents(key))
    if type(key) is slice and type_of(t, key.step) is complex:
        return slice(key.start, key.stop, t.pin(t.use(key.step)))
    return key


@handles(type(np.mgrid).__getitem__)
def _grid(t: Tracer, grid: Any, key: Any, /) -> Any:
    kind = type_of(t, grid)
    if kind not in (type(np.mgrid), type(np.ogrid)):
        raise unsupported(f"indexing a {kind.__name__}")
    t.inputs.use_device(devices.CPU)
    return leaf(t, _grid_of_sizes, _spans(t, key), kind is type(np.ogrid))


@handles(type(np.r_).__getitem__)
def _joined(t: Tracer, joiner: Any, key: Any, /) -> Any:
    kind = type_of(t, joiner)
    given = list(arrays_in(plain(t, key, lambda value: value)))
    if kind not in (type(np.r_), type(np.c_)) or any(is_a(x, Tensor) for x in given):
        raise unsupported(f"this use of a {kind.__name__}")
    t.inputs.use_device(devices.CPU)
    return leaf(t, assembly.joined, _spans(t, key), kind is type(np.c_))


@handles(type(np.s_).__getitem__)
def _index_expression(t: Tracer, maker: Any, key: Any, /) -> Any:
    wraps = t.truth(t.call(getattr, maker, "maketuple"))
    return (key,) if wraps and not issubclass(type_of(t, key), tuple) else key


class _FlatIterator(Remade):
    """Stands for `x.flat` while it is only indexed."""

    def __init__(self, array: Array) -> None:
        self.array = array

    def recipe(self) -> tuple[Any, ...]:
        return getattr, self.array, "flat"


STANDS_FOR[_FlatIterator] = np.flatiter


@methods_of(np.flatiter)
def _flat_method(t: Tracer, descriptor: Any, iterator: Any, /, *args: Any) -> Any:
    ours = {"__getitem__": flat.read, "__setitem__": flat.write}.get(descriptor.__name__)
    if ours is None or type(iterator) is not _FlatIterator:
        raise unsupported(f"flatiter.{descriptor.__name__}()")
    return leaf(t, ours, iterator.array, *args)


def _grid_of_sizes(key: Any, sparse: bool) -> Any:
    """A bound that is an int64 gives the grid that a Python int does."""

    def bound(value: Any) -> Any:
        return as_size(value) if getattr(value, "dtype", None) == np.int64 else value

    def span(each: Any) -> slice:
        return slice(*map(bound, (each.start, each.stop, each.step)))

    return creation.grid(tuple(map(span, key)) if is_a(key, tuple) else span(key), sparse)


@handles(np.fromfunction)
def _fromfunction(
    t: Tracer, function: Any, shape: Any, *, dtype: Any = float, **kwargs: Any
) -> Any:
    if "like" in kwargs:
        raise unsupported("fromfunction(like=)")
    return t.invoke(function, t.collect(t.call(np.indices, shape, dtype)), kwargs)


@methods_of(np.ufunc)
def _ufunc(t: Tracer, descriptor: Any, ufunc: np.ufunc, /, *args: Any, **kwargs: Any) -> Any:
    method = descriptor.__name__
    if method == "__call__" and all(is_scalar(t.use(arg)) for arg in (*args, *kwargs.values())):
        return fold(t, ufunc, *args, **kwargs)
    result = leaf(t, ufuncs.apply, ufunc, method, *args, **kwargs)
    if result is NotImplemented:
        raise unsupported(f"{ufunc.__name__}.{method}")
    return result


def _convert(kind: type, value: Any) -> Any:
    array = as_array(value, leader(), kind)
    return array._as_result() if type(value) is not PlainArray or not value.ndim else array


def _register_scalar_type(kind: type) -> None:
    @handles(kind)
    def construct(t: Tracer, value: Any = 0, /) -> Any:
        if is_scalar(t.use(value)):
            return fold(t, kind, value)
        return leaf(t, functools.partial(_convert, kind), value)


for _kind in NUMBERS - {int, float, complex} | {np.bool_}:
    _register_scalar_type(_kind)


@handles(np.isscalar)
def _isscalar(t: Tracer, value: Any) -> bool:
    value = t.use(value)
    if is_a(value, Array):
        return is_a(value, PlainScalar)
    kind = type_of(t, value)
    is_builtin = kind in np.ScalarType or issubclass(kind, np.generic)
    return is_builtin or t.truth(t.call(isinstance, value, Number))


def _register_limit(name: str) -> None:
    handles(vars(np.iinfo)[name].fget)(lambda t, limits, /: fold(t, getattr, limits, name))


_register_limit("min")
_register_limit("max")


@handles(np.result_type)
def _result_type(t: Tracer, *values: Any) -> Any:
    def sample(value: Any) -> Any:
        if is_a(value, Either):
            raise unsupported("the dtype of a number that may be Python's or NumPy's")
        if is_a(value, numbers.Number):
            return value.python()
        return value.dtype if is_a(value, PlainArray) else value

    return fold(t, np.result_type, *(sample(t.use(value)) for value in values))
