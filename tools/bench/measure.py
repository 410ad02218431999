"""Checking and timing one row."""

import contextlib
import itertools
import statistics
import time
from collections.abc import Container, Iterator
from typing import Any

import numpy as np

import stillframe as sf
from tools.bench.peers import Unavailable, start_up, synchronised
from tools.bench.row import OURS, Call, Result, Row, Settings, Writing

ROUND_SECONDS = 0.1
SETTLE_SECONDS = 0.12  # OpenBLAS keeps a core busy for 0.1 s after a call
TOLERANCES = {32: 2e-5, 64: 1e-9}  # by the bits of a float, relative to an array's largest value


def warm_allocator() -> None:
    """Once malloc has freed a large block it reuses such blocks, instead of faulting in pages."""
    np.ones(30 << 20, np.uint8)


def run(row: Row, systems: Container[str], rounds: int, settings: Settings) -> Result:
    result = Result(row)
    calls: dict[str, Call] = {}
    outputs: dict[str, list[Any]] = {}
    setups = {system: setup for system, setup in row.setups.items() if system in systems}
    for system in setups:
        with contextlib.suppress(Exception):  # it will fail again below, where that is reported
            start_up(system, settings)
    with sf.translation_cache() as cache:
        for system, setup in setups.items():
            try:
                call = synchronised(system, setup()) if settings.on_gpu else setup()
                seconds, first = once(call)
                arrays = list(_arrays(first))
                for _ in range(row.checked_calls - 1):
                    arrays += _arrays(call())
                calls[system], outputs[system], result.first_call[system] = call, arrays, seconds
            except Unavailable as reason:
                result.absent[system] = str(reason)
            except Exception as error:  # torch.compile needs a C++ compiler, for one
                result.absent[system] = "failed"
                result.problems.append(f"{system} failed: {error!r:.300}")
        if OURS not in outputs:
            return result
        result.problems += _disagreements(row, outputs)
        translations = cache.translate_count
        result.per_call = _time(calls, rounds)
        if len(cache.graph_breaks) != row.breaks:
            found = "\n".join(map(str, cache.graph_breaks))
            result.problems.append(f"expected {row.breaks} graph breaks, and found:\n{found}")
        if not translations:
            result.problems.append("nothing was compiled")
        if row.settles and cache.translate_count != translations:
            result.problems.append("the function was translated again while it was timed")
    return result


def _arrays(value: Any) -> Iterator[Any]:
    """Copies, since a later call may overwrite what this one returned."""
    if isinstance(value, tuple | list):
        for item in value:
            yield from _arrays(item)
    elif hasattr(value, "detach"):
        yield value.detach().to("cpu").numpy().copy()
    elif value is not None:
        yield np.array(value.get() if hasattr(value, "get") else value).copy()  # CuPy has `get`


def _disagreements(row: Row, outputs: dict[str, list[Any]]) -> Iterator[str]:
    if len(outputs) == 1:
        yield "nothing ran that the result could be checked against"
    for system, theirs in outputs.items():
        if len(theirs) != len(outputs[OURS]):
            yield f"{system} gives {len(theirs)} arrays, and {OURS} {len(outputs[OURS])}"
        elif system != OURS:
            differences = (_difference(row, *pair) for pair in zip(outputs[OURS], theirs))
            if difference := next(filter(None, differences), None):
                yield f"{OURS} and {system} differ: {difference}"


def _difference(row: Row, ours: Any, theirs: Any) -> str | None:
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        return f"{ours.dtype}{ours.shape} against {theirs.dtype}{theirs.shape}"
    if ours.dtype.kind not in "fc":
        return None if np.array_equal(ours, theirs) else f"in {np.sum(ours != theirs)} elements"
    tolerance = row.tolerance or TOLERANCES[np.finfo(ours.dtype).bits]
    if row.digest:
        ours, theirs = row.digest(ours), row.digest(theirs)
    gap, largest = (np.abs(each).max(initial=0) for each in (ours - theirs, theirs))
    return None if gap <= tolerance * largest else f"by {gap:.1e} in values up to {largest:.1e}"


def _time(calls: dict[str, Call], rounds: int) -> dict[str, float]:
    """The systems take turns, so that a slow spell of the machine falls on all of them."""
    samples: dict[str, list[float]] = {system: [] for system in calls}
    for _ in range(rounds):
        for system, call in calls.items():
            count = max(1, round(ROUND_SECONDS / _settle(call)))
            samples[system].append(_repeatedly(call, count) / count)
    return {system: statistics.median(times) for system, times in samples.items()}


def _settle(call: Call) -> float:
    """Run until the last system's threads have stopped spinning. Returns a rough time per call."""
    start, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < SETTLE_SECONDS or not count:
        call()
        count += 1
    return elapsed / count


def once(call: Call) -> tuple[float, Any]:
    ready = call.prepare() if isinstance(call, Writing) else call
    start = time.perf_counter()
    output = ready()
    return time.perf_counter() - start, output


def _repeatedly(call: Call, count: int) -> float:
    if isinstance(call, Writing):
        return sum(once(call)[0] for _ in range(count))
    start = time.perf_counter()
    for _ in itertools.repeat(None, count):
        call()
    return time.perf_counter() - start
