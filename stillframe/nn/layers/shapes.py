"""Layers that reshape their input, or leave it as it is."""

from typing import Any

import stillframe.nn.functional as F
from stillframe.nn.layer import Layer


class Flatten(Layer):
    """Merges the axes from `start_axis` to `end_axis`, both included."""

    def __init__(self, start_axis: int = 1, end_axis: int = -1) -> None:
        self.start_axis = start_axis
        self.end_axis = end_axis

    def forward(self, input: Any) -> Any:
        return F.flatten(input, self.start_axis, self.end_axis)


class Identity(Layer):
    """Stands in for a layer that is left out, and so ignores its constructor's arguments."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def forward(self, input: Any) -> Any:
        return input
