"""Where windows lie on the last axes of an array. Convolution and pooling share this."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from stillframe.nn.functional.arrays import filled
from stillframe.runtime.functions.primitives import windows

Sizes: TypeAlias = int | Sequence[int]  # one for all spatial axes, or one for each


def per_axis(name: str, value: Any, rank: int, least: int = 1) -> tuple[int, ...]:
    sizes = tuple(value) if isinstance(value, tuple | list) else (value,) * rank
    if len(sizes) != rank or not all(hasattr(n, "__index__") and n >= least for n in sizes):
        raise ValueError(
            f"{name} must be an int of at least {least}, or {rank} such, not {value!r}"
        )
    return sizes


def check_spatial(input: Any, rank: int) -> None:
    if input.ndim not in (rank + 1, rank + 2) or 0 in input.shape[-rank:]:
        axes = "L" if rank == 1 else "H, W"
        raise ValueError(
            f"the input must be (N, C, {axes}) or (C, {axes}) with {axes} above 0, "
            f"not of shape {input.shape}"
        )


def reach(size: int, dilation: int) -> int:
    """How many elements lie between the two ends of a window, both included."""
    return (size - 1) * dilation + 1


def padded(x: Any, widths: Sequence[tuple[int, int]], value: float) -> Any:
    """`widths` has the amounts before and after each of the last axes."""
    rank = len(widths)
    sizes = [before + n + after for n, (before, after) in zip(x.shape[-rank:], widths)]
    inside = [slice(before, before + n) for n, (before, _) in zip(x.shape[-rank:], widths)]
    out = filled((*x.shape[:-rank], *sizes), value, x)
    out[(..., *inside)] = x
    return out


def check_fits(x: Any, kernel: Sequence[int], dilation: Sequence[int]) -> None:
    rank = len(kernel)
    for n, k, d in zip(x.shape[-rank:], kernel, dilation):
        if n < reach(k, d):
            raise ValueError(
                f"a kernel of {kernel} with dilation {dilation} is larger than "
                f"the padded input of {x.shape[-rank:]}"
            )


def slide(x: Any, kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int]) -> Any:
    """(..., H, W) as (..., kernel height, rows of windows, kernel width, columns of windows)."""
    check_fits(x, kernel, dilation)
    if len(kernel) == 2:
        # The gradient undoes the last step first, and this way on whole planes at a time.
        x = np.swapaxes(windows(x, x.ndim - 1, kernel[1], stride[1], dilation[1]), -3, -2)
        return np.moveaxis(windows(x, x.ndim - 2, kernel[0], stride[0], dilation[0]), -4, -2)
    return windows(x, x.ndim - 1, kernel[0], stride[0], dilation[0])
