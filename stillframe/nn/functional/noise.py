"""Dropout."""

from typing import Any

import numpy as np

from stillframe.nn.functional.arrays import narrow, widen
from stillframe.random import rand
from stillframe.runtime.tensor import Tensor


def check_probability(p: float) -> None:
    if not 0 <= p <= 1:
        raise ValueError(f"a dropout probability must be between 0 and 1, not {p}")


def _drop(input: Any, p: float, training: bool, shape: tuple[int, ...]) -> Any:
    check_probability(p)
    if not training or p == 0:
        return input
    if not isinstance(input, Tensor):
        raise TypeError("dropout draws from the stream of Tensors: pass to_tensor(input)")
    kept = rand(shape, device=input.device) >= p
    return narrow(np.where(kept, widen(input), 0) * (1 / (1 - p) if p < 1 else 0.0), input)


def dropout(input: Any, p: float = 0.5, training: bool = True) -> Any:
    """Zeroes each element with probability `p`, and scales the others to keep the mean."""
    return _drop(input, p, training, input.shape)


def dropout2d(input: Any, p: float = 0.5, training: bool = True) -> Any:
    """`dropout` of whole channels of an (N, C, H, W) input."""
    if input.ndim != 4:
        raise ValueError(f"dropout2d takes (N, C, H, W), not shape {input.shape}")
    return _drop(input, p, training, (*input.shape[:2], 1, 1))
