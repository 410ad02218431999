"""The table from NumPy's functions to ours, and the argument forms that they share."""

import operator
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from stillframe.ir.graph import Node
from stillframe.ir.ops.elementwise import cast
from stillframe.ir.sizes import Shape, Size, Symbolic, at_least, settle
from stillframe.ir.types import INDEX
from stillframe.runtime.array import Array
from stillframe.runtime.modes import open_recording

NUMPY: dict[Any, Callable[..., Any]] = {}

_Function = TypeVar("_Function", bound=Callable[..., Any])


def implements(*originals: Any) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        NUMPY.update(dict.fromkeys(originals, function))
        return function

    return register


def as_size(value: Any) -> Size:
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
        if value.dtype == np.uint64:
            at_least(size, 0)
    return trace.known[node, INDEX]


def as_sizes(value: Any) -> Shape:
    items = value if isinstance(value, list | tuple | range) else (value,)
    return tuple(settle(as_size(item)) for item in items)


def as_shape(value: Any) -> Shape:
    shape = as_sizes(value)
    if not all(at_least(size, 0) for size in shape):
        raise ValueError("negative dimensions are not allowed")
    return shape


def as_axes(axis: Any, rank: int) -> tuple[int, ...]:
    return normalize_axis_tuple(tuple(map(int, as_sizes(axis))), rank)


def as_axis(axis: Any, rank: int) -> int:
    return as_axes(as_size(axis), rank)[0]
