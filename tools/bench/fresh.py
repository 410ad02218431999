"""Figures that need a process of their own: first calls, and the peak memory of a training step."""

import ctypes
import gc
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.bench import measure, peers
from tools.bench.groups import GROUPS, training
from tools.bench.row import JAX, OURS, TORCH_EAGER, WARM, Call, Result, Settings

_STEPS = 3


def add_figures(result: Result, settings: Settings) -> None:
    def ask(figure: str, system: str, column: str = "", **environment: str) -> None:
        if system not in result.per_call:
            return
        question = json.dumps([figure, result.row.name, system, settings])
        command = [sys.executable, "-m", __name__, question]
        child = subprocess.run(
            command, env=os.environ | environment, capture_output=True, text=True
        )
        if child.returncode:
            result.problems.append(f"{system} failed in a fresh process: {child.stderr[-300:]}")
        else:
            getattr(result, figure)[column or system] = float(child.stdout.split()[-1])

    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        for column in (OURS, WARM):  # the first fills the cache that the second finds
            ask("first_call", OURS, column, STILLFRAME_CACHE_DIR=folder)
    ask("first_call", JAX, JAX_ENABLE_COMPILATION_CACHE="false")
    if result.row.trains and platform.libc_ver()[0] == "glibc":
        for system in (OURS, TORCH_EAGER):
            # With a fixed threshold a freed array leaves the process at once.
            ask("peak_bytes", system, MALLOC_MMAP_THRESHOLD_="65536")


def _setup(name: str, system: str, settings: Settings) -> Call:
    (row,) = (r for group in GROUPS if group.core for r in group.rows(settings) if r.name == name)
    return row.setups[system]()


def _first_call(name: str, system: str, settings: Settings) -> float:
    measure.warm_allocator()
    peers.start_up(system, settings)
    return measure.once(_setup(name, system, settings))[0]


def _peak_bytes(name: str, system: str, settings: Settings) -> float:
    """All that training adds to a process: the model, its optimizer, a step, and compiled code."""

    def train(step: Call) -> Call:
        for _ in range(_STEPS):
            step()
        return step

    training.BATCHES = 1  # a data set is no part of a step
    train(_setup(name, system, settings._replace(work=0)))  # the least model loads what is lazy
    _release()
    before = _status("RssAnon")
    step = train(_setup(name, system, settings))
    _release()
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak of building and compiling
    train(step)
    return _status("VmHWM") - _status("RssFile") - _status("RssShmem") - before


def _release() -> None:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def _status(name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])


if __name__ == "__main__":
    figure, name, system, fields = json.loads(sys.argv[1])
    print((_first_call if figure == "first_call" else _peak_bytes)(name, system, Settings(*fields)))
