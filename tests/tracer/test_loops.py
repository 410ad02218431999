"""Long loops stay loops, with no marker, and keep Python's meaning."""

import itertools
import math
import os
import signal
import threading
import tracemalloc
import types

import numpy as np
import pytest

import stillframe as sf
from tests.tracer.parity import BACKENDS, assert_parity, count_ops
from tools.bench.programs import PROGRAMS

N = 80


def grid():
    rng = np.random.default_rng(0)
    return rng.random((N, N)), rng.random(N), rng.integers(N, size=N)


ROLLED, UNROLLED = [], []


def rolled(function):
    ROLLED.append(function)
    return function


def unrolled(function):
    UNROLLED.append(function)
    return function


@rolled
def sum_that_may_be_empty(a, v, k):
    for i in range(N):
        total = 0.0
        for j in range(i):
            total += a[i, j] * v[j]
        v[i] = (v[i] - total) / N + total / 7
    return total


@rolled
def int_that_becomes_a_float(a, v, k):
    for i in range(N):
        total = 0
        for j in range(i + 1, N):
            total += 0.5 * j
        v[i] = total * 2
    return total, i


@rolled
def divmod_of_the_index(a, v, k):
    narrow = v.astype(np.float32)
    for i in range(N):
        q, r = divmod(i - 7, 3)
        scaled = narrow * r * divmod(2.5, i + 1)[1] * np.real(0.5 * q)
        v[i] = scaled.max()
    return scaled, q, r


@unrolled
def rounding_to_digits(a, v, k):
    for i in range(N):
        v[i] = round(i * 0.005, 2)


@rolled
def steps_that_move(a, v, k):
    for i in range(1, N):
        v[i * i :: i] += 1
        a[i, ::-i] = v[::i] * 2
        a[0, i] = a[i::i, 3 : 70 : i + 1].sum()


@rolled
def membership_and_quantifiers(a, v, k):
    for i in range(N):
        v[i] = (k[i] in (1, 2, 30.0)) + 2 * (i not in [3, 5]) + 4 * any(a[i, :i] > 0.97)
        a[i, 0] = all(a[i, :i] > 0.1)


@unrolled
def write_to_what_is_a_view_in_one_pass(a, v, k):
    for i in range(N):
        a[i:, i:].reshape(-1)[0] += 1
        np.ascontiguousarray(a[:, : i + 1])[0, 0] += 1


@rolled
def read_of_what_is_a_view_in_one_pass(a, v, k):
    for i in range(N):
        a[i, 0] = a[i:, i:].ravel().argmax() + a[i:, i:].reshape(-1)[-1]


@rolled
def float32_total(a, v, k):
    small, total = v.astype(np.float32), 0.1
    for x in small:
        total = total * x + x
    return total


@rolled
def python_numbers(a, v, k):
    count, time, flag, z = 0, 0.0, False, 1j
    for i in range(3, 5 * N, 4):
        count += i // 3 - i % 7 + (i << 2) + (-1) ** i + (i > 50)
        time += math.sin(i) / 3 + abs(-i) ** 0.5 + int(time) % 3 + round(i / 4)
        flag ^= i % 3 == 0
        z = z * 0.5 + i
        v[i % N] = time
    return count, time, flag, z


@rolled
def branches_on_the_index(a, v, k):
    for i in range(N):
        if i % 3 == 0:
            continue
        if i > 5 and not i & 1:
            a[i] = a[i - 6]
        elif i == 7:
            v[:] = 0
        else:
            v[i] += 1 if i < 20 else 2.5
        if i * i > 3000:
            break
    return i


@rolled
def clamped_and_wrapped_slices(a, v, k):
    total = v[0]
    for i in range(-N - 5, N + 5):
        total = total + v[i : i + 7].sum() + v[i::-3].sum() + v[:i:2].sum() + len(v[i:])
    return total


@rolled
def negative_indices(a, v, k):
    for i in reversed(range(N)):
        v[i - 1] += v[i - N] + a[k[i] - N, -i]


@rolled
def overlapping_assignments(a, v, k):
    for i in range(1, N):
        v[1:i] = v[: i - 1]
        v[:i] += v[:i][::-1] * 0.1
        a[i] = a[:, i]
        a[i, k] = a[i]


@rolled
def rows_are_views(a, v, k):
    for at, (row, x) in enumerate(zip(a, v), 1):
        row *= x / at
    for row in reversed(a):
        row[0] = v[0]
        v += row / N


@rolled
def row_swap(a, v, k):
    for i in range(N):
        kept = a[i].copy()
        a[i] = a[k[i]]
        a[k[i]] = kept
        v[i], v[k[i]] = v[k[i]], v[i]


@rolled
def swapped_arguments(a, v, k):
    u = a[0]
    for _ in range(N + 1):
        u[1:] = v[:-1] * 0.9
        u, v = v, u
    return u, v


@rolled
def rotated_locals(a, v, k):
    old, now, new = v.copy(), v * 2, np.zeros(N)
    for _ in range(N):
        new[1:] = now[:-1] - 0.5 * old[1:]
        old, now, new = now, new, old
    return old, now, new


@rolled
def previous_value(a, v, k):
    previous = v
    for i in range(N):
        previous, v = v, 0.5 * (v + previous) + a[i]
    return previous, v


@rolled
def result_is_an_argument(a, v, k):
    best = other = v
    for i in range(N):
        if i > N + k[0].item() * 0 - 1:
            best = best + 1
        if i == 9:
            other = best * 2
    return best, other


@rolled
def state_in_containers(a, v, k):
    box, table, pair, listed = types.SimpleNamespace(v=v, n=0), {"v": v}, (v, 0.0), [v, v * 2]

    def bump():
        nonlocal cell
        cell = cell * 0.5 + box.v

    cell = v
    for row in a:
        box.v, box.n = box.v * 0.5 + row, box.n + 1
        table["v"] = table["v"] - row
        pair = pair[0] + 1, pair[1] + row[0]
        listed = [listed[1] * 0.5, listed[0] + row]
        bump()
    return box.v, box.n, table, pair, listed, cell


@rolled
def first_set_inside(a, v, k):
    last = None
    for i in range(N):
        newest = a[i] * 2
        last = newest.sum()
    return newest, last, i


@rolled
def bounds_from_data(a, v, k):
    for i in range(N):
        for j in range(k[i], k[i - 1]):
            a[i, j] += v[j]
        v[i] = v[k[i] : k[i - 1]].sum()


@rolled
def extremes_of_scalars(a, v, k):
    best = 0
    for i in range(N):
        k[i] = max(0, k[i] - 40, k[i - 1] - 9) + 1
        best = max(best, min(v[i], 0.9))
    return best


@rolled
def histogram_by_hand(a, v, k):
    for x in v:
        k[int(x * 10)] += 1


@rolled
def library_calls(a, v, k):
    for i in range(1, N):
        v[:i] = np.sort(v[:i] * a[i, :i])
        k[i] = np.argmax(a[i, i:]) + np.argmin(a[:i, 0])
        a[i, :3] = np.linalg.solve(a[:3, :3] + 3 * np.eye(3), a[i, :3])
        a[i, i:] = np.cumsum(a[i, i:]) / N


@rolled
def shrinking_products(a, v, k):
    for i in range(N):
        a[i:, i:] -= a[i:, :i] @ a[:i, i:] / N**2


@rolled
def masks(a, v, k):
    for i in range(N):
        chosen = a > v[i]
        a[chosen] = a[chosen] * 0.99
        v[i] = a[chosen].sum() + len(a[chosen])


@rolled
def complex_numbers(a, v, k):
    z = v + 1j * a[0]
    for i in range(N):
        z = np.conj(z) * np.exp(1j * a[i]) / (1 + abs(z) * 1j) + z.imag - z[i] ** 2 / 9
        z.real[i] = (z @ z).real / N**2
    return z, z.sum()


@rolled
def counted_by_hand(a, v, k):
    i, time = 0, 0.0
    while time < 20:
        v[i % N] += time
        i, time = i + 1, time + 0.1
    return i, time


@rolled
def protected(a, v, k):
    for i in range(N):
        try:
            with sf.no_grad():
                v[i] += a[i, i]
        finally:
            k[i] = i


@rolled
def index_tuples(a, v, k):
    for i, j in itertools.product(range(1, N), range(N - 1, 3, -2)):
        a[i, j] += a[i - 1, j] * j / N
    for i, j, m in np.ndindex((N, 3, 2)):
        v[i] = v[i] / 2 + j - m


@rolled
def complex_from_parts(a, v, k):
    for i in range(N):
        v[i] = abs(complex(i / 3, v[i]) * 1j + 1)


@rolled
def read_only_after_the_first_pass(a, v, k):
    kept = v.copy()
    for i in range(N):
        if i:
            v[i] += total  # noqa: F821
        total = kept[i] * 2  # noqa: F841


@rolled
def written_inside_an_arm(a, v, k):
    for i in range(N):
        if i % 3:
            for j in range(i):
                a[i, j] += v[j]


@rolled
def swaps_until_it_breaks(a, v, k):
    u = v * 2
    for i in range(N):
        u[1:] = v[:-1] * 0.9
        u, v = v, u
        if i * i > 900:
            break
    return u, v


@rolled
def enormous_step(a, v, k):
    for i in range(N):
        v[i] += v[i :: 2**63 - 1].sum() + v[i :: -(2**63)].sum()


@rolled
def grid_of_numpy_sizes(a, v, k):
    for i in range(N):
        v[i] += np.mgrid[0 : np.int64(3), 0:2][0].sum()


@rolled
def nest_of_short_loops(a, v, k):
    for i in range(3):
        for j in range(3):
            for m in range(3):
                for p in range(3):
                    for q in range(3):
                        a[i + j, m + p] += v[q] * a[j, p] / 9


@unrolled
def appends(a, v, k):
    rows = []
    for i in range(N):
        rows.append(a[i] * i)
    return rows


@unrolled
def indexes_a_list(a, v, k):
    weights = [0.5 * i for i in range(N)]
    for i in range(N):
        v[i] *= weights[i]


@unrolled
def grows(a, v, k):
    for i in range(N):
        v = np.concatenate([v, a[i, :1]])
    return v


@unrolled
def keeps_a_view(a, v, k):
    previous = a[0]
    for row in a:
        row += previous / N
        previous = row
    return previous


@unrolled
def short_count_indexes_a_list(a, v, k):
    count = 0
    for i in range(30):
        v[i] += 1
        count += 1
    return list(range(40))[count]


@pytest.mark.parametrize("function", ROLLED, ids=lambda f: f.__name__)
def test_rolled(function, python_runs):
    (graph,) = assert_parity(function, grid)
    assert count_ops(graph, "loop") and count_ops(graph) < 10 * N
    assert not python_runs


@pytest.mark.parametrize("function", UNROLLED, ids=lambda f: f.__name__)
def test_unrolled(function):
    (graph,) = assert_parity(function, grid)
    assert not count_ops(graph, "loop")


@pytest.mark.parametrize("name", PROGRAMS)
def test_benchmark_program(name, python_runs):
    assert_parity(PROGRAMS[name].function, lambda: PROGRAMS[name].arguments(scale=0.2))
    assert not python_runs


def wide_ints(a, v, k):
    product = 1
    for i in range(1, N):
        product *= i
        v[i] = product
    return product


def divides_by_zero(a, v, k):
    try:
        for i in range(N):
            v[i] = 1 / (i - 50)
    except ZeroDivisionError:
        return i


def runs_off_the_end(a, v, k):
    try:
        for i in range(N):
            v[i] = a[i, 2 * i]
    except IndexError as error:
        return str(error)


def broadcasts_a_slice_of_one(a, v, k):
    for i in range(N):
        a[i, :2] += v[i : i + 2]


def overflows_a_float(a, v, k):
    x = 2.0
    for i in range(N):
        x = x * x
        v[i] = x
    return x


def leaves_a_domain(a, v, k):
    try:
        for i in range(N):
            v[i] = math.sqrt(40 - i)
    except ValueError:
        return i


def spans_more_than_64_bits(a, v, k):
    bounds = k * 0 + 2**62
    for i in range(N):
        for _ in range(-bounds[i], bounds[i], 2**61):
            v[i] += 1


def allocates_2_to_the_64_elements(a, v, k):
    sides = k * 0 + 2**32
    try:
        for i in range(N):
            square = np.zeros((sides[i], sides[i]))
            square[k[i], k] = 1
            v[i] = square[1, 1]
    except ValueError:
        return i


@pytest.mark.parametrize(
    "function",
    [
        wide_ints,
        divides_by_zero,
        runs_off_the_end,
        broadcasts_a_slice_of_one,
        overflows_a_float,
        leaves_a_domain,
        spans_more_than_64_bits,
        allocates_2_to_the_64_elements,
    ],
)
def test_what_native_code_cannot_do_is_done_by_python(function):
    assert_parity(function, grid)


def test_a_grid_takes_numpy_sizes():
    assert_parity(lambda n: np.mgrid[0:n, 1 : n**2], lambda: (np.int64(3),))


@pytest.mark.parametrize("dividend", [0, complex(np.inf, 0), 1, 1j])
def test_complex_division_by_zero_warns_as_numpy_does(dividend):
    assert_parity(lambda x, y: x / y, lambda: (np.full(3, dividend, complex), np.zeros(3, complex)))


def stencil(u, steps):
    for _ in range(steps):
        u[1:-1] = 0.5 * (u[2:] + u[:-2])


def test_the_graph_does_not_grow_with_the_count():
    def size(steps):
        with sf.translation_cache() as cache:
            sf.to_static(stencil)(np.ones(8), steps)
        return count_ops(cache.graphs[0])

    assert size(100) == size(100_000)


def test_a_changing_count_has_one_general_translation():
    compiled = sf.to_static(stencil, full_graph=True)
    with sf.translation_cache() as cache:
        for steps in (30, 40, 1, 2, 17, 1000):
            actual, expected = np.arange(9.0) ** 2, np.arange(9.0) ** 2
            compiled(actual, steps)
            stencil(expected, steps)
            np.testing.assert_array_equal(actual, expected)
    assert cache.translate_count == 2


@pytest.mark.parametrize("count", [0, 1, 2, 5])
def test_a_loop_with_few_passes_returns_its_arguments(count):
    def shift(a, b, steps):
        total = 0
        for _ in range(steps):
            a, b, total = b, a + b, total + a[0]
        return a, b, total

    assert_parity(shift, lambda: (np.ones(3), np.arange(3.0), np.int64(count)))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_pass_does_not_copy_the_array(backend):
    @sf.to_static(backend=backend, full_graph=True)
    def shuffle(a, steps):
        for i in range(steps):
            kept = a[i].copy()
            if i % 2:
                a[i] = a[-i]
            a[-i] = kept

    # Were it copied, this would move 800 GB.
    shuffle(np.zeros((4_000_000, 2)), 12_000)


def test_a_pass_allocates_nothing():
    @sf.to_static(full_graph=True)
    def relax(u, steps):
        for _ in range(steps):
            u = 0.5 * (np.roll(u, 1) + u)
        return u

    u = np.ones(10_000)
    relax(u, 200)
    tracemalloc.start()
    relax(u, 200)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * u.nbytes


def test_ctrl_c_stops_a_native_loop():
    compiled, u = sf.to_static(stencil, full_graph=True), np.ones(64)
    compiled(u, 20), compiled(u, 21)
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        compiled(u, 10**15)


def test_a_loop_that_breaks_on_every_pass_is_left_to_python():
    def count_large(v):
        count = 0
        for i in range(len(v)):
            if v[i] > 0.5:
                count += 1
        return count

    v = np.random.default_rng(0).random(5000)
    with sf.translation_cache() as cache:
        assert sf.to_static(count_large)(v) == count_large(v)
    assert cache.hit_count < 50
    assert "slow-loop" in [each.kind for each in cache.graph_breaks]


def test_a_loop_with_real_work_between_its_breaks_stays_compiled():
    def settle(u):
        while u.max() > 1e-3:
            u = 0.9 * u + 0 * np.sin(u)
        return u

    with sf.translation_cache() as cache:
        sf.to_static(settle)(np.ones(50_000))
    assert cache.hit_count > 50


def appends_in_a_for(x, count):
    history = []
    for i in range(count):
        x = np.sin(x) * 0.5 + np.cos(x)
        if i % 3:
            history.append(x.sum())
    return np.array(history)


def appends_in_a_while(x, count):
    history = []
    while count:
        x, count = np.sin(x) * 0.5 + np.cos(x), count - 1
        history.append(x.sum())
    return np.array(history)


def nested_comprehensions(x, count):
    rows = range(count // 20)
    return np.array([[np.exp(x * i - j).sum() for i in rows] for j in rows])


def pairs(x, count):
    for i, j in itertools.combinations(range(count // 15), 2):
        x = np.sin(x * i) + j
    return x


def sums_of_generators(x, count):
    return [sum(x[j] * j for j in range(i)) for i in range(count // 20)]


@pytest.mark.parametrize(
    "function",
    [appends_in_a_for, appends_in_a_while, nested_comprehensions, pairs, sums_of_generators],
)
def test_a_long_loop_that_cannot_be_rolled_is_not_compiled_whole(function):
    compiled, x = sf.to_static(function, "array"), np.linspace(0, 1, 60)
    with sf.translation_cache() as cache:
        for count in (1000, 1100, 1200):
            np.testing.assert_allclose(compiled(x, count), function(x, count))
    assert "long-loop" in [each.kind for each in cache.graph_breaks]
    assert sum(map(count_ops, cache.graphs)) < 2000


def test_a_loop_that_appends_is_whole_if_it_must_be():
    compiled, x = sf.to_static(appends_in_a_for, "array", full_graph=True), np.ones(3)
    np.testing.assert_allclose(compiled(x, 700), appends_in_a_for(x, 700))


def test_a_list_that_grows_between_breaks_has_no_guard_on_its_length():
    def thin(x):
        kept = []
        while x.size:
            kept.append(x[0])
            x = x[x > x[0] + 1]
        return kept

    with sf.translation_cache() as cache:
        assert sf.to_static(thin, "array")(np.arange(200.0)) == thin(np.arange(200.0))
    assert cache.translate_count < 12


def test_a_nest_that_is_costly_to_unroll_is_rolled_though_it_leaves_numbers():
    def last_index(a):
        for i in range(60):
            for j in range(i, 60):
                a[i, j] += a[j, i] * 2
        return i + j

    with sf.translation_cache() as cache:
        assert sf.to_static(last_index, "array")(np.ones((60, 60))) == 118
    assert not cache.graph_breaks and count_ops(cache.graphs[0]) < 200
