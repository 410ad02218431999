"""The most that the machine does in a second: of FLOPs in a matrix product, or bytes in a copy."""

import functools
from collections.abc import Set
from typing import Any

from tools.bench import measure
from tools.bench.groups.functions import normal, setups_of
from tools.bench.row import CUPY, JAX, NUMPY, OURS, TORCH_EAGER, Result, Row, Settings

_LEAST_ON_GPU = 1 << 30  # bytes, beside which a launch and a wait take no time


def add_rate(result: Result, systems: Set[str], rounds: int, settings: Settings) -> None:
    if result.row.flops:
        best = _product(JAX in systems, rounds, settings)
    elif result.row.moved_bytes:
        # A copy of the row's own size gets the same help from the CPU's caches.
        best = _copy(max(result.row.moved_bytes, _LEAST_ON_GPU * settings.on_gpu), rounds, settings)
    else:
        return
    result.problems += (f"in the {best.row.name}, {text}" for text in best.problems)
    if best.per_call:
        result.peak_rate = (best.row.flops or best.row.moved_bytes) / min(best.per_call.values())


@functools.cache
def _product(with_jax: bool, rounds: int, settings: Settings) -> Result:
    def form(_: Any) -> Any:
        return lambda a, b: a @ b

    side = 8192 if settings.on_gpu else 1536
    inputs = normal((side, side), (side, side))
    setups = setups_of(settings, inputs, tensors=form, arrays=form, jax=form)
    row = Row("peak product", "", setups, checked_calls=1, flops=2 * side**3)
    return measure.run(row, [OURS, TORCH_EAGER, NUMPY, CUPY, *[JAX] * with_jax], rounds, settings)


def _copy(moved_bytes: int, rounds: int, settings: Settings) -> Result:
    def form(_: Any) -> Any:
        def copy(target: Any, source: Any) -> Any:
            target[:] = source
            return target

        return copy

    shape = (moved_bytes // 2 // settings.itemsize,)
    setups = setups_of(settings, normal(shape, shape), tensors=form, arrays=form, jax=form)
    row = Row("peak copy", "", setups, checked_calls=1, moved_bytes=moved_bytes)
    return measure.run(row, (OURS, TORCH_EAGER, NUMPY, CUPY), rounds, settings)
