"""Initialisers. Each fills a Tensor in place, without a gradient, and returns it."""

import math
from typing import Any

import numpy as np

from stillframe.autograd import no_grad
from stillframe.random import rand, randn
from stillframe.runtime.factories import to_tensor, zeros
from stillframe.runtime.tensor import Tensor

_CHUNK = 1 << 18  # samples at a time: an eager draw has temporaries of many times its size
_GAINS = {
    **dict.fromkeys(("linear", "conv1d", "conv2d", "sigmoid"), 1.0),
    "tanh": 5 / 3,
    "relu": math.sqrt(2),
    "selu": 0.75,
}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor on the weights that makes up for what an activation does to the variance."""
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in _GAINS:
        raise ValueError(f"no gain is known for {nonlinearity!r}")
    return _GAINS[nonlinearity]


def _fill(tensor: Tensor, values: Any) -> Tensor:
    with no_grad():
        tensor[...] = values
    return tensor


def _draw(sampler: Any, like: Tensor) -> Any:
    if like.dtype.kind != "f":
        raise TypeError(f"random initialisers fill floating tensors, not {like.dtype}")
    count, dtype = math.prod(like.shape), np.promote_types(like.dtype, np.float32)
    samples = zeros(count, dtype, device=like.device)
    for start in range(0, count, _CHUNK):
        stop = min(start + _CHUNK, count)
        samples[start:stop] = sampler(stop - start, dtype, device=like.device)
    return samples.reshape(like.shape)


def _matrix_shape(tensor: Tensor) -> tuple[int, int, int]:
    """Outputs, inputs and the size of the kernel."""
    if tensor.ndim < 2:
        raise ValueError(f"this initialiser needs two axes or more, not shape {tensor.shape}")
    return tensor.shape[0], tensor.shape[1], math.prod(tensor.shape[2:])


def constant_(tensor: Tensor, val: float) -> Tensor:
    return _fill(tensor, val)


def zeros_(tensor: Tensor) -> Tensor:
    return _fill(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    return _fill(tensor, 1)


def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0) -> Tensor:
    if a > b:
        raise ValueError(f"the interval from {a} to {b} is empty")
    return _fill(tensor, a + (b - a) * _draw(rand, tensor))


def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    if std < 0:
        raise ValueError(f"std must not be negative, but is {std}")
    return _fill(tensor, mean + std * _draw(randn, tensor))


def trunc_normal_(
    tensor: Tensor, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0
) -> Tensor:
    """Normal samples, drawn again until they lie in [a, b]. The bounds are not in units of std."""
    low, high = (math.erf((bound - mean) / std / math.sqrt(2)) for bound in (a, b))
    if std < 0 or high - low < 0.02:
        raise ValueError(f"less than 1% of normal({mean}, {std}) lies between {a} and {b}")
    values = mean + std * _draw(randn, tensor)
    while (outside := (values < a) | (values > b)).any():
        values = np.where(outside, mean + std * _draw(randn, tensor), values)
    return _fill(tensor, values)


def _uniform_with(tensor: Tensor, std: float) -> Tensor:
    return uniform_(tensor, -math.sqrt(3) * std, math.sqrt(3) * std)


def _xavier_std(tensor: Tensor, gain: float) -> float:
    outputs, inputs, kernel = _matrix_shape(tensor)
    return gain * math.sqrt(2 / max((inputs + outputs) * kernel, 1))


def xavier_uniform_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    return _uniform_with(tensor, _xavier_std(tensor, gain))


def xavier_normal_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    return normal_(tensor, std=_xavier_std(tensor, gain))


def _kaiming_std(tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    if mode not in ("fan_in", "fan_out"):
        raise ValueError(f'mode must be "fan_in" or "fan_out", not {mode!r}')
    outputs, inputs, kernel = _matrix_shape(tensor)
    fan = (inputs if mode == "fan_in" else outputs) * kernel
    return calculate_gain(nonlinearity, a) / math.sqrt(max(fan, 1))


def kaiming_uniform_(
    tensor: Tensor, a: float = 0.0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Tensor:
    return _uniform_with(tensor, _kaiming_std(tensor, a, mode, nonlinearity))


def kaiming_normal_(
    tensor: Tensor, a: float = 0.0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Tensor:
    return normal_(tensor, std=_kaiming_std(tensor, a, mode, nonlinearity))


def orthogonal_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    """As a matrix with the first axis for rows, it gets orthonormal rows or columns."""
    rows, inputs, kernel = _matrix_shape(tensor)
    samples = _draw(randn, tensor).numpy().reshape(rows, inputs * kernel)
    is_wide = rows < inputs * kernel
    q, r = np.linalg.qr(samples.T if is_wide else samples)
    q *= np.where(np.diag(r) < 0, -gain, gain)  # the factorisation prefers some signs
    matrix = (q.T if is_wide else q).reshape(tensor.shape)
    return _fill(tensor, to_tensor(matrix, device=tensor.device))
