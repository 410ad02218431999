"""Layers that hold other layers. The names of those are their positions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

from stillframe.nn.layer import Layer, members_of
from stillframe.nn.parameter import Parameter


class _Sequence(Layer):
    _layers: tuple[Any, ...] = ()

    def _check(self, layer: Any) -> None:
        if not isinstance(layer, Layer):
            raise TypeError(f"{type(self).__name__} holds layers, not {layer!r}")

    def extend(self, layers: Iterable[Any]) -> Self:
        layers = tuple(layers)
        for layer in layers:
            self._check(layer)
        self._layers += layers
        return self

    def append(self, layer: Any) -> Self:
        return self.extend([layer])

    def _members(self) -> Iterator[tuple[str, Layer | Parameter]]:
        others = [(name, value) for name, value in vars(self).items() if name != "_layers"]
        return members_of([*enumerate(self._layers), *others])

    def __setitem__(self, index: int, layer: Any) -> None:
        self._check(layer)
        layers = list(self._layers)
        layers[index] = layer
        self._layers = tuple(layers)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._layers)

    def __len__(self) -> int:
        return len(self._layers)


class LayerList(_Sequence):
    """A list of layers."""

    def __init__(self, layers: Iterable[Layer] = ()) -> None:
        self.extend(layers)

    def __getitem__(self, index: int | slice) -> Any:
        return LayerList(self._layers[index]) if isinstance(index, slice) else self._layers[index]


class Sequential(_Sequence):
    """Applies layers, or plain functions, one after another."""

    def __init__(self, *layers: Callable[[Any], Any]) -> None:
        self.extend(layers)

    def _check(self, layer: Any) -> None:
        if not callable(layer) or isinstance(layer, type):
            raise TypeError(f"Sequential takes layers as separate arguments, not {layer!r}")

    def forward(self, input: Any) -> Any:
        for layer in self._layers:
            input = layer(input)
        return input

    def __getitem__(self, index: int | slice) -> Any:
        return Sequential(*self._layers[index]) if isinstance(index, slice) else self._layers[index]
