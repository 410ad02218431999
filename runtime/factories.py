"""The public ways to make a Tensor."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stillframe.ir.graph import Node
from stillframe.ir.ops.sources import constant, literal
from stillframe.runtime import devices
from stillframe.runtime.array import Array
from stillframe.runtime.functions import creation
from stillframe.runtime.functions.library import by_numpy
from stillframe.runtime.functions.table import as_shape
from stillframe.runtime.modes import Untraceable, recording
from stillframe.runtime.promotion import as_array, copy_of
from stillframe.runtime.tensor import Tensor

_CUDA = 2  # among the kinds of device that DLPack has


def _make(device: str | None, requires_grad: bool, build: Callable[[Tensor], Tensor]) -> Tensor:
    """Call `build` with a Tensor on `device`, for it to make another like."""
    target, trace, nothing = devices.parse(device), recording.get(), np.zeros((), bool)
    if trace is None:
        made = build(Tensor(devices.move(nothing, target)))
    else:
        trace.use_device(target)
        made = build(Tensor(Node(constant, **literal(nothing))))
    made.requires_grad = requires_grad
    return made


def to_tensor(
    data: Any, dtype: Any = None, device: str | None = None, requires_grad: bool = False
) -> Tensor:
    """A new leaf that holds a copy of `data`. Python floats become float32."""
    if isinstance(data, Tensor):
        device = data.device if device is None else device
        data = data.detach().to(device)
    elif devices.is_array(data):
        device = devices.device_of(data) if device is None else device
        data = devices.move(data, devices.parse(device))
    elif hasattr(data, "__array__") and not isinstance(data, np.generic | Array):
        data = devices.move(np.asarray(data), devices.parse(device))  # PyTorch's, or pandas'
    return _make(device, requires_grad, lambda like: copy_of(as_array(data, like, dtype).detach()))


def from_numpy(array: NDArray[Any]) -> Tensor:
    """A Tensor that shares the memory of `array`."""
    if recording.get() is not None:
        raise Untraceable("shared-memory", "from_numpy() shares real memory", "use to_tensor()")
    if not devices.is_array(array):
        raise TypeError(f"from_numpy() takes an array, not {type(array).__name__}")
    view = (np.asarray(array) if devices.device_of(array) == devices.CPU else array).view()
    return _make(devices.device_of(view), False, lambda like: as_array(view, like))


def from_dlpack(source: Any) -> Tensor:
    """A Tensor that shares the memory of another library's array, on the CPU or a GPU."""
    kind, number = source.__dlpack_device__()
    device = f"cuda:{number}" if kind == _CUDA else devices.CPU
    return from_numpy(devices.run_on(device, lambda xp: xp.from_dlpack(source)))


def full(
    shape: Any,
    fill_value: Any,
    dtype: Any = None,
    *,
    device: str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    return _make(device, requires_grad, lambda like: creation.full(like, shape, fill_value, dtype))


def zeros(
    shape: Any, dtype: Any = None, *, device: str | None = None, requires_grad: bool = False
) -> Tensor:
    return _make(device, requires_grad, lambda like: creation.filled(like, shape, 0, dtype))


def ones(
    shape: Any, dtype: Any = None, *, device: str | None = None, requires_grad: bool = False
) -> Tensor:
    return _make(device, requires_grad, lambda like: creation.filled(like, shape, 1, dtype))


empty = zeros


def arange(
    start: Any, stop: Any = None, step: Any = 1, dtype: Any = None, *, device: str | None = None
) -> Tensor:
    return _make(device, False, lambda like: creation.arange(like, start, stop, step, dtype))


def eye(
    N: Any, M: Any = None, k: Any = 0, dtype: Any = None, *, device: str | None = None
) -> Tensor:
    def build(like: Tensor) -> Any:
        on_diagonal = creation.offsets(like, *as_shape((N, N if M is None else M))) == k
        return as_array(on_diagonal, like, like._default_float if dtype is None else dtype)

    return _make(device, False, build)


def linspace(
    start: float,
    stop: float,
    num: int = 50,
    endpoint: bool = True,
    *,
    dtype: Any = None,
    device: str | None = None,
) -> Tensor:
    def build(like: Tensor) -> Any:
        ends = (as_array(end, like, np.float64) for end in (start, stop))
        values = by_numpy(np.linspace, *ends, num, endpoint, dtype=dtype)
        return copy_of(as_array(values, like, like._default_float if dtype is None else dtype))

    return _make(device, False, build)
