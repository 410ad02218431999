"""Elements by their row-major position: `x.flat`, `put` and `putmask`."""

from typing import Any, NamedTuple

import numpy as np

from stillframe.ir.ops.sources import iota
from stillframe.ir.sizes import Size, at_least, equal
from stillframe.ir.types import BOOL, INDEX
from stillframe.runtime.array import Array
from stillframe.runtime.functions import elementwise, indexing, shapes
from stillframe.runtime.functions.table import PLAIN, as_size, implements
from stillframe.runtime.promotion import as_array, copy_of


class Flat(NamedTuple):
    """What `x.flat` gives the tracer."""

    array: Any


def _key(a: Any, key: Any) -> Any:
    """Only the keys that a flat iterator and a vector take alike."""
    if isinstance(key, slice):
        return key
    if isinstance(key, tuple) or not shapes.is_sequence(key):
        return as_size(key)
    index = as_array(key, a)
    if index.dtype == BOOL and not isinstance(key, Array):
        raise IndexError("a mask for a flat iterator must be an array")
    return index


def read(a: Any, key: Any) -> Any:
    return copy_of(indexing.getitem(shapes.reshape(a, -1), _key(a, key)))._as_result()


def _cycled(a: Any, values: Any, count: Size) -> Any:
    """Too few values are used again, and too many are left over."""
    if not shapes.is_sequence(values):
        return values
    if getattr(values, "_storage", None) is a._storage:
        raise ValueError("the values may overlap their destination")
    values = shapes.reshape(as_array(values, a, a.dtype), -1)
    if not at_least(values.size, 1):
        raise ValueError("there are no values to write")
    return values if values.size == count else values[iota.like(a, count=count) % values.size]


def write(a: Any, key: Any, values: Any) -> None:
    key, is_view = _key(a, key), shapes.is_row_major(a)
    flat = shapes.ravel(a) if is_view else shapes.flatten(a)
    if shapes.is_sequence(key) and key.dtype != BOOL:
        key = shapes.reshape(key, -1)
    if shapes.is_sequence(values) and (isinstance(key, slice) or shapes.is_sequence(key)):
        values = _cycled(a, values, indexing.getitem(flat, key).size)
    indexing.setitem(flat, key, values)
    if not is_view:
        a._write(shapes.reshape(flat, a.shape))


def _destination(a: Any) -> None:
    if not isinstance(a, Array) or a._as_array() is not a:
        raise TypeError("the destination must be an array")


@implements(np.put, table=PLAIN)
def put(a: Any, ind: Any, v: Any, mode: str = "raise") -> None:
    _destination(a)
    indices = shapes.reshape(as_array(ind, a), -1)
    if not np.can_cast(indices.dtype, INDEX):
        raise TypeError(f"indices must be integers, not {indices.dtype}")
    write(a, indexing.confined(as_array(indices, a, INDEX), a.size, mode), v)


@implements(np.putmask, table=PLAIN)
def _putmask(a: Any, /, mask: Any, values: Any) -> None:
    _destination(a)
    mask = as_array(mask, a, BOOL)
    if not equal(mask.size, a.size):
        raise ValueError("the mask and the array must have the same size")
    if isinstance(values, Array) and not np.can_cast(values.dtype, a.dtype):
        raise TypeError(f"cannot cast the values from {values.dtype} to {a.dtype}")
    values = as_array(_cycled(a, values, a.size), a, a.dtype)
    values = shapes.reshape(values, a.shape) if values.ndim else values
    a._write(elementwise.select(shapes.reshape(mask, a.shape), values, a))
