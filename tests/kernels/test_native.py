"""Native code: what fuses, the edges of matrix tiles, and work that is split among threads."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import stillframe as sf
import stillframe.nn.functional as F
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


def steps_of(function, *arguments):
    (graph,) = sf.explain(function, *arguments).graphs
    steps = schedule(graph, lambda node: True).steps
    return [each for step in steps for each in getattr(step, "steps", [step])]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("columns", [49, 65, 80, 196, 208])
def test_panels_of_two_widths(columns, dtype):
    a, b = whole_numbers(70, 600, dtype=dtype), whole_numbers(600, columns, dtype=dtype)
    for right in (b, np.asfortranarray(b)):
        with sf.translation_cache():
            product = sf.to_static(lambda a, b: a @ b, full_graph=True)(a, right)
        np.testing.assert_array_equal(product, a @ b, strict=True)


@pytest.mark.parametrize(
    ("shape", "filters", "options"),
    [
        ((5, 7, 13, 11), (19, 7, 3, 3), {"padding": 1}),
        ((1, 70, 40, 33), (65, 70, 3, 3), {}),
        ((3, 31, 29), (16, 3, 5, 3), {"stride": 2, "dilation": (1, 2)}),
        ((2, 12, 19, 9), (26, 6, 3, 2), {"groups": 2}),
    ],
)
def test_convolutions_read_their_windows_in_place(shape, filters, options):
    def both_ways(x, weight):
        x, weight = (sf.to_tensor(each, requires_grad=True) for each in (x, weight))
        y = F.conv2d(x, weight, **options)
        (y * y).sum().backward()
        return y.detach(), x.grad, weight.grad

    arguments = whole_numbers(*shape), whole_numbers(*filters)
    assert any(getattr(step, "offsets", None) for step in steps_of(both_ways, *arguments))
    compiled = sf.to_static(both_ways, full_graph=True)
    for found, expected in zip(compiled(*arguments), both_ways(*arguments)):
        np.testing.assert_array_equal(found.numpy(), expected.numpy(), strict=True)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((1024, 50), 0),
        ((17, 65, 33), (0, 1)),
        ((1, 9, 5, 30, 31), (1, 3, 4)),
        ((400, 7, 9), (0, 2)),
    ],
)
def test_reductions_over_leading_axes_take_two_stages(shape, axes):
    def totals(x):
        return (x * 2).sum(axes), x.max(axes, keepdims=True)

    x = whole_numbers(*shape)
    assert len(steps_of(totals, x)) == 4
    compiled = sf.to_static(totals, full_graph=True)
    for each in (x, x[:-1].copy() if len(x) > 1 else x, np.asfortranarray(x)):
        assert same(totals(each), compiled(each)) is None


@pytest.mark.parametrize("width", [1, 3, 8, 37])
def test_scattered_rows_keep_their_order(width):
    def scatter(x, y, at, rows):
        x[at] = rows
        np.add.at(y, at, rows)

    at, rows = np.array([3, 0, 3, -1, 4, 3]), whole_numbers(6, width)
    eager, native = ([np.ones((5, width)), np.ones((5, width))] for _ in range(2))
    scatter(*eager, at, rows)
    sf.to_static(scatter, full_graph=True)(*native, at, rows)
    np.testing.assert_array_equal(native, eager)


def test_masks_with_empty_and_full_blocks():
    compiled = sf.to_static(lambda mask: np.flatnonzero(mask), full_graph=True)
    for size in (0, 1, 63, 64, 65, 128, 1000):
        for mask in (np.arange(size) % 200 > 130, np.ones(size, bool), np.arange(size) == size - 1):
            np.testing.assert_array_equal(compiled(mask), np.flatnonzero(mask))


def test_temporaries_of_several_sizes_share_the_arena():
    def shrinking(x):
        for _ in range(4):
            x = np.concatenate([x[::2], x[1::4]]) if len(x) > 2000 else np.concatenate([x, x, x])
        return x.sum()

    x = whole_numbers(2400)
    (graph,) = sf.explain(shrinking, x).graphs
    assert sum(schedule(graph, lambda node: True).slots) < 8 * (1800 + 5400 + 4050 + 100)
    assert sf.to_static(shrinking, full_graph=True)(x) == shrinking(x)


def pulls(x, y):
    gap = x - y[:, None]
    weight = gap * gap + 1
    x += 1
    return (gap * weight).sum(1), weight.sum(1), weight.max(1), gap


def test_sums_along_rows_join_the_loop_that_feeds_them():
    folds = [step.folded for step in steps_of(pulls, whole_numbers(70), whole_numbers(50))]
    assert max(folds) == 2
    compiled = sf.to_static(pulls, full_graph=True)
    for columns, rows in [(70, 50), (3001, 1000), (33, 2), (5, 9)]:
        x, y = whole_numbers(columns), whole_numbers(rows)
        written = x.copy()
        assert same((pulls(x, y), x), (compiled(written, y), written)) is None


def test_a_loop_turns_its_weights_over_once():
    def recur(h, w):
        for _ in range(40):
            h = np.sign(h @ w.T)
        return h

    h, w = whole_numbers(6, 20), whole_numbers(20, 20)
    (loop,) = (step for step in steps_of(recur, h, w) if getattr(step, "blocks", ()))
    assert [step.operands[1].strides for step in loop.blocks[0] if hasattr(step, "offsets")] == [
        (20, 1)
    ]
    np.testing.assert_array_equal(sf.to_static(recur, full_graph=True)(h, w), recur(h, w))
