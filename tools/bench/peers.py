"""Importing the peers, set up to do their best."""

import functools
import importlib
from typing import Any, NamedTuple

import stillframe as sf
from stillframe import nn


class Unavailable(Exception):
    """A peer has no time in a row, for a reason that is no fault of the benchmark."""


def load(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise Unavailable("not installed") from error


def load_jax(dtype: str) -> Any:
    jax = load("jax")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # the hand-over outlasts small work
    jax.config.update("jax_enable_x64", dtype == "float64")
    return jax


def torch_compile(function: Any) -> Any:
    torch = load("torch")
    torch.compiler.reset()  # rows share code objects, and each has a limited number of variants
    return torch.compile(function, dynamic=False)


class Library(NamedTuple):
    """What stillframe and PyTorch name differently, so that one model is written for both."""

    top: Any
    nn: Any
    Layer: Any
    tensor: Any

    @property
    def F(self) -> Any:
        return self.nn.functional

    def model(self, build: Any, dtype: str) -> Any:
        """`build(library)`, with the same weights whichever library this is."""
        model = build(self).to(getattr(self.top, dtype))
        state = weights(build, dtype)
        model.load_state_dict({name: self.tensor(value) for name, value in state.items()})
        return model


def stillframe() -> Library:
    return Library(sf, nn, nn.Layer, lambda array: sf.to_tensor(array, array.dtype))


@functools.cache
def pytorch() -> Library:
    torch = load("torch")
    torch.manual_seed(0)
    return Library(torch, torch.nn, torch.nn.Module, torch.tensor)


def weights(build: Any, dtype: str) -> dict[str, Any]:
    sf.seed(0)
    state = build(stillframe()).to(getattr(sf, dtype)).state_dict()
    return {name: value.detach().numpy() for name, value in state.items()}
