"""Normalisation over a batch, over features and over groups of channels."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from stillframe.nn.functional.arrays import check_shape, detached, floating, narrow, widen


def _moments(x: Any, axes: tuple[int, ...]) -> tuple[Any, Any, Any]:
    """`x` less its mean; the mean; the biased variance."""
    mean = np.mean(x, axes, keepdims=True)
    centred = x - mean
    return centred, mean, np.mean(np.square(centred), axes, keepdims=True)


def _standardised(centred: Any, variance: Any, eps: float) -> Any:
    return centred * (1 / np.sqrt(variance + eps))  # one division for each statistic


def _affine(x: Any, weight: Any, bias: Any, shape: tuple[int, ...], trailing: int = 0) -> Any:
    """`trailing` axes of `x` follow those that `weight` and `bias` have."""
    check_shape("weight", weight, shape)
    check_shape("bias", bias, shape)
    if weight is not None:
        x = x * widen(weight).reshape(shape + (1,) * trailing)
    return x if bias is None else x + widen(bias).reshape(shape + (1,) * trailing)


def as_shape(sizes: Any) -> tuple[int, ...]:
    return tuple(sizes) if isinstance(sizes, tuple | list) else (sizes,)


def _last_axes(input: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    if not shape or input.shape[-len(shape) :] != shape:
        raise ValueError(f"input of shape {input.shape} does not end in normalized_shape {shape}")
    return tuple(range(-len(shape), 0))


def layer_norm(
    input: Any,
    normalized_shape: int | Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Any:
    shape = as_shape(normalized_shape)
    centred, _, variance = _moments(widen(input), _last_axes(input, shape))
    return narrow(_affine(_standardised(centred, variance, eps), weight, bias, shape), input)


def rms_norm(
    input: Any, normalized_shape: int | Sequence[int], weight: Any = None, eps: float | None = None
) -> Any:
    """`eps` defaults to the machine epsilon of the dtype in which the sum is taken."""
    x, shape = floating(input), as_shape(normalized_shape)
    power = np.mean(np.square(x), _last_axes(input, shape), keepdims=True)
    eps = float(np.finfo(x.dtype).eps) if eps is None else eps
    return narrow(_affine(_standardised(x, power, eps), weight, None, shape), input)


def _channels(input: Any) -> int:
    if input.ndim < 2:
        raise ValueError(f"the input must be (N, C, ...), not of shape {input.shape}")
    count: int = input.shape[1]
    return count


def group_norm(
    input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    channels = _channels(input)
    if num_groups < 1 or channels % num_groups:
        raise ValueError(f"{channels} channels do not divide into {num_groups} groups")
    members = math.prod(input.shape[1:]) // num_groups
    centred, _, variance = _moments(widen(input).reshape((len(input), num_groups, members)), (2,))
    x = _standardised(centred, variance, eps).reshape(input.shape)
    return narrow(_affine(x, weight, bias, (channels,), input.ndim - 2), input)


def batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: float = 1e-5,
) -> Any:
    """In training it uses the batch's statistics, and updates the running ones in place."""
    shape, trailing = (_channels(input),), input.ndim - 2
    check_shape("running_mean", running_mean, shape)
    check_shape("running_var", running_var, shape)
    if (running_mean is None) != (running_var is None) or (running_mean is None and not training):
        raise ValueError("batch_norm takes both running statistics, or in training neither")
    if training:
        count = len(input) * math.prod(input.shape[2:])
        if count < 2:
            raise ValueError(f"training needs two values or more per channel, not {input.shape}")
        centred, mean, variance = _moments(widen(input), (0, *range(2, input.ndim)))
    else:
        centred = widen(input) - widen(running_mean).reshape(shape + (1,) * trailing)
        variance = widen(running_var).reshape(shape + (1,) * trailing)
    result = _affine(_standardised(centred, variance, eps), weight, bias, shape, trailing)
    if training and running_mean is not None:
        unbiased = detached(variance) * (count / (count - 1))
        for running, latest in ((running_mean, detached(mean)), (running_var, unbiased)):
            running[...] = (1 - momentum) * widen(running) + momentum * latest.reshape(shape)
    return narrow(result, input)
