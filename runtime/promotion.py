"""Turning the arguments of a NumPy call into arrays of one class and the right dtypes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stillframe.ir.graph import Node
from stillframe.ir.ops.elementwise import cast
from stillframe.ir.ops.sources import size_value
from stillframe.ir.ops.views import concatenate, reshape
from stillframe.ir.sizes import Symbolic, is_local
from stillframe.ir.types import BOOL, INDEX, DType
from stillframe.runtime import devices
from stillframe.runtime.array import Array
from stillframe.runtime.modes import open_recording


@dataclass(frozen=True, eq=False)
class FreeFloat:
    """A Python float that is a graph input. Like any Python number, it adapts to its partner."""

    node: Node

    def __bool__(self) -> bool:
        raise TypeError("this float changes from call to call")

    def __eq__(self, other: object) -> bool:
        return bool(self)


# What each class of Python number promotes as. `numbers` adds those that a graph computes.
PYTHON_KINDS: dict[type, Any] = {
    bool: BOOL,
    int: int,
    float: float,
    complex: complex,
    Symbolic: int,
    FreeFloat: float,
}


def arrays_in(value: object) -> Iterator[Array]:
    if isinstance(value, Array):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from arrays_in(item)


def leader(*values: object) -> Array:
    """The operand whose class and device the result takes: a Tensor, if there is one."""
    if values and isinstance(values[0], Array) and hasattr(values[0], "_leaf"):
        return values[0]
    found = None
    for array in arrays_in(values):
        if hasattr(array, "_leaf"):
            return array
        found = found if found is not None and found._elements_are_views else array
    return open_recording().blank() if found is None else found


def operands(*values: Any) -> tuple[Array, list[Any]]:
    """The leader, and each value as an array of its class. Python numbers stay as they are."""
    like = leader(*values)
    return like, [v if type(v) in PYTHON_KINDS else as_array(v, like) for v in values]


def kind_of(operand: Any) -> Any:
    """A dtype, or for a Python number its type."""
    kind = PYTHON_KINDS.get(type(operand))
    return operand.dtype if kind is None else kind


def result_dtype(like: Array, values: Sequence[Any]) -> DType:
    kinds = like._promotable([kind_of(value) for value in values])
    return like._limit(np.result_type(*(k() if isinstance(k, type) else k for k in kinds)), kinds)


def as_array(value: Any, like: Array | None = None, dtype: Any = None) -> Any:
    """`np.asarray` for the class of `like`."""
    if (
        hasattr(value, "_leaf")
        and (like is None or hasattr(like, "_leaf"))
        and (dtype is None or value.dtype == dtype)
    ):
        return value  # a Tensor that is already as wanted
    like = leader(value) if like is None else like
    if type(value) in PYTHON_KINDS:
        return _number(
            value, like, result_dtype(like, [value]) if dtype is None else np.dtype(dtype)
        )
    if isinstance(value, Array) or devices.is_array(value):
        array = like._adopt(value)
    elif isinstance(value, np.generic):
        array = like._literal(np.array(value))
    elif isinstance(value, list | tuple | range):
        array = _sequence(value, like, dtype)
    else:
        raise TypeError(f"expected an array or a number, not {type(value).__name__}")
    if array.dtype.kind not in "biufc":
        raise TypeError(f"arrays of dtype {array.dtype} are not supported")
    if dtype is None or array.dtype == dtype:
        return array
    return array._apply_in_layout(cast, [array], {"dtype": np.dtype(dtype)})


def _number(value: Any, like: Array, dtype: DType) -> Any:
    if isinstance(value, Symbolic) and not is_local(value):
        limits = np.iinfo(dtype if dtype.kind in "iu" else INDEX)
        if not limits.min <= value <= min(limits.max, np.iinfo(INDEX).max):
            raise OverflowError(f"a Python integer is out of bounds for {dtype}")
        return as_array(size_value.like(like, size=value), like, dtype)
    if isinstance(value, Symbolic):
        return fitted(size_value.like(like, size=value), dtype)
    if isinstance(value, FreeFloat | Array):
        node = value.node if isinstance(value, FreeFloat) else value._value()
        return fitted(like._new(node), dtype)
    return like._literal(np.array(value, dtype))


def fitted(number: Any, dtype: DType) -> Any:
    """NumPy raises for a number that does not fit, where an array would wrap."""
    if number.dtype.kind == "c" != dtype.kind:
        raise TypeError(f"a complex number does not fit {dtype}")
    if dtype.kind in "iu" and not np.can_cast(number.dtype, dtype):
        limits = np.iinfo(dtype)
        high = limits.max if number.dtype.kind in "iu" else min(limits.max, 2**63 - 1024)
        wide = number if number.dtype.kind in "iu" else as_array(number, number, float)
        fits = (wide >= limits.min) & (wide <= high)
        open_recording().expect(fits._value())
    return as_array(number, number, dtype)


def _sequence(items: Sequence[Any], like: Array, dtype: Any) -> Any:
    def leaves(value: Any) -> Iterator[Any]:
        if isinstance(value, list | tuple | range):
            for item in value:
                yield from leaves(item)
        else:
            yield value

    if not any(isinstance(leaf, Array | Symbolic | FreeFloat) for leaf in leaves(items)):
        data = np.array(items, dtype)
        if dtype is None and data.dtype.kind in "fc":
            typed = any(isinstance(leaf, np.generic | np.ndarray) for leaf in leaves(items))
            data = data if typed else data.astype(like._limit(data.dtype, [float]), copy=False)
        return like._literal(data)
    if dtype is None:
        dtype = result_dtype(like, [as_array(leaf, like) for leaf in leaves(items)])

    def convert(item: Any) -> Any:
        if isinstance(item, Array) and item._as_array() is not item and item.dtype.kind != "c":
            item = fitted(item._as_array(), np.dtype(dtype))  # a scalar, which may not wrap
        return as_array(item, like, dtype)

    rows = [convert(item) for item in items]
    return concatenate(*(reshape(row, to=(1, *row.shape)) for row in rows), axis=0)


def copy_of(x: Any) -> Any:
    """A row-major copy."""
    return cast(x, dtype=x.dtype)
