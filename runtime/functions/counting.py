"""Library calls in which the data has a say in the type of the result."""

import functools
from typing import Any

import numpy as np

from stillframe.ir.types import INDEX, ArrayType
from stillframe.runtime.array import Array
from stillframe.runtime.functions import copies, library, reductions, shapes
from stillframe.runtime.functions.elementwise import call
from stillframe.runtime.functions.library import LIBRARY, SETS
from stillframe.runtime.functions.table import as_shape, implements
from stillframe.runtime.modes import open_recording
from stillframe.runtime.promotion import as_array, copy_of, leader


def _trimmed(padded: Any, count: Any) -> Any:
    size = open_recording().bind(count._value(), 0, padded.size)
    return copy_of(shapes.sliced(padded, {0: slice(size)}))


@implements(np.unique, table=LIBRARY)
def _unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    *,
    equal_nan: bool = True,
) -> Any:
    ar, wanted = as_array(ar), tuple(map(bool, (return_index, return_inverse, return_counts)))
    count, *found = library.call("unique", 1, shapes.reshape(ar, -1), *wanted, equal_nan=equal_nan)
    inverse = 1 + wanted[0] if return_inverse else None
    parts = [
        shapes.reshape(each, ar.shape) if at == inverse else _trimmed(each, count)
        for at, each in enumerate(found)
    ]
    return tuple(parts) if any(wanted) else parts[0]


def _set_operation(function: str, ar1: Any, ar2: Any) -> Any:
    if not (shapes.is_sequence(ar1) and shapes.is_sequence(ar2)):
        raise TypeError(f"np.{function} of a single number is left to NumPy")
    like = leader(ar1, ar2)
    count, found = library.call(function, 2, as_array(ar1, like), as_array(ar2, like))
    return _trimmed(found, count)


LIBRARY.update({getattr(np, name): functools.partial(_set_operation, name) for name in SETS[1:]})


@implements(np.bincount, table=LIBRARY)
def _bincount(x: Any, /, weights: Any = None, minlength: Any = 0) -> Any:
    if not isinstance(x, Array) or x.dtype.kind not in "biu":
        raise TypeError("only an array of integers is counted")
    largest = reductions.max_(as_array(x, x, INDEX))
    shape = as_shape(call(np.maximum, largest + 1, as_shape(minlength)[0]))
    type = ArrayType(INDEX if weights is None else np.dtype(float), shape)
    return library.call_giving(type, "bincount", x, weights, minlength)


@implements(np.histogram2d, table=LIBRARY)
def _histogram2d(x: Any, y: Any, bins: Any = 10, *args: Any, **kwargs: Any) -> Any:
    axes = bins if isinstance(bins, list | tuple) else [bins]
    has_edges = all(getattr(each, "ndim", 0) for each in axes) and getattr(bins, "size", 0) != 2
    counts, *edges = library.call("histogram2d", 3 if has_edges else 2, x, y, bins, *args, **kwargs)
    return copies.pad(counts, 1)[1:-1, 1:-1], *edges  # NumPy's is a view, without the outliers


@implements(np.polyfit, table=LIBRARY)
def _polyfit(x: Any, y: Any, deg: Any, rcond: Any = None, *, w: Any = None) -> Any:
    return library.call("polyfit", 2, x, y, deg, rcond, w=w)


def _eigen(function: str, a: Any) -> Any:
    if as_array(a).dtype.kind != "c":
        raise TypeError("whether a real matrix has complex eigenvalues depends on the data")
    return library.call(function, 1, a)


LIBRARY[np.linalg.eig] = functools.partial(_eigen, "linalg.eig")
LIBRARY[np.linalg.eigvals] = functools.partial(_eigen, "linalg.eigvals")
