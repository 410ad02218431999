"""Matching a call against the saved arguments, and putting outputs into the saved result."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stillframe.runtime import devices
from stillframe.runtime.tensor import Tensor
from stillframe.tracer.exporting import Slot


class Given(NamedTuple):
    label: str
    value: Any
    array: NDArray[Any]


def collect(saved: tuple[Any, ...], args: tuple[Any, ...]) -> list[Given]:
    """The arrays among `args`, in the order of the graph's inputs."""
    if len(args) != len(saved):
        raise TypeError(f"the program takes {len(saved)} arguments, but got {len(args)}")
    found: dict[int, Given] = {}
    _match(saved, args, "args", found)
    return [found[at] for at in range(len(found))]


def _match(saved: Any, value: Any, label: str, found: dict[int, Given]) -> None:
    if type(saved) is Slot:
        found[saved.position] = Given(label, value, _array(label, value))
    elif type(saved) is dict:
        if not isinstance(value, dict) or value.keys() != saved.keys():
            raise TypeError(f"{label} must be a dict with the keys {list(saved)}")
        for key, item in saved.items():
            _match(item, value[key], f"{label}[{key!r}]", found)
    elif type(saved) in (tuple, list):
        if not isinstance(value, tuple | list) or len(value) != len(saved):
            raise TypeError(f"{label} must be a {type(saved).__name__} of {len(saved)} items")
        for at, item in enumerate(saved):
            _match(item, value[at], f"{label}[{at}]", found)
    elif type(value) is not type(saved) or repr(value) != repr(saved):  # NaN and -0.0 count too
        raise ValueError(f"{label} was saved as the constant {saved!r}, but it is {value!r:.60}")


def _array(label: str, value: Any) -> NDArray[Any]:
    data = value._real("a loaded program") if isinstance(value, Tensor) else value
    if type(data) not in (np.ndarray, np.memmap) and not isinstance(value, Tensor):
        raise TypeError(f"{label} must be a Tensor or an array, but it is a {type(value).__name__}")
    return np.asarray(devices.move(data, devices.CPU))


def fill(saved: Any, outputs: Sequence[NDArray[Any]]) -> Any:
    if type(saved) is Slot:
        array = outputs[saved.position]
        if saved.kind in ("scalar", "number"):
            return array[()] if saved.kind == "scalar" else array.item()
        return Tensor(array) if saved.kind == "tensor" else array
    if type(saved) is dict:
        return {key: fill(item, outputs) for key, item in saved.items()}
    if type(saved) in (tuple, list):
        return type(saved)(fill(item, outputs) for item in saved)
    return saved
