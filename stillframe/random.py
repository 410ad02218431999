"""Random numbers from a counter: draw number n is a hash of the seed and n.

This is ordinary Tensor code, traced like any other, so compiled and eager calls share one stream.
"""

import math
import operator
import secrets
from typing import Any

import numpy as np

from stillframe.runtime import devices
from stillframe.runtime.factories import arange, to_tensor
from stillframe.runtime.tensor import Tensor

_GOLDEN = 0x9E3779B97F4A7C15  # the constants are SplitMix64's
_counters: dict[str, Tensor] = {}  # by device
_start = secrets.randbits(64)


def seed(value: int) -> None:
    """Restart the stream of `rand`, `randn`, dropout and the layers' initialisers."""
    global _start
    _start = int(np.random.SeedSequence(operator.index(value)).generate_state(1, np.uint64)[0])
    for counter in _counters.values():
        counter[...] = _start


def get_rng_state(device: str | None = None) -> Tensor:
    """Where the stream is, for `set_rng_state`."""
    return _counter(device).copy()


def set_rng_state(state: Tensor) -> None:
    if not isinstance(state, Tensor) or state.dtype != np.uint64 or state.ndim:
        raise TypeError("set_rng_state() takes what get_rng_state() returned")
    _counter(state.device)[...] = state


def _counter(device: str | None) -> Tensor:
    name = device or devices.CPU
    if name not in _counters:
        name = devices.parse(name)
        _counters.setdefault(name, to_tensor(_start, np.uint64, name))
    return _counters[name]


def _bits(shape: Any, dtype: Any, device: str | None) -> Any:
    sizes = shape if isinstance(shape, tuple | list) else (shape,)
    for size in sizes:
        if size < 0:
            raise ValueError("negative dimensions are not allowed")
    if isinstance(dtype, int):
        raise TypeError("the shape is one argument, as in rand((2, 3))")
    count = math.prod(sizes)
    counter = _counter(device)
    z = (arange(count, device=device).astype(np.uint64) + counter) * _GOLDEN
    counter += count
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return (z ^ (z >> 31)).reshape(shape)


def _fraction(bits: Any, count: int, dtype: Any) -> Any:
    """The top `count` bits as a number in [0, 1)."""
    whole = (bits >> (64 - count)).astype(np.int32 if count < 32 else np.int64)
    return whole.astype(dtype) * 2.0**-count


def _leaf(values: Any, requires_grad: bool) -> Tensor:
    if requires_grad:
        values.requires_grad = True
    result: Tensor = values
    return result


def rand(
    shape: Any, dtype: Any = np.float32, *, device: str | None = None, requires_grad: bool = False
) -> Tensor:
    """Uniform samples from [0, 1)."""
    return _leaf(
        _fraction(_bits(shape, dtype, device), np.finfo(dtype).nmant + 1, dtype), requires_grad
    )


def randn(
    shape: Any, dtype: Any = np.float32, *, device: str | None = None, requires_grad: bool = False
) -> Tensor:
    """Samples from the standard normal distribution, by the Box-Muller transform."""
    bits = _bits(shape, dtype, device)
    wide = np.promote_types(np.finfo(dtype).dtype, np.float32)
    count = min(np.finfo(wide).nmant + 1, 32)
    radius = np.sqrt(-2 * np.log(1 - _fraction(bits, count, wide)))
    normal = radius * np.cos(2 * math.pi * _fraction(bits << 32, count, wide))
    return _leaf(normal.astype(dtype, copy=False), requires_grad)


_counter(None)
