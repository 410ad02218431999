"""The ops that NumPy has no name for, on Tensors and on plain arrays."""

from typing import Any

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
