"""The results, as Markdown."""

import contextlib
import os
import platform
import re
import statistics
import subprocess
from collections.abc import Callable, Iterator, Sequence
from importlib import metadata
from pathlib import Path

from stillframe.kernels.cpu.target import host
from tools.bench.peers import load
from tools.bench.row import (
    JAX,
    NUMBA,
    OURS,
    PEERS,
    SYSTEMS,
    TORCH_COMPILE,
    TORCH_EAGER,
    WARM,
    Group,
    Result,
    Settings,
    Speedup,
)

_FIRST_CALLS = [Speedup(form, (JAX,), "first_call") for form in (OURS, WARM)]
_MEMORY = Speedup(OURS, (TORCH_EAGER,), "peak_bytes")


def _processor() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        if platform.system() == "Darwin":
            command = ["sysctl", "-n", "machdep.cpu.brand_string"]
            return subprocess.check_output(command, text=True).strip()
    return platform.processor() or "an unnamed CPU"


def _gpu() -> str:
    cupy = load("cupy")
    name = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    replays = os.environ.get("STILLFRAME_CUDA_GRAPHS", "0")
    return f"{name}, cupy {cupy.__version__}, STILLFRAME_CUDA_GRAPHS={replays}"


def heading(settings: Settings) -> str:
    versions = []
    for name in ("numpy", "llvmlite", "numba", "jax", "torch", "transformers"):
        try:
            versions.append(f"{name} {metadata.version(name)}")
        except metadata.PackageNotFoundError:
            versions.append(f"no {name}")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    machine = f"{_processor()} ({platform.machine()}, {host().cpu}), {cores} cores"
    if settings.on_gpu:
        machine += f", {_gpu()}"
    machine += f", Python {platform.python_version()}"
    sizes = f"{settings.work:g}x the usual work{', odd sizes' * settings.odd}, {settings.dtype}"
    return f"{', '.join([machine, *versions])}; {sizes}"


def render(group: Group, results: Sequence[Result]) -> str:
    compilers = (OURS, WARM, JAX, TORCH_COMPILE, NUMBA)
    parts = [
        f"### {group.name}",
        _comparison("Time per call", results, "per_call", SYSTEMS, group.speedups),
        _comparison("First call", results, "first_call", compilers, _FIRST_CALLS),
    ]
    if weighed := [each for each in results if each.peak_bytes]:
        systems = (OURS, TORCH_EAGER)
        parts.append(_comparison("Peak memory", weighed, "peak_bytes", systems, [_MEMORY], _size))
    if rated := [each for each in results if each.peak_rate]:
        header = ["Share of the peak", "work", "peak", OURS, "fastest peer"]
        parts.append(_table(header, [_shares(each) for each in rated]))
    if summary := "\n".join(f"- {line}" for line in _summary(group, results, compilers)):
        parts.append(summary)
    problems = [f"PROBLEM in {each.row.name}: {text}" for each in results for text in each.problems]
    verdict = "All results agree." if any(each.per_call for each in results) else "Nothing ran."
    return "\n\n".join([*parts, "\n".join(problems) or verdict])


def _comparison(
    title: str,
    results: Sequence[Result],
    figure: str,
    systems: Sequence[str],
    speedups: Sequence[Speedup],
    show: Callable[[float], str] | None = None,
) -> str:
    cells = [
        each.absent | {s: (show or duration)(value) for s, value in getattr(each, figure).items()}
        for each in results
    ]
    systems = [system for system in systems if any(system in each for each in cells)]
    speedups = [each for each in speedups if each.by_row(results)]
    body = [
        [
            each.row.name,
            *(texts.get(s, "-") for s in systems),
            *(_ratio(s.of(each)) for s in speedups),
        ]
        for each, texts in zip(results, cells)
    ]
    return _table([title, *systems, *(each.title for each in speedups)], body)


def _shares(result: Result) -> list[str]:
    row, rate, seconds = result.row, result.peak_rate, result.per_call
    work, unit = (row.flops, "GFLOP") if row.flops else (row.moved_bytes, "GB")
    times = seconds[OURS], min((seconds[peer] for peer in PEERS if peer in seconds), default=0)
    shares = (f"{work / time / rate:.0%}" if time else "-" for time in times)
    return [row.name, f"{work / 1e9:.3g} {unit}", f"{rate / 1e9:,.1f} {unit}/s", *shares]


def _summary(group: Group, results: Sequence[Result], compilers: Sequence[str]) -> Iterator[str]:
    subjects = {"per_call": "", "first_call": "first call, ", "peak_bytes": "peak memory, "}
    for speedup in (*group.speedups, *_FIRST_CALLS, _MEMORY):
        if ratios := speedup.by_row(results):
            mean, worst = statistics.geometric_mean(ratios.values()), min(ratios.values())
            name = next(name for name, ratio in ratios.items() if ratio == worst)
            yield (
                f"{subjects[speedup.figure]}{speedup.title}: geometric mean {_ratio(mean)}"
                f" over {len(ratios)} rows, worst {_ratio(worst)} ({name})"
            )
    for system in compilers:
        if times := [each.first_call[system] for each in results if system in each.first_call]:
            yield f"median first call of {system}: {duration(statistics.median(times))}"
    yield from group.notes({each.row.name: each for each in results if not each.absent})


def _size(count: float) -> str:
    return f"{count / 1e6:.1f} MB"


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
