"""Limiting gradients, in place."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from stillframe.autograd import no_grad
from stillframe.runtime.factories import zeros
from stillframe.runtime.tensor import Tensor


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0
) -> Tensor:
    """Shrink the gradients, taken as one vector, to `max_norm`. Returns their norm before that."""
    with no_grad():
        return clip_norm(_gradients(parameters), max_norm, norm_type)


def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
    """Bring each element of the gradients into [-clip_value, clip_value]."""
    with no_grad():
        clip_values(_gradients(parameters), clip_value)


def _gradients(parameters: Tensor | Iterable[Tensor]) -> list[Any]:
    listed = [parameters] if isinstance(parameters, Tensor) else parameters
    return [param.grad for param in listed if param.grad is not None]


def clip_norm(grads: list[Any], max_norm: float, norm_type: float = 2.0) -> Tensor:
    if not max_norm >= 0:
        raise ValueError(f"max_norm must be at least 0, not {max_norm}")
    order = float(norm_type)
    if not order > 0:
        raise ValueError(f"norm_type must be above 0, not {norm_type}")
    sizes = [abs(widened(grad)) for grad in grads if grad.size]
    if not sizes:
        return zeros(())
    norm: Any
    if order == math.inf:
        norm = np.stack([each.max() for each in sizes]).max()
    else:
        norm = sum((each**order).sum() for each in sizes) ** (1 / order)
    factor = np.minimum(max_norm / (norm + 1e-6), 1)
    for grad in grads:
        grad *= factor
    total: Tensor = norm
    return total


def clip_values(grads: list[Any], clip_value: float) -> None:
    if not clip_value >= 0:
        raise ValueError(f"clip_value must be at least 0, not {clip_value}")
    for grad in grads:
        grad[...] = np.clip(widened(grad), -clip_value, clip_value)


def widened(tensor: Tensor) -> Any:
    """The tensor itself, unless it needs a copy to be at least float32."""
    return tensor.astype(np.float32) if tensor.itemsize < 4 else tensor
