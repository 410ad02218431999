"""Sums, extremes and statistics over axes."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from stillframe.ir.op import Reduction
from stillframe.ir.ops import views
from stillframe.ir.ops.reductions import (
    accumulator,
    reduce_max,
    reduce_min,
    reduce_prod,
    reduce_sum,
)
from stillframe.ir.ops.sources import iota
from stillframe.ir.sizes import Size, at_least, product
from stillframe.ir.types import BOOL, INDEX, DType
from stillframe.runtime import devices
from stillframe.runtime.functions import library
from stillframe.runtime.functions.elementwise import call, select
from stillframe.runtime.functions.table import as_axes, implements
from stillframe.runtime.modes import Untraceable
from stillframe.runtime.promotion import as_array, leader


def _reduction(*originals: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Adds `out=`. For plain arrays, the other options of NumPy's make it a library call."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        names, count = inspect.signature(function).parameters.keys(), function.__code__.co_argcount

        @functools.wraps(function)
        def general(*args: Any, out: Any = None, **kwargs: Any) -> Any:
            native = len(args) <= count and kwargs.keys() <= names
            if native or library.is_tensor(leader(args)):
                result = function(*args, **kwargs)
            else:
                result = library.call(originals[0].__name__, 1, *args, **kwargs)
            if out is None:
                return result
            return library.overwrite(out[0] if isinstance(out, tuple) else out, result)

        function.__qualname__ = originals[0].__name__  # which an error about arguments shows
        return implements(*originals)(general)

    return register


def _reduce(op: Reduction, a: Any, axis: Any, keepdims: bool, dtype: Any = None) -> Any:
    if isinstance(axis, list):
        raise TypeError("axis must be None, an int or a tuple of ints")
    a = as_array(a, dtype=dtype)
    axes = () if a.ndim == 0 and axis in (0, -1) else _axes(a, axis)  # a leniency of ufuncs
    wide = as_array(a, a, accumulator(a.dtype))
    result = wide._apply_in_layout(op, [wide], {"axes": axes})
    result = as_array(result, a, a.dtype)
    if not keepdims:
        result = views.reshape(
            result, to=tuple(n for at, n in enumerate(a.shape) if at not in axes)
        )
    return result._as_result()


def _axes(a: Any, axis: Any) -> tuple[int, ...]:
    return tuple(range(a.ndim) if axis is None else sorted(as_axes(axis, a.ndim)))


def total_dtype(a: Any, dtype: Any) -> DType:
    if dtype is not None:
        wanted: DType = np.dtype(dtype)
        return wanted
    given: DType = a.dtype
    return {"b": INDEX, "i": INDEX, "u": np.dtype(np.uint64)}.get(given.kind, given)


@_reduction(np.sum)
def sum_(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    a = as_array(a)
    return _reduce(reduce_sum, a, axis, keepdims, total_dtype(a, dtype))


@_reduction(np.prod)
def prod(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    a = as_array(a)
    return _reduce(reduce_prod, a, axis, keepdims, total_dtype(a, dtype))


@_reduction(np.max, np.amax)
def max_(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _reduce(reduce_max, a, axis, keepdims)


@_reduction(np.min, np.amin)
def min_(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _reduce(reduce_min, a, axis, keepdims)


def _first_extreme(op: Reduction, name: str, a: Any, axis: Any, keepdims: bool) -> Any:
    a = as_array(a)
    if not a._traced:
        with devices.using(a.device):
            found = getattr(a._data, name)(axis, keepdims=keepdims)
            return a._new(devices.namespace(a.device).asarray(found))
    if a.dtype.kind == "c" or isinstance(axis, tuple):
        return library.call(name, 1, a, axis, keepdims=keepdims)
    a = a.detach() if library.is_tensor(a) else a._new(a._value())
    axes = _axes(a, axis)
    folded = tuple(size if at in axes else 1 for at, size in enumerate(a.shape))
    order = views.reshape(iota.like(a, count=product(folded)), to=folded)
    found = select((a == _reduce(op, a, axis, True)) | (a != a), order, product(folded))
    return _reduce(reduce_min, found, axis, keepdims)


@_reduction(np.argmax)
def argmax(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _first_extreme(reduce_max, "argmax", a, axis, keepdims)


@_reduction(np.argmin)
def argmin(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _first_extreme(reduce_min, "argmin", a, axis, keepdims)


@_reduction(np.any)
def any_(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _reduce(reduce_sum, a, axis, keepdims, BOOL)


@_reduction(np.all)
def all_(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _reduce(reduce_prod, a, axis, keepdims, BOOL)


def _count(a: Any, axis: Any, ddof: Any = 0) -> Size:
    count: Size = product(a.shape[at] for at in _axes(a, axis)) - ddof
    if a._traced and not at_least(count, 1):
        raise Untraceable("empty-mean", "NumPy warns about statistics of too few elements")
    return count if a._traced else max(count, 0)


def floating(a: Any, dtype: Any = None) -> Any:
    """`a` in the dtype that its statistics have."""
    a = as_array(a, dtype=dtype)
    if a.dtype.kind in "fc":
        return a
    if dtype is not None:
        raise TypeError(f"statistics need a floating dtype, not {a.dtype}")
    return as_array(a, a, a._default_float)


@_reduction(np.mean)
def mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    a = floating(a, dtype)
    total = sum_(a, axis, np.promote_types(a.dtype, np.float32), keepdims=keepdims)
    return as_array(call(np.divide, total, _count(a, axis)), a, a.dtype)._as_result()


def _spread(a: Any, axis: Any, ddof: Any, correction: Any, keepdims: bool, root: bool) -> Any:
    if correction is not None and ddof != 0:
        raise ValueError("ddof and correction can't be provided simultaneously")
    a = floating(a)
    # NumPy sums the squares of a plain float16 array in float16, where they soon overflow.
    wide = as_array(a, a, accumulator(a.dtype)) if library.is_tensor(a) else a
    spread = call(np.subtract, wide, mean(wide, axis, keepdims=True))
    spread = call(np.absolute, spread) if a.dtype.kind == "c" else spread
    total = sum_(call(np.square, spread), axis, keepdims=keepdims)
    found = call(np.divide, total, _count(a, axis, ddof if correction is None else correction))
    found = call(np.sqrt, found) if root else found
    return found if wide is a else as_array(found, a, a.dtype)


@_reduction(np.var)
def var(
    a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: bool = False, correction: Any = None
) -> Any:
    return _spread(a, axis, ddof, correction, keepdims, root=False)


@_reduction(np.std)
def std(
    a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: bool = False, correction: Any = None
) -> Any:
    return _spread(a, axis, ddof, correction, keepdims, root=True)


@library.composes(np.count_nonzero)
def count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return sum_(as_array(a, dtype=BOOL), axis, keepdims=keepdims)
