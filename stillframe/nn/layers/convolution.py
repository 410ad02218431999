"""Convolutional layers."""

import math
from typing import Any

from stillframe.nn.functional.convolution import convolve, padding_widths
from stillframe.nn.functional.sliding import Sizes, per_axis
from stillframe.nn.layer import Layer
from stillframe.nn.layers.weights import uniform


class _Conv(Layer):
    _rank: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(
                f"{in_channels} and {out_channels} channels do not divide into {groups} groups"
            )
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = per_axis("kernel_size", kernel_size, self._rank)
        self.stride = per_axis("stride", stride, self._rank)
        self.dilation = per_axis("dilation", dilation, self._rank)
        widths = padding_widths(padding, self.kernel_size, self.stride, self.dilation)
        self.padding = padding if isinstance(padding, str) else tuple(n for n, _ in widths)
        inputs = (in_channels // groups, *self.kernel_size)
        self.weight = uniform((out_channels, *inputs), math.prod(inputs), device, dtype)
        self.bias = uniform((out_channels,), math.prod(inputs), device, dtype) if bias else None

    def forward(self, input: Any) -> Any:
        geometry = self.stride, self.padding, self.dilation, self.groups
        return convolve(self._rank, input, self.weight, self.bias, *geometry)


class Conv1d(_Conv):
    """`F.conv1d` with a weight and a bias of its own."""

    _rank = 1


class Conv2d(_Conv):
    """`F.conv2d` with a weight and a bias of its own."""

    _rank = 2
