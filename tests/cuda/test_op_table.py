"""The kernels of every row of the table of ops, and of its gradients, against NumPy."""

import numpy as np
import pytest

import stillframe as sf
from stillframe.kernels.array_backend import ArrayProgram
from stillframe.kernels.cpu import backend
from stillframe.kernels.cuda.plan import Plan
from stillframe.testing.comparison import assert_same
from tests.cuda import emulator, imitation
from tests.cuda.routing import on_the_gpu
from tests.ops.table import TABLE


def with_gradients(function, inputs):
    results = function(*inputs)
    results = results if isinstance(results, tuple | list) else [results]
    total = sum((each * each).sum() for each in results if each.dtype.kind == "f")
    if getattr(total, "requires_grad", False):
        total.backward()
    return [each.detach() for each in results]


@pytest.mark.parametrize(
    ("dtype", "strided"), [("float64", False), ("float32", True), ("float16", False)]
)
def test_every_row(cupy, dtype, strided, monkeypatch, python_runs):
    calls = []

    def on_numpy(graph):
        def run(*args):
            calls.append((graph, args, ArrayProgram(graph, np)(*args)))
            return calls[-1][-1]

        return run

    # All are traced before any is compiled, so that each compiler starts only once.
    monkeypatch.setattr(backend, "compile_graph", on_numpy)
    for row in TABLE.values():
        inputs = [sf.from_numpy(x) for x in row.inputs(dtype, strided)]
        for x in inputs:
            x.requires_grad = True
        with sf.translation_cache():
            sf.to_static(with_gradients, full_graph=True)(row.function, inputs)
    assert len(calls) == len(TABLE) and not python_runs
    if cupy.ndarray is imitation.ndarray:
        emulator.load(*(Plan(graph).source for graph, _, _ in calls))
    for name, (graph, args, expected) in zip(TABLE, calls):
        assert_same(on_the_gpu(graph)(*args), expected, name)
