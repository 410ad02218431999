"""Choosing the back end that runs a graph."""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

from stillframe.ir.graph import Graph
from stillframe.ir.passes import simplify
from stillframe.ir.verifier import verify
from stillframe.kernels.array_backend import ArrayProgram
from stillframe.kernels.cuda import device as cuda
from stillframe.kernels.cuda.backend import CudaProgram
from stillframe.kernels.cuda.plan import Plan
from stillframe.kernels.executable import Executable
from stillframe.runtime import devices

BACKENDS = ("native", "array")

# Held while anything is compiled. A fork waits for it, or the child could never compile.
compiling = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=compiling.acquire,
        after_in_parent=compiling.release,
        after_in_child=compiling.release,
    )


def prepare(graph: Graph) -> Graph:
    graph = simplify(graph)
    verify(graph)
    return graph


def build(graph: Graph, backend: str, device: str) -> Executable:
    if backend == "native" and device == devices.CPU:
        from stillframe.kernels.cpu.backend import compile_graph  # LLVM takes a while to load

        with compiling:
            return compile_graph(graph)
    xp = devices.namespace(device)
    if device == devices.CPU:
        return ArrayProgram(graph, xp)
    program: Executable
    if backend == "native":
        program = devices.run_on(device, lambda xp: CudaProgram(graph, cuda.Device()))
    else:
        program = ArrayProgram(graph, xp)

    def run(xp: Any, *args: Any) -> tuple[Any, ...]:
        split = len(graph.inputs)  # of which those that hold Python's numbers are on the host
        return program(*map(xp.asarray, args[:split]), *args[split:])

    return functools.partial(devices.run_on, device, run)


def source(graph: Graph, device: str) -> str:
    """The code that the native back end generates: LLVM IR, or CUDA C."""
    if devices.parse(device) != devices.CPU:
        return Plan(graph).source
    from stillframe.kernels.cpu import backend, target

    return backend.render(graph, target.host())[0]


def matcher(arrays: Sequence[tuple[Any, Sequence[int], bool]]) -> Callable[..., bool]:
    """A fast test of arrays on the CPU, given each one's dtype, shape and whether it is written."""
    from stillframe.kernels.cpu import guards

    return guards.matcher(arrays)
