"""The CUDA kernels against NumPy: on the emulator, and with `--cuda` on a GPU too."""

import numpy as np
import pytest

import stillframe as sf
from stillframe.ir.op import OPS
from tests.conformance.compare import same
from tests.tracer import test_captured_flow, test_loops
from tools.bench import groups
from tools.bench.programs import PROGRAMS
from tools.bench.row import OUR_EAGER, OURS, Settings


def check(function, make_arguments, calls=1):
    compiled = sf.to_static(function, full_graph=True)
    for _ in range(calls):
        expected, actual = make_arguments(), make_arguments()
        with np.errstate(all="ignore"):  # a GPU reports no floating-point errors
            assert same((function(*expected), expected), (compiled(*actual), actual)) is None


@pytest.mark.parametrize(
    "dtype", "bool int8 uint8 int32 int64 uint64 float16 float32 float64".split()
)
def test_every_scalar_form(gpu, dtype, python_runs):
    pool = [0, 1, 2, 3, 7, 100] + [-1, -4] * (dtype[0] in "if")
    pool += [0.5, -0.25, np.inf, np.nan] * (dtype[0] == "f")
    x, y = (each.ravel() for each in np.meshgrid(*[np.array(pool, dtype)] * 2))
    ufuncs = []
    for op in OPS.values():
        if getattr(op, "ufunc", None) and op.has_form_for([x.dtype] * op.ufunc.nin):
            ufuncs += [op.ufunc] * any(
                t.startswith(x.dtype.char * op.ufunc.nin + "-") for t in op.ufunc.types
            )
    assert len(ufuncs) > 15

    def apply(x, y):
        casts = (
            [np.where(x < 9, abs(x), 0).astype(to) for to in "?bifed"] if dtype != "bool" else []
        )
        return [ufunc(*(x, y)[: ufunc.nin]) for ufunc in ufuncs], [
            np.isfinite(each) for each in casts
        ]

    check(apply, lambda: (x.copy(), y.copy()))
    assert not python_runs


@pytest.mark.parametrize("shape", [(3, 5), (70, 130), (2, 9000), (5000, 3), (0, 4), (4, 3, 33)])
@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
def test_reductions(gpu, shape, dtype):
    def fold(x):
        extremes = (x.max(0), x.min(-1), x.argmax(), (x > 3).any(1)) if x.size else ()
        return x.sum(), x.sum(0), x.sum(-1), x[::-1].sum((0, -1)), extremes

    check(fold, lambda: (np.random.default_rng(0).integers(-4, 5, shape).astype(dtype),))


def test_gather_scatter_and_moving_complex_numbers(gpu):
    def shuffle(x, small, z, at):
        np.add.at(x, at, x[at] * 2)
        np.add.at(small, at, 1)
        z[1:] = z[:-1] * 2
        z[0] = 1j
        x[at[:2]] = 5
        return x[:, at], z.astype(np.complex64)[at]

    check(
        shuffle,
        lambda: (
            np.arange(16.0).reshape(4, 4),
            np.zeros(4, "i1"),
            np.arange(4) + 2j,
            np.array([1, 3, 1, -1]),
        ),
    )


@pytest.mark.parametrize("dtype", "bool int8 uint16 int64 float16 float32".split())
def test_sums_into_repeated_positions(gpu, dtype, python_runs):
    def count(x, at, terms):
        np.add.at(x, at, terms)

    at = np.arange(900) % 6
    check(count, lambda: (np.zeros(7, dtype), at, (at % 3 - 1).astype(dtype)))
    assert not python_runs


def test_the_last_write_to_a_position_stays(gpu, python_runs):
    def put(x, y, z, at, values):
        x[at] = values
        y[at % 3, at // 3] = values[..., 0]
        z[at[at > 2]] = values[at > 2]

    at = np.random.default_rng(0).integers(0, 9, (30, 30))
    values = np.arange(1800.0).reshape(30, 30, 2)
    check(put, lambda: (np.zeros((10, 2)), np.zeros((3, 3)), np.zeros((9, 2)), at, values))
    assert not python_runs


def test_scatter_with_free_sizes(gpu, python_runs):
    def put(x, at):
        x[at] = x[: len(at)] * 2 + 1

    compiled = sf.to_static(put, full_graph=True)
    for size in (4, 6, 9, 20):
        x, at = np.arange(size * (size + 3.0)).reshape(size, -1), np.arange(size - 1) // 2
        expected = x.copy()
        put(expected, at), compiled(x, at)
        assert x.tolist() == expected.tolist()
    assert not python_runs


@pytest.mark.parametrize("size", [7, 150])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_products(gpu, size, dtype):
    x = np.random.default_rng(0).integers(-2, 3, (2, size, size)).astype(dtype)
    check(lambda x: (x @ x[0].T + 1, x[0] @ x[1, 0]), lambda: (x,))


@pytest.mark.parametrize("name", PROGRAMS)
def test_benchmark_programs(gpu, name, python_runs):
    check(PROGRAMS[name].function, lambda: PROGRAMS[name].arguments(scale=0.12))
    assert not python_runs


@pytest.mark.parametrize("replays", ["0", "1"])
@pytest.mark.parametrize(
    "function", [test_loops.masks, test_loops.previous_value, test_loops.library_calls]
)
def test_loops_with_moving_memory(gpu, function, replays, monkeypatch, python_runs):
    monkeypatch.setenv("STILLFRAME_CUDA_GRAPHS", replays)
    check(function, test_loops.grid, calls=2)
    assert not python_runs


@pytest.mark.parametrize("function", test_captured_flow.CASES[:4] + test_captured_flow.CASES[-5:])
def test_gradients_of_control_flow(gpu, function, python_runs):
    test_captured_flow.test_gradients(function, "native", True, python_runs)


@pytest.mark.parametrize("replays", ["0", "1"])
def test_a_bad_index_touches_nothing(gpu, replays, monkeypatch):
    monkeypatch.setenv("STILLFRAME_CUDA_GRAPHS", replays)

    @sf.to_static(full_graph=True)
    def put(x, at):
        x[at] = x[at] + 1

    x = sf.zeros(3)
    with pytest.raises(IndexError):
        put(x, sf.to_tensor([0, 2**40]))
    put(x, sf.to_tensor([0, 2]))
    assert x.tolist() == [1, 0, 1]


MODELS = {
    f"{group.name}/{row.name}": row
    for group in groups.GROUPS
    if group.name in ("overhead", "memory", "compute")
    for row in group.rows(Settings(work=0.01))
}


@pytest.mark.parametrize("name", MODELS)
def test_benchmark_models(gpu, name, python_runs):
    eager, compiled = (MODELS[name].setups[form]() for form in (OUR_EAGER, OURS))
    for _ in range(2):
        results = (each if isinstance(each, tuple) else [each] for each in (compiled(), eager()))
        for found, expected in zip(*results, strict=True):
            np.testing.assert_allclose(found.numpy(), expected.numpy(), rtol=1e-4, atol=1e-4)
    assert not python_runs
