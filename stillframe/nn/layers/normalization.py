"""Normalising layers. Weights start at one and biases at zero."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import stillframe.nn.functional as F
from stillframe.nn.functional.normalization import as_shape
from stillframe.nn.layer import Layer
from stillframe.nn.layers.weights import constant
from stillframe.runtime.factories import ones, zeros


class _BatchNorm(Layer):
    _ranks: tuple[int, ...]
    running_mean: Any
    running_var: Any
    num_batches_tracked: Any

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        """With no `momentum`, the running statistics are the mean over all batches so far."""
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        self.weight = constant((num_features,), 1, device, dtype) if affine else None
        self.bias = constant((num_features,), 0, device, dtype) if affine else None
        for name, start in {
            "running_mean": zeros(num_features, dtype, device=device),
            "running_var": ones(num_features, dtype, device=device),
            "num_batches_tracked": zeros((), np.int64, device=device),
        }.items():
            self.register_buffer(name, start if track_running_stats else None)

    def forward(self, input: Any) -> Any:
        if input.ndim not in self._ranks or input.shape[1] != self.num_features:
            raise ValueError(
                f"{type(self).__name__} takes {' or '.join(map(str, self._ranks))} axes with "
                f"{self.num_features} channels on axis 1, not shape {input.shape}"
            )
        mean, variance, momentum = self.running_mean, self.running_var, self.momentum
        updates = self.training and self.track_running_stats
        if self.training and not updates:
            mean = variance = None
        if updates and momentum is None:
            momentum = 1 / (self.num_batches_tracked + 1).astype(
                np.promote_types(mean.dtype, np.float32)
            )
        from_batch = self.training or mean is None
        result = F.batch_norm(
            input, mean, variance, self.weight, self.bias, from_batch, momentum, self.eps
        )
        if updates:
            self.num_batches_tracked[...] += 1
        return result


class BatchNorm1d(_BatchNorm):
    """For (N, C) and (N, C, L)."""

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """For (N, C, H, W)."""

    _ranks = (4,)


class LayerNorm(Layer):
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        self.normalized_shape = shape = as_shape(normalized_shape)
        self.eps, self.elementwise_affine = eps, elementwise_affine
        self.weight = constant(shape, 1, device, dtype) if elementwise_affine else None
        self.bias = constant(shape, 0, device, dtype) if elementwise_affine and bias else None

    def forward(self, input: Any) -> Any:
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(Layer):
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        self.normalized_shape = shape = as_shape(normalized_shape)
        self.eps, self.elementwise_affine = eps, elementwise_affine
        self.weight = constant(shape, 1, device, dtype) if elementwise_affine else None

    def forward(self, input: Any) -> Any:
        return F.rms_norm(input, self.normalized_shape, self.weight, self.eps)


class GroupNorm(Layer):
    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        self.num_groups, self.num_channels = num_groups, num_channels
        self.eps, self.affine = eps, affine
        self.weight = constant((num_channels,), 1, device, dtype) if affine else None
        self.bias = constant((num_channels,), 0, device, dtype) if affine else None

    def forward(self, input: Any) -> Any:
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)
