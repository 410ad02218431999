"""Running sums and products, and differences."""

from typing import Any

import numpy as np

from stillframe.ir.op import Op
from stillframe.ir.ops import scans, views
from stillframe.ir.types import BOOL
from stillframe.runtime.functions import elementwise, reductions, shapes
from stillframe.runtime.functions.library import composes
from stillframe.runtime.functions.table import as_axis, as_size
from stillframe.runtime.promotion import as_array, leader


def _register(op: Op, identity: int, short: Any, standard: Any) -> Any:
    @composes(short, plain=False)
    def scan(a: Any, axis: Any = None, dtype: Any = None) -> Any:
        a = shapes.reshape(a, -1) if axis is None or not a.ndim else a
        a = as_array(a, a, reductions.total_dtype(a, dtype))
        return op(a, axis=as_axis(axis or 0, a.ndim))

    @composes(standard, plain=False)
    def cumulative(
        x: Any, /, *, axis: Any = None, dtype: Any = None, include_initial: bool = False
    ) -> Any:
        if axis is None and x.ndim > 1:
            raise ValueError("an array of more than one dimension needs an axis")
        out = scan(x, axis, dtype)
        axis = as_axis(axis or 0, out.ndim)
        return scans.prefixed(out, axis, identity) if include_initial else out

    return scan


cumsum = _register(scans.cumsum, 0, np.cumsum, np.cumulative_sum)
cumprod = _register(scans.cumprod, 1, np.cumprod, np.cumulative_prod)


@composes(np.diff)
def diff(a: Any, n: Any = 1, axis: Any = -1, prepend: Any = ..., append: Any = ...) -> Any:
    n = int(as_size(n))
    if n == 0:
        return a
    if n < 0:
        raise ValueError(f"order must be non-negative but got {n}")
    like = leader(a, prepend, append)
    a = as_array(a, like)
    axis = as_axis(axis, a.ndim)
    if prepend is not ... or append is not ...:
        slab = (*a.shape[:axis], 1, *a.shape[axis + 1 :])
        parts = [as_array(each, like) for each in (prepend, a, append) if each is not ...]
        parts = [each if each.ndim else views.broadcast(each, to=slab) for each in parts]
        a = shapes.concatenate(parts, axis)
    for _ in range(n):
        later, earlier = (shapes.sliced(a, {axis: key}) for key in np.s_[1:, :-1])
        a = elementwise.call(np.not_equal if a.dtype == BOOL else np.subtract, later, earlier)
    return a
