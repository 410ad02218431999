"""Sorting and unique values. NumPy orders the positions, and a gather carries the gradient."""

from typing import Any

import numpy as np

from stillframe.ir.ops import scans as scan_ops
from stillframe.runtime.functions import indexing, scans, shapes
from stillframe.runtime.functions.library import by_numpy, composes, is_tracked
from stillframe.runtime.functions.table import NUMPY
from stillframe.runtime.promotion import as_array


def argsort(a: Any, *args: Any, **kwargs: Any) -> Any:
    return by_numpy(np.argsort, a, *args, **kwargs)


def searchsorted(a: Any, v: Any, *args: Any, **kwargs: Any) -> Any:
    return by_numpy(np.searchsorted, a, v, *args, **kwargs)


@composes(np.sort, plain=False)
def sort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    if not is_tracked(a):
        return NotImplemented  # sorting the values alone is faster
    if axis is None:
        a, axis = shapes.reshape(a, -1), 0
    # Stable, so that which of two equal elements gets which gradient is defined.
    return indexing.take_along_axis(a, argsort(a, axis, kind="stable"), axis)


class _Runs:
    """The runs of equal elements in the sorted array. Properties are named as NumPy's fields."""

    def __init__(self, x: Any) -> None:
        self.x = as_array(x)
        self.flat = shapes.reshape(self.x, -1)
        self.order = argsort(self.flat, kind="stable")
        ordered = self.flat[self.order]
        self.is_first = scan_ops.prefixed(ordered[1:] != ordered[:-1], 0, True)[: self.x.size]
        self.starts = indexing.flatnonzero(self.is_first)

    @property
    def indices(self) -> Any:
        return self.order[self.starts]

    @property
    def values(self) -> Any:
        return self.flat[self.indices]

    @property
    def inverse_indices(self) -> Any:
        found = self.order.copy()
        found[self.order] = scans.cumsum(self.is_first) - 1
        return shapes.reshape(found, self.x.shape)

    @property
    def counts(self) -> Any:
        return scans.diff(self.starts, append=self.x.size)


def _register_unique(original: Any) -> None:
    kind = type(original([0]))

    def unique(x: Any) -> Any:
        runs = _Runs(x)
        return kind._make(getattr(runs, field) for field in kind._fields)

    NUMPY[original] = unique


for _original in (np.unique_all, np.unique_counts, np.unique_inverse):
    _register_unique(_original)


@composes(np.unique_values, plain=False)  # NumPy's come in an order of its own
def unique_values(x: Any) -> Any:
    return _Runs(x).values
