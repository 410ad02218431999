"""Importing the peers, set up to do their best."""

import functools
import importlib
import os
from typing import Any, NamedTuple

import numpy as np

import stillframe as sf
from stillframe import nn
from tools.bench.row import JAX, NUMBA, OURS, REDUCE_OVERHEAD, TORCH_COMPILE, Call, Settings


class Unavailable(Exception):
    """A system has no time in a row, for a reason that is no fault of the benchmark."""


def load(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise Unavailable(f"unavailable: needs {error.name or name}") from error


def load_jax(settings: Settings) -> Any:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the others need the GPU too
    jax = load("jax")
    jax.config.update("jax_platforms", settings.device)
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # the hand-over outlasts small work
    jax.config.update("jax_enable_x64", settings.dtype == "float64")
    if settings.on_gpu:
        jax.config.update("jax_default_matmul_precision", "highest")  # TF32 would fail the check
        try:
            jax.devices()
        except (RuntimeError, AssertionError) as error:  # the latter: it saw no GPU
            raise Unavailable("unavailable: needs JAX for CUDA") from error
    return jax


def compile_for(system: str, function: Any) -> Any:
    """`function` as one of PyTorch's columns runs it."""
    if system not in (TORCH_COMPILE, REDUCE_OVERHEAD):
        return function
    mode = "reduce-overhead" if system == REDUCE_OVERHEAD else None
    return load("torch").compile(function, dynamic=False, mode=mode)


def start_up(system: str, settings: Settings) -> None:
    """Leave a compiler with its one-off work behind it, by compiling a function of no row."""
    if system in (TORCH_COMPILE, REDUCE_OVERHEAD):
        load("torch").compiler.reset()  # rows share code objects, which have few variants each
    _compile_once(system, settings)


@functools.cache
def _compile_once(system: str, settings: Settings) -> None:
    def unrelated(x: Any) -> Any:
        return (x - 7).sum()

    x = np.ones(5, settings.dtype)
    if system == OURS:
        for argument in (x, stillframe(settings.device).tensor(x)):
            sf.to_static(unrelated)(argument)
    elif system == JAX:
        load_jax(settings).jit(unrelated)(x).block_until_ready()
    elif system == TORCH_COMPILE:
        compile_for(system, unrelated)(pytorch(settings.device).tensor(x))
    elif system == NUMBA:
        load("numba").njit(unrelated)(x)


def synchronised(system: str, call: Call) -> Call:
    """`call`, followed by a wait for the GPU. JAX may not even have launched its work yet."""
    if system == JAX:
        ready = load("jax").block_until_ready
        return lambda: ready(call())
    wait = load("cupy").cuda.runtime.deviceSynchronize

    def waiting() -> Any:
        output = call()
        wait()
        return output

    return waiting


class Library(NamedTuple):
    """What stillframe and PyTorch name differently, so that one model is written for both."""

    top: Any
    nn: Any
    Layer: Any
    tensor: Any
    device: str

    @property
    def F(self) -> Any:
        return self.nn.functional

    def model(self, build: Any, dtype: str) -> Any:
        """`build(library)`, with the same weights whichever library this is."""
        model = build(self).to(self.device, getattr(self.top, dtype))
        state = weights(build, dtype)
        model.load_state_dict({name: self.tensor(value) for name, value in state.items()})
        return model


def stillframe(device: str = "cpu") -> Library:
    return Library(sf, nn, nn.Layer, lambda array: sf.to_tensor(array, array.dtype, device), device)


@functools.cache
def pytorch(device: str = "cpu") -> Library:
    torch = load("torch")
    torch.manual_seed(0)
    if device == "cuda":
        if not torch.cuda.is_available():
            raise Unavailable("unavailable: needs PyTorch for CUDA")
        torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    tensor = functools.partial(torch.tensor, device=device)
    return Library(torch, torch.nn, torch.nn.Module, tensor, device)


def weights(build: Any, dtype: str) -> dict[str, Any]:
    sf.seed(0)
    state = build(stillframe()).to(getattr(sf, dtype)).state_dict()
    return {name: value.detach().numpy() for name, value in state.items()}
