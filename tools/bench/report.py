"""The results, as Markdown tables."""

import os
import platform
from collections.abc import Mapping, Sequence
from importlib import metadata

from tools.bench.measure import Result
from tools.bench.row import OURS, PEERS

SYSTEMS = (OURS, *PEERS)


def render(results: Sequence[Result]) -> str:
    per_call = [[*_cells(each, each.per_call), _speedup(each)] for each in results]
    first_call = [_cells(each, each.first_call) for each in results]
    problems = [f"PROBLEM in {each.row.name}: {text}" for each in results for text in each.problems]
    compared = any(len(each.per_call) > 1 for each in results)
    verdict = "All results agree." if compared else "No peer ran, so no result was checked."
    return "\n\n".join(
        [
            _environment(),
            _table(["Time per call", *SYSTEMS, "fastest peer / ours"], per_call),
            _table(["First call", *SYSTEMS], first_call),
            "\n".join(problems) or verdict,
        ]
    )


def _environment() -> str:
    versions = []
    for name in ("numpy", "llvmlite", "jax", "torch"):
        try:
            versions.append(f"{name} {metadata.version(name)}")
        except metadata.PackageNotFoundError:
            versions.append(f"no {name}")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    machine = f"{platform.machine()}, {cores} cores, Python {platform.python_version()}"
    return ", ".join([machine, *versions])


def _cells(result: Result, seconds: Mapping[str, float]) -> list[str]:
    times = (
        _duration(seconds[system]) if system in seconds else result.absent.get(system, "-")
        for system in SYSTEMS
    )
    return [result.row.name, *times]


def _duration(seconds: float) -> str:
    for unit, size in (("us", 1e-6), ("ms", 1e-3)):
        if seconds < 999.5 * size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds:.3g} s"


def _speedup(result: Result) -> str:
    peers = [seconds for system, seconds in result.per_call.items() if system != OURS]
    return f"{min(peers) / result.per_call[OURS]:.2f}x" if peers else "-"


def _table(header: list[str], body: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *body)]
    lines = [header, ["-" * width for width in widths], *body]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
