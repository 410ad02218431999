"""The table from NumPy's functions to ours, and the argument forms that they share."""

import enum
import functools
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from stillframe.ir.graph import Node
from stillframe.ir.ops.elementwise import cast, less_equal, multiply
from stillframe.ir.ops.sources import size_value
from stillframe.ir.sizes import Shape, Size, Symbolic, always, at_least, is_local, product, settle
from stillframe.ir.types import INDEX
from stillframe.runtime.array import Array
from stillframe.runtime.modes import open_recording

NUMPY: dict[Any, Callable[..., Any]] = {}
PLAIN: dict[Any, Callable[..., Any]] = {}  # only for the plain arrays of a trace

# Native code computes sizes in 64 bits. Up to this, their sums and their bytes cannot overflow.
LARGEST_SIZE = 2**56

_Function = TypeVar("_Function", bound=Callable[..., Any])


def implements(*originals: Any, table: dict[Any, Any] = NUMPY) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        table.update(dict.fromkeys(originals, function))
        return function

    return register


def without_enum(value: Any) -> Any:
    """To NumPy a member of an IntEnum is an int64: it does not adapt as a Python int does."""
    return np.int64(value) if isinstance(value, enum.Enum) and isinstance(value, int) else value


def as_size(value: Any) -> Size:
    if type(value) is int:
        return value
    if isinstance(value, bool):
        raise TypeError("an integer is required, not a bool")
    value = known_integer(value)
    return value if isinstance(value, Symbolic) else operator.index(value)


def known_integer(value: Any) -> Any:
    """The size that a traced integer stands for; any other value is left as it is."""
    if not (isinstance(value, Array) and value._traced and value.dtype.kind in "iu"):
        return value
    if value.ndim or getattr(value, "_size", None) is not None:
        return getattr(value, "_size", value)
    trace, node = open_recording(), value._value()
    if (node, INDEX) not in trace.known:
        trace.known[node, INDEX] = size = trace.bind(Node(cast, node, dtype=INDEX))
        if value.itemsize == INDEX.itemsize:
            at_least(size, 0 if value.dtype.kind == "u" else -LARGEST_SIZE)
            at_least(LARGEST_SIZE, size)
    return trace.known[node, INDEX]


def as_sizes(value: Any) -> Shape:
    items = value if isinstance(value, list | tuple | range) else (value,)
    return tuple(settle(as_size(item)) for item in items)


def as_shape(value: Any) -> Shape:
    shape = as_sizes(value)
    if not all(at_least(size, 0) for size in shape):
        raise ValueError("negative dimensions are not allowed")
    if is_local(shape) and not always(LARGEST_SIZE - product(shape)):
        _expect_few_elements(shape)
    return shape


def _expect_few_elements(shape: Shape) -> None:
    """Counted in floats, which cannot wrap round to a number that looks harmless."""
    limit, *extents = (
        Node(cast, Node(size_value, size=size), dtype=np.dtype(float))
        for size in (LARGEST_SIZE, *shape)
    )
    count = functools.reduce(lambda a, b: Node(multiply, a, b), extents)
    open_recording().expect(Node(less_equal, count, limit))


def as_axes(axis: Any, rank: int) -> tuple[int, ...]:
    if type(axis) is int:
        return (normalize_axis_index(axis, rank),)
    return normalize_axis_tuple(tuple(map(int, as_sizes(axis))), rank)


def as_axis(axis: Any, rank: int) -> int:
    return as_axes(as_size(axis), rank)[0]
