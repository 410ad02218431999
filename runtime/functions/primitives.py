"""The ops that NumPy has no name for, on Tensors and on plain arrays."""

from typing import Any

import numpy as np

from stillframe.ir.op import Op
from stillframe.ir.ops import special
from stillframe.ir.ops import windows as sliding
from stillframe.runtime import devices
from stillframe.runtime.array import Array


def _apply(op: Op, x: Any, **attrs: Any) -> Any:
    if isinstance(x, Array):
        return op(x, **attrs)
    return devices.run_on(devices.device_of(x), op.array, x, **attrs)


def erf(x: Any) -> Any:
    return _apply(special.erf, x)


def windows(x: Any, axis: int, size: int, stride: int, dilation: int) -> Any:
    """A view, not to be written to, in which `axis` has become (offset in a window, window)."""
    return _apply(sliding.windows, x, to=(int(axis), int(size), int(stride), int(dilation)))


def within(indices: Any, count: int, name: str) -> Any:
    """`indices`, to be used as such. None may be negative, or `count` or more."""
    if getattr(indices, "_traced", False):
        # Indexing would count these from the end. This way it fails, and Python finds the cause.
        return np.where(indices < 0, count, indices)
    data = indices._data if isinstance(indices, Array) else indices
    for index in (int(data.min()), int(data.max())) if data.size else ():
        if not 0 <= index < count:
            raise IndexError(f"{name} must be from 0 to {count - 1}, but one is {index}")
    return indices
