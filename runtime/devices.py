"""Devices: "cpu" is NumPy's memory, and "cuda:N" is CuPy's."""

import importlib
import re
import sys
from typing import Any

import numpy as np

CPU = "cpu"


def parse(device: str | None) -> str:
    if device is None or device == CPU:
        return CPU
    if not isinstance(device, str) or not re.fullmatch(r"cuda(:\d+)?", device):
        raise ValueError(f'unknown device {device!r}: use "cpu", "cuda" or "cuda:N"')
    return "cuda:0" if device == "cuda" else device


def namespace(device: str) -> Any:
    """The array module that serves a device."""
    if device == CPU:
        return np
    try:
        return importlib.import_module("cupy")
    except ImportError as error:
        raise RuntimeError(
            f"the device {device!r} needs CuPy: pip install cupy-cuda12x (or cupy-cuda13x)"
        ) from error


def is_array(value: object) -> bool:
    cupy = sys.modules.get("cupy")
    return isinstance(value, np.ndarray) or (cupy is not None and isinstance(value, cupy.ndarray))


def device_of(array: Any) -> str:
    return CPU if isinstance(array, np.ndarray) else f"cuda:{array.device.id}"


def run_on(device: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call `function(xp, ...)` with `device` current."""
    if device == CPU:
        return function(np, *args, **kwargs)
    cupy = namespace(device)
    with cupy.cuda.Device(int(device.removeprefix("cuda:"))):
        return function(cupy, *args, **kwargs)


def move(array: Any, device: str) -> Any:
    if device_of(array) == device:
        return array
    return array.get() if device == CPU else run_on(device, lambda xp: xp.array(array))
