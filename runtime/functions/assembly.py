"""Arrays put together from pieces of mixed rank: `np.r_` and `np.c_`."""

from typing import Any

import numpy as np

from stillframe.runtime.functions import creation, library, shapes
from stillframe.runtime.promotion import as_array, leader, operands, result_dtype


def _spanned(span: slice) -> Any:
    start, stop, step = creation.bounds_of(span)
    if type(step) is complex:
        return library.LIBRARY[np.linspace](start, stop, int(abs(step)))
    return creation.arange(leader(), start, stop, step)


def joined(key: Any, as_columns: bool) -> Any:
    """`np.c_[key]` if `as_columns`, else `np.r_[key]`."""
    entries = key if isinstance(key, tuple) else (key,)
    like, values = operands(*(_spanned(e) if isinstance(e, slice) else e for e in entries))
    dtype = result_dtype(like, values)
    items = [shapes.at_least_rank(1, as_array(value, like, dtype)) for value in values]
    if as_columns:
        return shapes.concatenate([x[:, None] if x.ndim == 1 else x for x in items], -1)
    return shapes.concatenate(items)
