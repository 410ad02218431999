"""Convolution, as one matrix product of the weights by the windows of the input."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from stillframe.nn.functional.arrays import check_shape, narrow, widen
from stillframe.nn.functional.sliding import Sizes, check_spatial, padded, per_axis, reach, slide


def conv1d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Any:
    """`input` is (N, C, L) or (C, L), and `weight` is (out_channels, C / groups, k)."""
    return convolve(1, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Any:
    """`input` is (N, C, H, W) or (C, H, W), and `weight` is (out_channels, C / groups, kh, kw)."""
    return convolve(2, input, weight, bias, stride, padding, dilation, groups)


def padding_widths(
    padding: Sizes | str, kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
) -> list[tuple[int, int]]:
    if padding == "same":
        if any(step != 1 for step in stride):
            raise ValueError(f'padding="same" needs a stride of 1, not {stride}')
        return [((reach(k, d) - 1) // 2, reach(k, d) // 2) for k, d in zip(kernel, dilation)]
    return [
        (n, n) for n in per_axis("padding", 0 if padding == "valid" else padding, len(kernel), 0)
    ]


def convolve(
    rank: int,
    input: Any,
    weight: Any,
    bias: Any,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
) -> Any:
    check_spatial(input, rank)
    batch, channels = input.shape[: -rank - 1], input.shape[-rank - 1]
    if (
        weight.ndim != rank + 2
        or channels != weight.shape[1] * groups
        or groups < 1
        or weight.shape[0] % groups
    ):
        raise ValueError(
            f"weight of shape {weight.shape} does not fit input of shape {input.shape} "
            f"with groups={groups}"
        )
    outputs, kernel = weight.shape[0], weight.shape[2:]
    check_shape("bias", bias, (outputs,))
    stride, dilation = per_axis("stride", stride, rank), per_axis("dilation", dilation, rank)
    x, widths = widen(input), padding_widths(padding, kernel, stride, dilation)
    if any(width != (0, 0) for width in widths):
        x = padded(x, widths, 0)
    grouped = () if groups == 1 else (groups,)
    x = x.reshape((*batch, *grouped, channels // groups, *x.shape[-rank:]))
    patches = slide(x, kernel, stride, dilation)
    if rank == 2:
        patches = np.swapaxes(patches, -3, -2)  # (..., C, kh, kw, rows, columns)
    places, depth = patches.shape[-rank:], math.prod(weight.shape[1:])
    columns = patches.reshape((*batch, *grouped, depth, math.prod(places)))
    product = widen(weight).reshape((*grouped, outputs // groups, depth)) @ columns
    result = product.reshape((*batch, outputs, *places))
    if bias is not None:
        result = result + widen(bias).reshape((outputs,) + (1,) * rank)
    return narrow(result, input)
