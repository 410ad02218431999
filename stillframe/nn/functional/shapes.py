"""Changes of shape that NumPy has no one call for."""

import math
from typing import Any

import numpy as np


def flatten(input: Any, start_axis: int = 0, end_axis: int = -1) -> Any:
    """Merges the axes from `start_axis` to `end_axis`, both included."""
    shape, rank, start, end = input.shape, input.ndim, start_axis, end_axis
    if not (-rank <= start < rank and -rank <= end < rank and start % rank <= end % rank):
        raise ValueError(f"cannot flatten axes {start} to {end} of shape {shape}")
    start, stop = start % rank, end % rank + 1
    merged = math.prod(shape[start:stop])  # -1 would be ambiguous for an empty batch
    return np.reshape(input, (*shape[:start], merged, *shape[stop:]))


def broadcast_like(value: Any, like: Any, axis: int = -1) -> Any:
    """`value` in the shape of `like`, its axes starting at `axis`, or last if that is negative."""
    start = like.ndim - value.ndim if axis < 0 else axis
    after = like.ndim - value.ndim - start
    if (
        start < 0
        or after < 0
        or any(n not in (1, m) for n, m in zip(value.shape, like.shape[start:]))
    ):
        raise ValueError(f"cannot expand shape {value.shape} to {like.shape} from axis {axis}")
    return np.broadcast_to(np.reshape(value, value.shape + (1,) * after), like.shape)
