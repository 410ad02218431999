"""A call that does almost nothing, so that its time is all overhead."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import stillframe as sf
from tools.bench.peers import load_jax, load_torch
from tools.bench.row import JAX, OURS, TORCH_COMPILE, TORCH_EAGER, Call, Row


def work(x: Any, y: Any) -> Any:
    return x * y + 1


def _inputs() -> list[Any]:
    rng = np.random.default_rng(0)
    return [rng.standard_normal((3, 4), np.float32) for _ in range(2)]


def _ours(tensors: bool) -> Call:
    return partial(sf.to_static(work), *(sf.to_tensor(x) if tensors else x for x in _inputs()))


def _jax() -> Call:
    jax = load_jax()
    jax.clear_caches()
    # With asynchronous dispatch off, the result is ready when the call returns.
    return partial(jax.jit(work), *map(jax.device_put, _inputs()))


def _torch(compiled: bool) -> Call:
    torch = load_torch()
    return partial(torch.compile(work) if compiled else work, *map(torch.tensor, _inputs()))


def row(name: str, tensors: bool) -> Row:
    """The peers always get their own array type, which is their best case."""
    setups: dict[str, Callable[[], Call]] = {
        OURS: partial(_ours, tensors),
        JAX: _jax,
        TORCH_COMPILE: partial(_torch, compiled=True),
        TORCH_EAGER: partial(_torch, compiled=False),
    }
    return Row(name, f"x * y + 1 on 12 elements, in {'Tensors' if tensors else 'arrays'}", setups)
