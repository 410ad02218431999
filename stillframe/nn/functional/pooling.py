"""Pooling: reductions over windows. On a tie the first maximum gets the gradient."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from stillframe.nn.functional.arrays import filled, narrow, positions, widen
from stillframe.nn.functional.sliding import (
    Sizes,
    check_fits,
    check_spatial,
    padded,
    per_axis,
    reach,
    slide,
)

OutputSizes: TypeAlias = int | Sequence[int | None] | None  # None keeps the size of the input


class _Plan(NamedTuple):
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[int, ...]
    overhang: tuple[int, ...] | None  # with `ceil_mode`: of the last window, past the padding


def _plan(
    rank: int,
    input: Any,
    kernel_size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> _Plan:
    check_spatial(input, rank)
    kernel = per_axis("kernel_size", kernel_size, rank)
    stride = kernel if stride is None else per_axis("stride", stride, rank)
    padding, dilation = per_axis("padding", padding, rank, 0), per_axis("dilation", dilation, rank)
    overhang = []
    for size, k, step, d, pad in zip(input.shape[-rank:], kernel, stride, dilation, padding):
        if 2 * pad > k:
            raise ValueError(f"padding {padding} is more than half of the kernel {kernel}")
        if ceil_mode:
            # No window may start after the last element. With no branch, the size can be free.
            room = size + 2 * pad - reach(k, d)
            last = min((room + step - 1) // step, (size + pad - 1) // step)
            overhang.append(max(last * step - room, 0))
    return _Plan(kernel, stride, dilation, padding, tuple(overhang) if ceil_mode else None)


def _fold(reduce: Any, x: Any, plan: _Plan, neutral: float) -> Any:
    rank = len(plan.kernel)
    if plan.overhang is not None or any(plan.padding):
        overhang = plan.overhang or (0,) * rank
        x = padded(x, [(n, n + more) for n, more in zip(plan.padding, overhang)], neutral)
    if plan.kernel == plan.stride and plan.dilation == (1,) * rank:
        # The gradient of a reshape takes no writes. Asking whether the cut is needed would tie
        # a graph to one parity of its free sizes.
        check_fits(x, plan.kernel, plan.dilation)
        counts = [(n // k, k) for n, k in zip(x.shape[-rank:], plan.kernel)]
        x = x[(..., *(slice(count * k) for count, k in counts))]
        tiles = [part for pair in counts for part in pair]
        return reduce(x.reshape((*x.shape[:-rank], *tiles)), tuple(range(1 - 2 * rank, 0, 2)))
    return reduce(slide(x, plan.kernel, plan.stride, plan.dilation), tuple(range(-2 * rank, 0, 2)))


def _maximum(input: Any, plan: _Plan) -> Any:
    lowest = -math.inf if input.dtype.kind == "f" else np.iinfo(input.dtype).min
    return narrow(_fold(np.max, widen(input), plan, lowest), input)


def _average(input: Any, plan: _Plan, count_include_pad: bool, divisor: int | None) -> Any:
    rank, total = len(plan.kernel), _fold(np.sum, widen(input), plan, 0)
    count: Any = math.prod(plan.kernel)
    if divisor is not None:
        if divisor == 0:
            raise ValueError("divisor_override must not be 0")
        count = divisor
    elif plan.overhang is not None or (any(plan.padding) and not count_include_pad):
        ones = filled(input.shape[-rank:], 1, total)
        counted = padded(ones, [(n, n) for n in plan.padding], int(count_include_pad))
        unpadded = _Plan(plan.kernel, plan.stride, plan.dilation, (0,) * rank, plan.overhang)
        count = _fold(np.sum, counted, unpadded, 0)
    return narrow(total / count, input)


def max_pool1d(
    input: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    *,
    dilation: Sizes = 1,
) -> Any:
    return _maximum(input, _plan(1, input, kernel_size, stride, padding, dilation, ceil_mode))


def max_pool2d(
    input: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    *,
    dilation: Sizes = 1,
) -> Any:
    """With `ceil_mode` the last window may hang over the end, if it starts inside the input."""
    return _maximum(input, _plan(2, input, kernel_size, stride, padding, dilation, ceil_mode))


def avg_pool1d(
    input: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    plan = _plan(1, input, kernel_size, stride, padding, 1, ceil_mode)
    return _average(input, plan, count_include_pad, divisor_override)


def avg_pool2d(
    input: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    plan = _plan(2, input, kernel_size, stride, padding, 1, ceil_mode)
    return _average(input, plan, count_include_pad, divisor_override)


def _adapt_axis(reduce: Any, x: Any, axis: int, count: int) -> Any:
    """Window i covers [i * size / count, (i + 1) * size / count), rounded outwards."""
    size, before, after = x.shape[axis], x.shape[:axis], x.shape[axis + 1 :]
    if size % count == 0:
        return reduce(x.reshape((*before, count, size // count, *after)), axis + 1)
    order = positions(count, x).reshape((count, 1))
    start, stop = order * size // count, ((order + 1) * size + count - 1) // count
    places = start + positions(size // count + 2, x)
    # A short window repeats its last element, which a maximum ignores.
    members = np.take(x, np.minimum(places, stop - 1), axis)
    if reduce is np.max:
        return np.max(members, axis + 1)
    inside = (places < stop).reshape(places.shape + (1,) * len(after))
    lengths = (stop - start).reshape((count,) + (1,) * len(after))
    return np.sum(np.where(inside, members, 0), axis + 1) / lengths.astype(np.float32)


def _adapt(reduce: Any, rank: int, input: Any, output_size: OutputSizes) -> Any:
    check_spatial(input, rank)
    wanted: Any = output_size if isinstance(output_size, tuple | list) else (output_size,) * rank
    per_axis("output_size", [1 if n is None else n for n in wanted], rank)
    x = widen(input)
    if all(n == 1 for n in wanted):
        return narrow(reduce(x, tuple(range(-rank, 0)), keepdims=True), input)
    for back in range(1, rank + 1):  # from the last axis, so that ties go in row-major order
        count = wanted[-back]
        x = _adapt_axis(reduce, x, x.ndim - back, x.shape[-back] if count is None else count)
    return narrow(x, input)


def adaptive_avg_pool1d(input: Any, output_size: OutputSizes) -> Any:
    return _adapt(np.mean, 1, input, output_size)


def adaptive_avg_pool2d(input: Any, output_size: OutputSizes) -> Any:
    return _adapt(np.mean, 2, input, output_size)


def adaptive_max_pool1d(input: Any, output_size: OutputSizes) -> Any:
    return _adapt(np.max, 1, input, output_size)


def adaptive_max_pool2d(input: Any, output_size: OutputSizes) -> Any:
    return _adapt(np.max, 2, input, output_size)


def global_average_pooling(input: Any) -> Any:
    """(N, C, H, W) to (N, C, 1, 1), and likewise for any number of spatial axes."""
    if input.ndim < 3:
        raise ValueError(f"the input must be (N, C, ...), not of shape {input.shape}")
    return np.mean(input, tuple(range(2, input.ndim)), keepdims=True)
