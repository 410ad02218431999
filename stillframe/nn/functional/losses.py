"""Losses. `reduction` is "mean", "sum" or "none"."""

import math
from typing import Any

import numpy as np

from stillframe.nn.functional.activations import log_softmax, logsigmoid
from stillframe.nn.functional.arrays import (
    check_broadcasts,
    checked_indices,
    floating,
    narrow,
    widen,
)
from stillframe.tracer.library import compiled_if, is_native_result

_follows_model = compiled_if(is_native_result)


def _reduce(losses: Any, reduction: str) -> Any:
    if reduction == "mean":
        return np.mean(losses)
    if reduction == "sum":
        return np.sum(losses)
    if reduction == "none":
        return losses
    raise ValueError(f'reduction must be "mean", "sum" or "none", not {reduction!r}')


# Classes


def _class_axis(input: Any, weight: Any) -> int:
    if not input.ndim:
        raise ValueError("the scores need an axis of classes, but are one number")
    axis = 1 if input.ndim > 1 else 0
    if weight is not None and weight.shape != (input.shape[axis],):
        raise ValueError(f"weight has shape {weight.shape}, for {input.shape[axis]} classes")
    return axis


def _weighted(scores: Any, weight: Any, axis: int) -> Any:
    if weight is None:
        return scores
    return scores * widen(weight).reshape((-1,) + (1,) * (scores.ndim - axis - 1))


def _label_loss(
    scores: Any, target: Any, weight: Any, ignore_index: int, reduction: str, smoothing: float
) -> Any:
    shape, axis = scores.shape, _class_axis(scores, weight)
    labels = checked_indices(target, shape[axis], "class labels", ignore_index)
    if target.shape != shape[:axis] + shape[axis + 1 :]:
        raise ValueError(f"labels of shape {target.shape} do not fit scores of shape {shape}")
    counted = target != ignore_index
    picked = np.squeeze(np.take_along_axis(scores, np.expand_dims(labels, axis), axis), axis)
    losses, shares = np.where(counted, -picked, 0), counted.astype(scores.dtype)
    if weight is not None:
        shares = shares * np.take(widen(weight), labels)
        losses = losses * shares
    if smoothing:
        uniform = np.where(counted, -np.mean(_weighted(scores, weight, axis), axis), 0)
        losses = (1 - smoothing) * losses + smoothing * uniform
    return np.sum(losses) / np.sum(shares) if reduction == "mean" else _reduce(losses, reduction)


@_follows_model
def nll_loss(
    input: Any,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Any:
    """The negated log-probabilities in `input` of the classes that `target` names.

    `input` is (C,), (N, C) or (N, C, ...), and `target` has that shape without C. `weight` has an
    entry per class. A label outside [0, C) raises IndexError, unless it is `ignore_index`.
    """
    return narrow(_label_loss(widen(input), target, weight, ignore_index, reduction, 0.0), input)


@_follows_model
def cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    """`nll_loss` of the `log_softmax` of `input`, which holds unnormalised scores.

    A floating `target` in the shape of `input` holds the probability of each class.
    """
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, not {label_smoothing}")
    axis = _class_axis(input, weight)
    scores = log_softmax(widen(input), axis)
    if target.dtype.kind == "f" and target.shape == input.shape:
        mixed = widen(target) * (1 - label_smoothing) + label_smoothing / input.shape[axis]
        loss = _reduce(-np.sum(_weighted(scores, weight, axis) * mixed, axis), reduction)
    else:
        loss = _label_loss(scores, target, weight, ignore_index, reduction, label_smoothing)
    return narrow(loss, input)


# Element by element


def _paired(input: Any, target: Any) -> tuple[Any, Any]:
    """The shapes must be equal: (N, 1) against (N,) is a common slip."""
    if input.shape != target.shape:
        raise ValueError(f"input has shape {input.shape}, but target has {target.shape}")
    x = floating(input)
    return x, target.astype(x.dtype) if target.dtype.kind in "biu" else widen(target)


def _times(values: Any, name: str, weight: Any) -> Any:
    """A weight that is broadcast the other way would multiply the number of losses."""
    if weight is None:
        return values
    check_broadcasts(name, weight, values.shape)
    return values * weight


@_follows_model
def mse_loss(input: Any, target: Any, *, reduction: str = "mean") -> Any:
    x, y = _paired(input, target)
    return narrow(_reduce(np.square(x - y), reduction), input)


@_follows_model
def l1_loss(input: Any, target: Any, *, reduction: str = "mean") -> Any:
    x, y = _paired(input, target)
    return narrow(_reduce(np.abs(x - y), reduction), input)


def _huber(input: Any, target: Any, delta: float) -> Any:
    if delta <= 0:
        raise ValueError(f"the width of the quadratic part must be positive, not {delta}")
    x, y = _paired(input, target)
    distance = np.abs(x - y)
    inner = np.minimum(distance, delta)
    return inner * (distance - 0.5 * inner)


@_follows_model
def huber_loss(input: Any, target: Any, *, reduction: str = "mean", delta: float = 1.0) -> Any:
    """Half the squared difference up to `delta`, and a straight line from there."""
    return narrow(_reduce(_huber(input, target, delta), reduction), input)


@_follows_model
def smooth_l1_loss(input: Any, target: Any, *, reduction: str = "mean", beta: float = 1.0) -> Any:
    """`huber_loss` divided by its `delta`."""
    if beta == 0:
        return l1_loss(input, target, reduction=reduction)
    return narrow(_reduce(_huber(input, target, beta) / beta, reduction), input)


def _bounded_log(x: Any) -> Any:
    """At least -100, so that a certain, wrong answer has a finite loss."""
    return np.where(x == 0, -100, np.maximum(np.log(np.where(x == 0, 1, x)), -100))


@_follows_model
def binary_cross_entropy(
    input: Any, target: Any, weight: Any = None, *, reduction: str = "mean"
) -> Any:
    """`input` holds probabilities. One outside [0, 1] gives NaN."""
    x, y = _paired(input, target)
    losses = (y - 1) * _bounded_log(1 - x) - y * _bounded_log(x)
    return narrow(_reduce(_times(losses, "weight", weight), reduction), input)


@_follows_model
def binary_cross_entropy_with_logits(
    input: Any, target: Any, weight: Any = None, *, reduction: str = "mean", pos_weight: Any = None
) -> Any:
    x, y = _paired(input, target)
    scale = 1 if pos_weight is None else 1 - y + _times(y, "pos_weight", pos_weight)
    losses = (1 - y) * x - scale * logsigmoid(x)
    return narrow(_reduce(_times(losses, "weight", weight), reduction), input)


@_follows_model
def kl_div(input: Any, target: Any, *, reduction: str = "mean", log_target: bool = False) -> Any:
    """`input` holds log-probabilities. "batchmean" divides the sum by the size of axis 0."""
    x, y = _paired(input, target)
    losses = np.exp(y) * (y - x) if log_target else y * (np.log(np.where(y == 0, 1, y)) - x)
    if reduction == "batchmean":
        return narrow(np.sum(losses) / math.prod(input.shape[:1]), input)
    return narrow(_reduce(losses, reduction), input)
