"""Native code: what fuses, the edges of matrix tiles, and work that is split among threads."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import stillframe as sf
from stillframe.kernels.scheduling import schedule
from tests.conformance.compare import same


def whole_numbers(*shape, dtype=np.float64):
    """Their sums are exact in any order."""
    return np.random.default_rng(sum(shape)).integers(-4, 5, shape).astype(dtype)


@pytest.mark.parametrize(
    ("function", "most"),
    [
        (lambda x: np.tanh(x * 2 + 1) * np.exp(-x), 1),
        (lambda x: (x[1:-1] + x[:-2] + x[2:]) / 3, 1),
        (lambda x: np.where(x > 0, x, x[0]).astype(np.float32), 1),
        (lambda x: ((x - 1) ** 2).sum(), 1),
        (lambda x: np.maximum(x @ x + x[0], 0), 2),
        (lambda x: (e := np.exp(x - x.max(1, keepdims=True))) / e.sum(1, keepdims=True), 4),
    ],
)
def test_passes_over_memory(function, most):
    (graph,) = sf.explain(function, whole_numbers(64, 64)).graphs
    assert len(schedule(graph, lambda node: True).steps) <= most


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "function", [lambda a, b: a @ b.T, lambda a, b: a @ b.T.copy(), lambda a, b: a.T @ a]
)
def test_matrix_products_at_the_edges_of_tiles(function, dtype):
    sizes = [(0, 3, 4), (3, 0, 4), (1, 1, 1), (1, 9, 17), (17, 9, 1), (8, 16, 32)]
    sizes += [(n, n + 301 * (n % 2), 2 * n + 1) for n in (2, 3, 5, 6, 7, 13, 16, 31, 33, 130)]
    compiled = sf.to_static(function, full_graph=True)
    for group in (sizes[:6], sizes[6:]):
        with sf.translation_cache():
            for rows, inner, columns in group:
                a, b = (whole_numbers(n, inner, dtype=dtype) for n in (rows, columns))
                np.testing.assert_array_equal(compiled(a, b), function(a, b), strict=True)


def large_work(x, y):
    y += x * 2
    return x.sum(), y.sum(axis=0), y.max(axis=1), x.T @ y, y[::-1] - x


def test_large_work_from_several_threads_at_once():
    compiled = sf.to_static(large_work, full_graph=True)

    def difference(seed):
        x, y = whole_numbers(2003, 257) + seed, whole_numbers(2003, 257)[::-1].copy()
        written = y.copy()
        return same((large_work(x, y), y), (compiled(x, written), written))

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(difference, range(6))) == [None] * 6


@pytest.mark.parametrize("position", [0, -1])
def test_faults_are_noticed_in_any_part_of_large_work(position):
    x, i = np.ones(2_000_003), np.zeros(2_000_003, np.int64)
    x[position], i[position] = 0, len(x)
    with pytest.warns(RuntimeWarning, match="divide by zero"):
        sf.to_static(lambda x: 1 / x, full_graph=True)(x)
    with pytest.raises(IndexError, match="out of bounds"):
        sf.to_static(lambda x, i: x[i] + 1, full_graph=True)(x, i)


def normalised(x, shift):
    x += shift
    centred = x - x.mean(-1, keepdims=True)
    y = centred / np.sqrt((centred**2).mean(-1, keepdims=True) + 1)
    powers = np.exp(y - y.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True), y[::-1] + y


def test_rows_go_through_several_reductions_in_one_pass():
    (graph,) = sf.explain(normalised, whole_numbers(900, 300), whole_numbers(300)).graphs
    program = schedule(graph, lambda node: True)
    assert len(program.steps) == 2 and len(program.slots) == 1
    compiled = sf.to_static(normalised, full_graph=True)
    for shape in [(900, 300), (1001, 300), (13, 5000), (77, 3), (11, 30, 129), (17, 31, 129)]:
        x, shift = whole_numbers(*shape), whole_numbers(*shape[1:])
        written = x.copy()
        assert same((normalised(x, shift), x), (compiled(written, shift), written)) is None
