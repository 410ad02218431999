"""Choosing the back end that runs a graph."""

import functools

from stillframe.ir.graph import Graph
from stillframe.ir.passes import simplify
from stillframe.ir.verifier import verify
from stillframe.kernels.array_backend import ArrayProgram
from stillframe.kernels.executable import Executable
from stillframe.runtime import devices

BACKENDS = ("native", "array")


def prepare(graph: Graph) -> Graph:
    graph = simplify(graph)
    verify(graph)
    return graph


def build(graph: Graph, backend: str, device: str) -> Executable:
    if backend == "native" and device == devices.CPU:
        from stillframe.kernels.cpu.backend import compile_graph  # LLVM takes a while to load

        return compile_graph(graph)
    program = ArrayProgram(graph, devices.namespace(device))
    if device == devices.CPU:
        return program
    return functools.partial(devices.run_on, device, lambda xp, *args: program(*args))


def source(graph: Graph, device: str) -> str:
    """The code that the native back end generates."""
    if device != devices.CPU:
        raise ValueError(f'kernels are generated only for "cpu", not for {device!r}')
    from stillframe.kernels.cpu import backend, target

    return backend.render(graph, target.host())[0]
