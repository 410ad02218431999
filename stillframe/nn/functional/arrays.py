"""What the functions need to treat Tensors and plain arrays, of any precision, alike."""

from typing import Any

import numpy as np

from stillframe.runtime.factories import arange
from stillframe.runtime.functions.primitives import within
from stillframe.runtime.tensor import Tensor


def widen(x: Any) -> Any:
    """float16 as float32, so that sums, and the sums in their gradients, keep their digits."""
    return x.astype(np.float32) if x.dtype == np.float16 else x


def floating(x: Any) -> Any:
    """As `widen`, for arithmetic in which integers would wrap around and bools would fail."""
    return x * 1.0 if x.dtype.kind in "biu" else widen(x)


def narrow(result: Any, like: Any) -> Any:
    """Undo `widen(like)`."""
    return result.astype(np.float16) if like.dtype == np.float16 else result


def detached(x: Any) -> Any:
    return x.detach() if isinstance(x, Tensor) else x


def positions(count: int, like: Any) -> Any:
    """`arange(count)`, as the kind of array that `like` is."""
    return arange(count, device=like.device) if isinstance(like, Tensor) else np.arange(count)


def filled(shape: tuple[int, ...], value: float, like: Any) -> Any:
    """A row-major array of the kind and the dtype of `like`."""
    return np.full_like(like, value, order="C", shape=shape)


def checked_indices(indices: Any, count: int, name: str, ignored: int | None = None) -> Any:
    """Each from 0 to `count`, exclusive. An `ignored` one becomes 0."""
    if indices.dtype.kind not in "iu":
        raise TypeError(f"{name} must be integers, not {indices.dtype}")
    indices = indices.astype(np.int64, copy=False)
    if ignored is not None:
        indices = np.where(indices == ignored, 0, indices)
    return within(indices, count, name)


def check_shape(name: str, x: Any, shape: tuple[int, ...]) -> None:
    """`x` may be None."""
    if x is not None and x.shape != shape:
        raise ValueError(f"{name} has shape {x.shape}, but needs {shape}")


def check_broadcasts(name: str, x: Any, shape: tuple[int, ...]) -> None:
    try:  # comparing the sizes here would be a branch on data, where they are free
        np.broadcast_to(x, shape)
    except ValueError:
        raise ValueError(f"{name} of shape {np.shape(x)} does not fit shape {shape}") from None
