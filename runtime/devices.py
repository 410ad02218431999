"""Devices: "cpu" is NumPy's memory, and "cuda:N" is CuPy's."""

import contextlib
import functools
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
    return f"cuda:{int(device.partition(':')[2] or 0)}"


def namespace(device: str) -> Any:
    """The array module that serves a device."""
    if device == CPU:
        return np
    try:
        return importlib.import_module("cupy")
    except ImportError as error:
        raise RuntimeError(
            f"the device {device!r} needs CuPy: pip install cupy-cuda13x[ctk], or for a driver "
            "that stops at CUDA 12, cupy-cuda12x[ctk]"
        ) from error


def is_cupy_array(value: object) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and issubclass(type(value), cupy.ndarray)


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or is_cupy_array(value)


def device_of(array: Any) -> str:
    return (
        CPU if type(array) is np.ndarray or not is_cupy_array(array) else f"cuda:{array.device.id}"
    )


def current() -> str:
    return f"cuda:{namespace('cuda').cuda.runtime.getDevice()}"


def array_module(*arrays: Any) -> Any:
    return namespace("cuda") if any(map(is_cupy_array, arrays)) else np


def numpy_twin(function: Any) -> Any:
    """NumPy's function of the same name, if this is one of CuPy's."""
    cupy = sys.modules.get("cupy")
    return None if cupy is None else _twins(cupy).get(id(function))


@functools.lru_cache(1)
def _twins(cupy: Any) -> dict[int, Any]:
    twins: dict[int, Any] = {id(cupy.get_array_module): array_module}
    for theirs, ours in (
        (cupy, np),
        (cupy.linalg, np.linalg),
        (cupy.fft, np.fft),
        (cupy.ufunc, np.ufunc),
    ):
        for name, value in vars(theirs).items():
            if callable(value) and name[0] != "_" and vars(ours).get(name, value) is not value:
                twins[id(value)] = vars(ours)[name]
    return twins


@functools.cache
def _number_of(cupy: Any, device: str) -> int:
    number = int(device.removeprefix("cuda:"))
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        raise RuntimeError(f"{device} needs an NVIDIA GPU and its driver: {error}") from error
    if number >= count:
        raise RuntimeError(f"there is no {device}: this machine has {count} GPUs")
    return number


def using(device: str) -> Any:
    """A context in which `device` is current. CuPy puts every result there, whatever it reads."""
    if device == CPU:
        return contextlib.nullcontext()
    cupy = namespace(device)
    return cupy.cuda.Device(_number_of(cupy, device))


def run_on(device: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call `function(xp, ...)` with `device` current."""
    if device == CPU:
        return function(np, *args, **kwargs)
    with using(device):
        return function(namespace(device), *args, **kwargs)


def copy(array: Any, order: Any = "C") -> Any:
    if type(array) is np.ndarray:
        return array.copy(order)
    return run_on(device_of(array), lambda xp: array.copy(order))


def move(array: Any, device: str) -> Any:
    if device_of(array) == device:
        return array
    return array.get() if device == CPU else run_on(device, lambda xp: xp.array(array))
