"""The standard layers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import stillframe.nn.functional as F
from stillframe.nn.layer import Layer, members_of
from stillframe.nn.parameter import Parameter
from stillframe.random import rand


class Linear(Layer):
    """`x @ weight.T + bias`. Both start uniform within 1 / sqrt(in_features) of zero."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        if in_features < 0 or out_features < 0:
            raise ValueError(f"Linear({in_features}, {out_features}): a size is negative")
        self.in_features, self.out_features = in_features, out_features
        bound = 1 / math.sqrt(in_features) if in_features else 0.0

        def uniform(*shape: int) -> Parameter:
            samples = rand(shape, np.float32 if dtype is None else dtype, device=device)
            return Parameter((2 * samples - 1) * bound)

        self.weight = uniform(out_features, in_features)
        self.bias = uniform(out_features) if bias else None

    def forward(self, input: Any) -> Any:
        return F.linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}"


class Sequential(Layer):
    """Applies layers, or plain functions, one after another. Their names are their positions."""

    def __init__(self, *layers: Callable[[Any], Any]) -> None:
        for layer in layers:
            if not callable(layer) or isinstance(layer, type):
                raise TypeError(f"Sequential takes layers as separate arguments, not {layer!r}")
        self._layers = layers

    def forward(self, input: Any) -> Any:
        for layer in self._layers:
            input = layer(input)
        return input

    def _members(self) -> Iterator[tuple[str, Layer | Parameter]]:
        others = [(name, value) for name, value in vars(self).items() if name != "_layers"]
        return members_of([*enumerate(self._layers), *others])

    def __getitem__(self, index: int | slice) -> Any:
        return Sequential(*self._layers[index]) if isinstance(index, slice) else self._layers[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._layers)

    def __len__(self) -> int:
        return len(self._layers)


class Flatten(Layer):
    """Merges the axes from `start_axis` to `end_axis`, both included."""

    def __init__(self, start_axis: int = 1, end_axis: int = -1) -> None:
        self.start_axis, self.end_axis = start_axis, end_axis

    def forward(self, input: Any) -> Any:
        shape, rank, start, end = input.shape, input.ndim, self.start_axis, self.end_axis
        if not (-rank <= start < rank and -rank <= end < rank and start % rank <= end % rank):
            raise ValueError(f"cannot flatten axes {start} to {end} of shape {shape}")
        start, stop = start % rank, end % rank + 1
        merged = 1  # spelled out, because -1 is ambiguous for an empty batch
        for size in shape[start:stop]:
            merged = merged * size
        return np.reshape(input, (*shape[:start], merged, *shape[stop:]))

    def extra_repr(self) -> str:
        return f"start_axis={self.start_axis}, end_axis={self.end_axis}"


class ReLU(Layer):
    def forward(self, input: Any) -> Any:
        return F.relu(input)


class Sigmoid(Layer):
    def forward(self, input: Any) -> Any:
        return F.sigmoid(input)


class Tanh(Layer):
    def forward(self, input: Any) -> Any:
        return F.tanh(input)
