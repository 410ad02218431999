"""Activations."""

import math
from typing import Any

import numpy as np

from stillframe.nn.functional.arrays import detached, floating, narrow, widen
from stillframe.runtime.functions.primitives import erf


def relu(input: Any) -> Any:
    return np.maximum(input, 0)  # a tie gives the gradient to the 0


def hardtanh(input: Any, min_val: float = -1.0, max_val: float = 1.0) -> Any:
    if min_val > max_val:
        raise ValueError(f"min_val {min_val} is above max_val {max_val}")
    return np.minimum(np.maximum(input, min_val), max_val)


def relu6(input: Any) -> Any:
    return hardtanh(input, 0.0, 6.0)


def hardsigmoid(input: Any) -> Any:
    return relu6(input + 3.0) / 6


def hardswish(input: Any) -> Any:
    return input * hardsigmoid(input)


def leaky_relu(input: Any, negative_slope: float = 0.01) -> Any:
    return np.where(input > 0, input, input * negative_slope)


def prelu(input: Any, weight: Any) -> Any:
    """`leaky_relu` with learned slopes: one in all, or one for each channel on axis 1."""
    channels = input.shape[1] if input.ndim > 1 else 1
    if weight.shape not in ((1,), (channels,)):
        raise ValueError(f"weight has shape {weight.shape}, for {channels} channels")
    slopes = widen(weight).reshape((-1,) + (1,) * (input.ndim - 2) if input.ndim else ())
    return narrow(leaky_relu(widen(input), slopes), input)


def elu(input: Any, alpha: float = 1.0) -> Any:
    positive = input > 0
    return np.where(positive, input, alpha * np.expm1(np.where(positive, 0, input)))


def selu(input: Any) -> Any:
    return narrow(1.0507009873554805 * elu(widen(input), 1.6732632423543772), input)


def _exp_below_zero(x: Any) -> Any:
    """exp(-|x|), which cannot overflow. abs() itself would lose the gradient at 0."""
    return np.exp(np.where(x >= 0, -1.0 * x, x))


def sigmoid(input: Any) -> Any:
    x = widen(input)
    small = _exp_below_zero(x)
    return narrow(np.where(x >= 0, 1, small) / (1 + small), input)


def logsigmoid(input: Any) -> Any:
    x = widen(input)
    return narrow(np.where(x >= 0, 0, x) - np.log1p(_exp_below_zero(x)), input)


def softplus(input: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    """log(1 + exp(beta * x)) / beta, and x itself where beta * x is above `threshold`."""
    x = widen(input)
    scaled = x * beta
    return narrow(np.where(scaled > threshold, x, logsigmoid(-scaled) / -beta), input)


def tanh(input: Any) -> Any:
    return np.tanh(input)


def silu(input: Any) -> Any:
    x = widen(input)
    return narrow(x * sigmoid(x), input)


def mish(input: Any) -> Any:
    x = widen(input)
    return narrow(x * np.tanh(softplus(x)), input)


def gelu(input: Any, approximate: str = "none") -> Any:
    """x times the normal distribution function of x, which "tanh" approximates."""
    x = floating(input)
    if approximate == "none":
        curve = erf(x * math.sqrt(0.5))
    elif approximate == "tanh":
        curve = np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x)))
    else:
        raise ValueError(f'approximate must be "none" or "tanh", not {approximate!r}')
    return narrow(0.5 * x * (1 + curve), input)


def glu(input: Any, axis: int = -1) -> Any:
    """The first half of `axis` times the sigmoid of the second."""
    if input.shape[axis] % 2:
        raise ValueError(f"glu halves axis {axis} of shape {input.shape}, but its size is odd")
    value, gate = np.split(input, 2, axis)
    return value * sigmoid(gate)


def _below_zero(input: Any, axis: int) -> Any:
    """Shift so that exp cannot overflow. Softmax ignores a shift, so it needs no gradient."""
    return input - np.max(detached(input), axis, keepdims=True)


def softmax(input: Any, axis: int = -1) -> Any:
    powers = np.exp(_below_zero(floating(input), axis))
    return narrow(powers / np.sum(powers, axis, keepdims=True), input)


def log_softmax(input: Any, axis: int = -1) -> Any:
    shifted = _below_zero(floating(input), axis)
    return narrow(shifted - np.log(np.sum(np.exp(shifted), axis, keepdims=True)), input)


def _binary(input: Any, low: float, slope: float) -> Any:
    """A step from `low` to 1. The term that gives the gradient is exactly zero."""
    ramp = np.where(np.abs(input) < 1, input, 0) * slope
    return np.where(input > 0, 1, np.full_like(input, low)) + (ramp - detached(ramp))


def binary_tanh(input: Any) -> Any:
    """+1 above zero, else -1. The gradient passes where |x| < 1."""
    return _binary(input, -1.0, 1.0)


def binary_sigmoid(input: Any) -> Any:
    """1 above zero, else 0. Half of the gradient passes where |x| < 1."""
    return _binary(input, 0.0, 0.5)
