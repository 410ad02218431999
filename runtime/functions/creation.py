"""New arrays. The general forms take first an array whose class and device they copy."""

from collections.abc import Callable
from typing import Any

import numpy as np

from stillframe.ir.ops import views
from stillframe.ir.ops.sources import iota
from stillframe.ir.sizes import Size, Symbolic, at_least
from stillframe.ir.types import INDEX, ArrayType, same_shape
from stillframe.runtime.array import Array
from stillframe.runtime.functions import elementwise, library, shapes
from stillframe.runtime.functions.table import (
    NUMPY,
    PLAIN,
    as_shape,
    as_size,
    implements,
    known_integer,
)
from stillframe.runtime.modes import open_recording
from stillframe.runtime.promotion import FreeFloat, as_array, copy_of, fitted, kind_of, leader


def full(like: Array, shape: Any, fill_value: Any, dtype: Any = None) -> Any:
    return copy_of(views.broadcast(as_array(fill_value, like, dtype), to=as_shape(shape)))


def filled(like: Array, shape: Any, value: int, dtype: Any = None) -> Any:
    return full(like, shape, value, like._default_float if dtype is None else dtype)


def arange(like: Array, start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Any:
    if stop is None:
        start, stop = 0, start
    start, stop, step = (_widened(bound) for bound in (start, stop, step))
    integral = all(type(bound) in (int, Symbolic) for bound in (start, stop, step))
    may_not_fit = dtype is not None and np.dtype(dtype).char not in "ilqfd"
    if not integral and not may_not_fit and _are_free_doubles(like, start, stop, step):
        return _float_range(like, start, stop, step, dtype)
    if not integral or may_not_fit:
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


def _are_free_doubles(like: Array, *bounds: Any) -> bool:
    """Whether some bound can change between calls, and NumPy would count the steps in float64."""
    free = [bound for bound in bounds if type(bound) not in (int, float)]
    if not like._traced or not all(isinstance(x, Array | FreeFloat | Symbolic) for x in free):
        return False
    wide = (np.dtype(kind_of(x)) in (INDEX, float) and not getattr(x, "ndim", 0) for x in free)
    return bool(free) and all(wide)


def _step_count(like: Array, start: Any, stop: Any, step: Any) -> Any:
    first, last, stride = (as_array(bound, like, float) for bound in (start, stop, step))
    open_recording().expect((stride != 0)._value())
    return fitted(elementwise.call(np.ceil, (last - first) / stride), INDEX)


def _float_range(like: Array, start: Any, stop: Any, step: Any, dtype: Any) -> Any:
    """The graph works out how many values there are, and NumPy makes them."""
    shape = as_shape(elementwise.call(np.maximum, _step_count(like, start, stop, step), 0))
    type = ArrayType(np.dtype(float if dtype is None else dtype), shape)
    values = library.call_giving(type, "arange", start, stop, step, dtype=dtype)
    return as_array(values, like, like._default_float if dtype is None else dtype)


def _widened(bound: Any) -> Any:
    """A NumPy integer bound acts as a Python int, unless the two promote to a float."""
    return bound if getattr(bound, "dtype", None) == np.uint64 else known_integer(bound)


def _plain(bound: Any) -> Any:
    if isinstance(bound, Symbolic):
        return int(bound)
    if isinstance(bound, FreeFloat):
        raise TypeError("this bound of a range is a float that changes from call to call")
    if not isinstance(bound, int | float | np.number):
        raise TypeError(f"arange needs numbers, not {type(bound).__name__}")
    return bound


@implements(np.full_like)
def full_like(
    a: Any, fill_value: Any, dtype: Any = None, order: Any = "K", *, shape: Any = None
) -> Any:
    a = as_array(a)
    result = full(
        a, a.shape if shape is None else shape, fill_value, a.dtype if dtype is None else dtype
    )
    if order != "K":
        return elementwise.in_order(result, order)
    return a._laid_out_like(result) if result.ndim == a.ndim else result


@implements(np.full)
def _full(shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C") -> Any:
    return elementwise.in_order(full(leader(), shape, fill_value, dtype), order)


def _register_fills(value: int, new: Callable[..., Any], like: Callable[..., Any]) -> None:
    @implements(new)
    def fill(shape: Any, dtype: Any = None, order: Any = "C") -> Any:
        return elementwise.in_order(filled(leader(), shape, value, dtype), order)

    NUMPY[like] = lambda a, *args, **kwargs: full_like(a, value, *args, **kwargs)


_register_fills(0, np.zeros, np.zeros_like)
_register_fills(0, np.empty, np.empty_like)
_register_fills(1, np.ones, np.ones_like)
NUMPY[np.ndarray] = lambda shape, dtype=None, *, order="C": NUMPY[np.empty](shape, dtype, order)
NUMPY[np.arange] = lambda *args, **kwargs: arange(leader(), *args, **kwargs)
library.LIBRARY[np.arange] = NUMPY[np.arange]  # so that a saved program may call it


@implements(np.asarray, np.asanyarray)
def asarray(a: Any, dtype: Any = None) -> Any:
    return as_array(a, leader(), dtype)._as_array()


@implements(np.array)
def array(
    object: Any, dtype: Any = None, *, copy: Any = True, order: Any = "K", ndmin: int = 0
) -> Any:
    a = asarray(object, dtype)
    if copy is True:
        a = elementwise.copy(a, order)
    elif copy is not None or order != "K":
        raise TypeError("whether this array() copies depends on the layout")
    return a if a.ndim >= ndmin else views.reshape(a, to=(1,) * (ndmin - a.ndim) + a.shape)


@implements(np.ascontiguousarray)
def ascontiguousarray(a: Any, dtype: Any = None) -> Any:
    return shapes.contiguous(NUMPY[np.atleast_1d](asarray(a, dtype)))


@implements(np.asfortranarray)
def asfortranarray(a: Any, dtype: Any = None) -> Any:
    a = NUMPY[np.atleast_1d](asarray(a, dtype))
    turned = a.T
    return a if (dense := shapes.contiguous(turned)) is turned else dense.T


@implements(np.fill_diagonal)
def fill_diagonal(a: Any, val: Any, wrap: bool = False) -> None:
    if a.ndim < 2 or (a.ndim > 2 and len(set(map(int, a.shape))) > 1):
        raise ValueError("the array must be a matrix, or have all its axes of one length")
    period, values = int(a.shape[1]) + 1, shapes.ravel(as_array(val, a, a.dtype))
    count = int(a.shape[0] if wrap else min(a.shape))
    rows = [row for row in range(count) if row % period < period - 1]
    if values.size == 0:
        return
    if values.size != 1:
        values = values[[at % int(values.size) for at in range(len(rows))]]
    a[(rows, *[[row % period for row in rows]] * (a.ndim - 1))] = values


@implements(np.diag_indices, table=PLAIN)
def diag_indices(n: Any, ndim: int = 2) -> tuple[Any, ...]:
    return (arange(leader(), n),) * int(as_size(ndim))


@implements(np.diag_indices_from, table=PLAIN)
def _diag_indices_from(arr: Any) -> tuple[Any, ...]:
    if arr.ndim < 2 or not same_shape(arr.shape, arr.shape[:1] * arr.ndim):
        raise ValueError("the array must have two axes or more, all of one length")
    return diag_indices(arr.shape[0], arr.ndim)


@implements(np.indices)
def indices(dimensions: Any, dtype: Any = int, sparse: bool = False) -> Any:
    shape = as_shape(dimensions)
    axes = open_mesh([arange(leader(), size, dtype=dtype) for size in shape])
    return axes if sparse else shapes.stack([views.broadcast(each, to=shape) for each in axes])


def bounds_of(span: slice) -> tuple[Any, Any, Any]:
    return 0 if span.start is None else span.start, span.stop, 1 if span.step is None else span.step


def grid(key: Any, sparse: bool) -> Any:
    """`np.ogrid[key]` if `sparse`, else `np.mgrid[key]`."""
    like, spans = leader(), key if isinstance(key, tuple) else (key,)
    bounds = [bounds_of(span) for span in spans]
    reals = [x for a, b, step in bounds for x in (a, b, 1.0 if type(step) is complex else step)]
    if all(type(bound) in (int, Symbolic) for bound in reals):
        vectors = [arange(like, *each) for each in bounds]
    elif _are_free_doubles(like, *reals):
        is_range = not isinstance(key, tuple) and type(bounds[0][2]) is not complex
        vectors = [(arange if is_range else _grid_axis)(like, *each) for each in bounds]
    else:
        fixed = tuple(
            slice(*(b if type(b) is complex else _plain(b) for b in each)) for each in bounds
        )
        found = np.ogrid[fixed] if isinstance(key, tuple) else [np.ogrid[fixed[0]]]
        vectors = [like._literal(np.ravel(each)) for each in found]
    if not isinstance(key, tuple):
        return vectors[0]
    axes, shape = open_mesh(vectors), tuple(each.size for each in vectors)
    if not (sparse or all(at_least(size, 1) for size in shape)):
        raise ValueError("an axis of the grid is empty, or runs backwards")
    return axes if sparse else shapes.stack([views.broadcast(each, to=shape) for each in axes])


def _grid_axis(like: Array, start: Any, stop: Any, step: Any) -> Any:
    """In float64, by NumPy's formula. A complex step is a number of points."""
    if type(step) is complex:
        count: Size = int(abs(step))
        step = (as_array(stop, like, float) - start) / (count - 1) if count != 1 else 1
    else:
        (count,) = as_shape(_step_count(like, start, stop, step))
    return as_array(iota.like(like, count=count), like, float) * step + start


@implements(np.ix_)
def ix_(*args: Any) -> tuple[Any, ...]:
    like = leader(args)
    vectors = [as_array(each, like) for each in args]
    if any(each.ndim != 1 for each in vectors):
        raise ValueError("Cross index must be 1 dimensional")
    vectors = [
        v if hasattr(given, "dtype") or v.size else as_array(v, like, np.intp)
        for v, given in zip(vectors, args)
    ]
    return open_mesh([v.nonzero()[0] if v.dtype == bool else v for v in vectors])


def open_mesh(vectors: list[Any]) -> tuple[Any, ...]:
    """Each vector along an axis of its own."""
    return tuple(
        views.reshape(each, to=(1,) * at + each.shape + (1,) * (len(vectors) - at - 1))
        for at, each in enumerate(vectors)
    )


def offsets(like: Array, rows: Size, columns: Size) -> Any:
    """Which diagonal each element of a matrix is on."""
    down, across = open_mesh([iota.like(like, count=size) for size in (rows, columns)])
    return across - down


NUMPY[np.iscomplexobj] = lambda x: as_array(x).dtype.kind == "c"
NUMPY[np.isrealobj] = lambda x: as_array(x).dtype.kind != "c"


@library.composes(np.real, plain=False)
def real(val: Any) -> Any:
    return views.part(val, to="real") if val.dtype.kind == "c" else val


@library.composes(np.imag, plain=False)
def imag(val: Any) -> Any:
    return views.part(val, to="imag") if val.dtype.kind == "c" else views.zeros(val, val.shape)
