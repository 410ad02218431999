"""Activations and losses. They only compose NumPy calls, so they take Tensors or plain arrays."""

from typing import Any

import numpy as np

from stillframe.runtime.tensor import Tensor

__all__ = [
    "cross_entropy",
    "linear",
    "log_softmax",
    "mse_loss",
    "nll_loss",
    "relu",
    "sigmoid",
    "softmax",
    "tanh",
]


def linear(input: Any, weight: Any, bias: Any = None) -> Any:
    """`input @ weight.T + bias`, where `weight` is (out_features, in_features)."""
    product = input @ weight.T
    return product if bias is None else product + bias


def relu(input: Any) -> Any:
    return np.maximum(input, 0)  # a tie gives the gradient to the 0


def sigmoid(input: Any) -> Any:
    # exp(-|x|) cannot overflow. abs() itself would lose the gradient at 0.
    positive = input >= 0
    small = np.exp(np.where(positive, -1.0 * input, input))
    return np.where(positive, 1, small) / (1 + small)


def tanh(input: Any) -> Any:
    return np.tanh(input)


def _below_zero(input: Any, axis: int) -> Any:
    """Shift so that exp cannot overflow. Softmax ignores a shift, so it needs no gradient."""
    values = input.detach() if isinstance(input, Tensor) else input
    return input - np.max(values, axis, keepdims=True)


def softmax(input: Any, axis: int = -1) -> Any:
    powers = np.exp(_below_zero(input, axis))
    return powers / np.sum(powers, axis, keepdims=True)


def log_softmax(input: Any, axis: int = -1) -> Any:
    shifted = _below_zero(input, axis)
    return shifted - np.log(np.sum(np.exp(shifted), axis, keepdims=True))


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
    shape = input.shape
    axis = 1 if len(shape) > 1 else 0
    if target.dtype.kind not in "iu":
        raise TypeError(f"class labels must be integers, not {target.dtype}")
    if not shape or target.shape != shape[:axis] + shape[axis + 1 :]:
        raise ValueError(f"labels of shape {target.shape} do not fit scores of shape {shape}")
    labels = target.astype(np.int64, copy=False)
    counted = labels != ignore_index
    # Indexing would count a negative label from the end, so send it out of bounds.
    labels = np.where(counted, np.where(labels < 0, shape[axis], labels), 0)
    picked = np.squeeze(np.take_along_axis(input, np.expand_dims(labels, axis), axis), axis)
    losses, shares = np.where(counted, -picked, 0), counted.astype(input.dtype)
    if weight is not None:
        if weight.shape != (shape[axis],):
            raise ValueError(f"weight has shape {weight.shape}, for {shape[axis]} classes")
        shares = shares * np.take(weight, labels)
        losses = losses * shares
    if reduction == "mean":
        return np.mean(losses) / np.mean(shares)  # sums could overflow float16
    return _reduce(losses, reduction)


def cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Any:
    """`nll_loss` of the `log_softmax` of `input`, which holds unnormalised scores."""
    scores = log_softmax(input, 1 if input.ndim > 1 else 0)
    return nll_loss(scores, target, weight, ignore_index=ignore_index, reduction=reduction)


def mse_loss(input: Any, target: Any, *, reduction: str = "mean") -> Any:
    """The squared difference. The shapes must be equal: (N, 1) against (N,) is a common slip."""
    if input.shape != target.shape:
        raise ValueError(f"input has shape {input.shape}, but target has {target.shape}")
    return _reduce(np.square(input - target), reduction)


def _reduce(losses: Any, reduction: str) -> Any:
    if reduction == "mean":
        return np.mean(losses)
    if reduction == "sum":
        return np.sum(losses)
    if reduction == "none":
        return losses
    raise ValueError(f'reduction must be "mean", "sum" or "none", not {reduction!r}')
