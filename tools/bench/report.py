"""The results, as Markdown."""

import os
import platform
import statistics
from collections.abc import Iterator, Mapping, Sequence
from importlib import metadata

from tools.bench.row import JAX, NUMBA, OURS, SYSTEMS, TORCH_COMPILE, Group, Result, Settings


def heading(settings: Settings) -> str:
    versions = []
    for name in ("numpy", "llvmlite", "numba", "jax", "torch"):
        try:
            versions.append(f"{name} {metadata.version(name)}")
        except metadata.PackageNotFoundError:
            versions.append(f"no {name}")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    machine = f"{platform.machine()}, {cores} cores, Python {platform.python_version()}"
    sizes = f"{settings.work:g}x the usual work{', odd sizes' * settings.odd}, {settings.dtype}"
    return f"{', '.join([machine, *versions])}; {sizes}"


def render(group: Group, results: Sequence[Result]) -> str:
    systems = [s for s in SYSTEMS if any(s in r.first_call or s in r.absent for r in results)]
    compilers = [s for s in systems if s in (OURS, JAX, TORCH_COMPILE, NUMBA)]
    speedups = [each for each in group.speedups if each.by_row(results)]
    per_call = [
        [*_cells(each, each.per_call, systems), *(_ratio(s.of(each.per_call)) for s in speedups)]
        for each in results
    ]
    first_call = [_cells(each, each.first_call, compilers) for each in results]
    problems = [f"PROBLEM in {each.row.name}: {text}" for each in results for text in each.problems]
    return "\n\n".join(
        [
            f"### {group.name}",
            _table(["Time per call", *systems, *(each.title for each in speedups)], per_call),
            _table(["First call", *compilers], first_call),
            "\n".join(f"- {line}" for line in _summary(group, results, compilers)),
            "\n".join(problems) or "All results agree.",
        ]
    )


def _summary(group: Group, results: Sequence[Result], compilers: list[str]) -> Iterator[str]:
    for speedup in group.speedups:
        if ratios := speedup.by_row(results):
            mean, worst = statistics.geometric_mean(ratios.values()), min(ratios.values())
            name = next(name for name, ratio in ratios.items() if ratio == worst)
            yield (
                f"{speedup.title}: geometric mean {_ratio(mean)} over {len(ratios)} rows,"
                f" worst {_ratio(worst)} ({name})"
            )
    for system in compilers:
        if times := [each.first_call[system] for each in results if system in each.first_call]:
            yield f"median first call of {system}: {duration(statistics.median(times))}"
    yield from group.notes({each.row.name: each for each in results if not each.absent})


def _cells(result: Result, seconds: Mapping[str, float], systems: list[str]) -> list[str]:
    times = (duration(seconds[s]) if s in seconds else result.absent.get(s, "-") for s in systems)
    return [result.row.name, *times]


def duration(seconds: float) -> str:
    for unit, size in (("us", 1e-6), ("ms", 1e-3)):
        if seconds < 999.5 * size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds:.3g} s"


def _ratio(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"


def _table(header: list[str], body: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *body)]
    lines = [header, ["-" * width for width in widths], *body]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
