"""Checking and timing one row."""

import itertools
import statistics
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import stillframe as sf
from tools.bench.peers import MissingPeer
from tools.bench.row import OURS, Call, Row

ROUND_SECONDS = 0.1
SETTLE_SECONDS = 0.03


@dataclass
class Result:
    row: Row
    first_call: dict[str, float] = field(default_factory=dict)
    per_call: dict[str, float] = field(default_factory=dict)  # the median over the rounds
    absent: dict[str, str] = field(default_factory=dict)  # why a peer has no time
    problems: list[str] = field(default_factory=list)


def warm_allocator() -> None:
    """Once malloc has freed a large block it reuses such blocks, instead of faulting in pages."""
    np.ones(30 << 20, np.uint8)


def run(row: Row, rounds: int) -> Result:
    result = Result(row)
    calls: dict[str, Call] = {}
    outputs: dict[str, Any] = {}
    with sf.translation_cache() as cache:
        for system, setup in row.setups.items():
            try:
                call = setup()
                start = time.perf_counter()
                first = call()
                result.first_call[system] = time.perf_counter() - start
                later = [_to_numpy(call()) for _ in range(row.checked_calls - 1)]
                calls[system], outputs[system] = call, np.stack([_to_numpy(first), *later])
            except MissingPeer:
                result.absent[system] = "not installed"
            except Exception as error:  # torch.compile needs a C++ compiler, for one
                if system == OURS:
                    raise
                result.absent[system] = "failed"
                result.problems.append(f"{system} failed: {error!r:.300}")
        result.problems += _disagreements(outputs, row.tolerance)
        translations = cache.translate_count
        result.per_call = _time(calls, rounds)
        result.problems += [f"graph break: {each}" for each in cache.graph_breaks]
        if not translations:
            result.problems.append("nothing was compiled")
        if cache.translate_count != translations:
            result.problems.append("the function was translated again while it was timed")
    return result


def _to_numpy(value: Any) -> Any:
    return np.array(value.detach().numpy() if hasattr(value, "detach") else value)


def _disagreements(outputs: dict[str, Any], tolerance: float) -> list[str]:
    ours, found = outputs[OURS], []
    for system, theirs in outputs.items():
        if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
            found.append(
                f"{system} gives {theirs.dtype}{theirs.shape}, and {OURS} {ours.dtype}{ours.shape}"
            )
        elif not np.allclose(ours, theirs, rtol=tolerance, atol=tolerance):
            found.append(f"{system} and {OURS} differ by {np.abs(ours - theirs).max():.1e}")
    return found


def _time(calls: dict[str, Call], rounds: int) -> dict[str, float]:
    """The systems take turns, so that a slow spell of the machine falls on all of them."""
    samples: dict[str, list[float]] = {system: [] for system in calls}
    for _ in range(rounds):
        for system, call in calls.items():
            count = max(3, round(ROUND_SECONDS / _settle(call)))
            start = time.perf_counter()
            for _ in itertools.repeat(None, count):
                call()
            samples[system].append((time.perf_counter() - start) / count)
    return {system: statistics.median(times) for system, times in samples.items()}


def _settle(call: Call) -> float:
    """Run until the last system's threads have stopped spinning. Returns a rough time per call."""
    start, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < SETTLE_SECONDS or not count:
        call()
        count += 1
    return elapsed / count
