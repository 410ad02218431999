"""New arrays. The general forms take first an array whose class and device they copy."""

from collections.abc import Callable
from typing import Any

import numpy as np

from stillframe.ir.ops import views
from stillframe.ir.ops.sources import iota
from stillframe.ir.sizes import Symbolic
from stillframe.runtime.array import Array
from stillframe.runtime.functions import elementwise, shapes
from stillframe.runtime.functions.table import NUMPY, as_shape, implements
from stillframe.runtime.promotion import as_array, copy_of, leader


def full(like: Array, shape: Any, fill_value: Any, dtype: Any = None) -> Any:
    return copy_of(views.broadcast(as_array(fill_value, like, dtype), to=as_shape(shape)))


def filled(like: Array, shape: Any, value: int, dtype: Any = None) -> Any:
    return full(like, shape, value, like._default_float if dtype is None else dtype)


def arange(like: Array, start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Any:
    if stop is None:
        start, stop = 0, start
    if not all(type(bound) in (int, Symbolic) for bound in (start, stop, step)):
        values = np.arange(*(_plain(bound) for bound in (start, stop, step)), dtype=dtype)
        narrow = dtype is None and values.dtype == np.float64
        return like._literal(values.astype(like._default_float) if narrow else values)
    if step == 0:
        raise ZeroDivisionError("arange: step is zero")
    step = int(step)
    distance = stop - start if step > 0 else start - stop
    count = as_shape(max((distance + abs(step) - 1) // abs(step), 0))[0]
    values = iota.like(like, count=count)
    if step != 1:
        values = elementwise.call(np.multiply, values, step)
    if start != 0:
        values = elementwise.call(np.add, values, start)
    return as_array(values, like, dtype)


def _plain(bound: Any) -> Any:
    if isinstance(bound, Symbolic):
        return int(bound)
    if not isinstance(bound, int | float | np.number):
        raise TypeError(f"arange needs numbers, not {type(bound).__name__}")
    return bound


@implements(np.full_like)
def full_like(a: Any, fill_value: Any, dtype: Any = None) -> Any:
    a = as_array(a)
    result = full(a, a.shape, fill_value, a.dtype if dtype is None else dtype)
    return a._laid_out_like(result)


def _register_fills(value: int, new: Callable[..., Any], like: Callable[..., Any]) -> None:
    NUMPY[new] = lambda shape, dtype=None: filled(leader(), shape, value, dtype)
    NUMPY[like] = lambda a, dtype=None: full_like(a, value, dtype)


_register_fills(0, np.zeros, np.zeros_like)
_register_fills(0, np.empty, np.empty_like)
_register_fills(1, np.ones, np.ones_like)
NUMPY[np.ndarray] = NUMPY[np.empty]
NUMPY[np.full] = lambda shape, fill_value, dtype=None: full(leader(), shape, fill_value, dtype)
NUMPY[np.arange] = lambda *args, **kwargs: arange(leader(), *args, **kwargs)


@implements(np.asarray, np.asanyarray)
def asarray(a: Any, dtype: Any = None) -> Any:
    return as_array(a, leader(), dtype)._as_array()


@implements(np.array)
def array(object: Any, dtype: Any = None) -> Any:
    return elementwise.copy(asarray(object, dtype))


@implements(np.ascontiguousarray)
def ascontiguousarray(a: Any, dtype: Any = None) -> Any:
    a = NUMPY[np.atleast_1d](asarray(a, dtype))
    return a if shapes.is_row_major(a) else copy_of(a)
