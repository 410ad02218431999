"""A loop that appends to a list is rolled if the list is only stacked, or holds scalars."""

import numpy as np
import pytest

import stillframe as sf
from tests.tracer.parity import assert_parity, count_ops

N = 40
ROLLED, UNROLLED = [], []


def arguments():
    rng = np.random.default_rng(0)
    return rng.random((N, 3)), rng.random(3)


@ROLLED.append
def history_that_is_returned(a, v):
    losses, plain = [0.5], []
    for row in a:
        v = v * 0.5 + row
        losses.append(v.max())
        plain.append(float(v[0]))
    losses.append(None)
    return v, losses, plain


@ROLLED.append
def states_before_and_after_a_step(a, v):
    before, after = [], [v]
    for row in a:
        before.append(v)
        v = np.tanh(v + row)
        after.append(v)
    after.append(a[0].astype(np.float32))
    return np.stack(before, axis=-1), np.array(after), np.concatenate(after), np.mean(after, 0)


@ROLLED.append
def copies_of_what_is_written(a, v):
    frames = []
    for i in range(N):
        a[i] += v
        frames.append(a[:2].copy())
    for i in range(N):
        frames.append(a[:2] * i)
    return np.concatenate(frames, axis=1), np.array(frames, np.float32)


@ROLLED.append
def comprehension(a, v):
    return np.array([a[i, : i % 3 + 1].max() for i in range(N)])


@ROLLED.append
def list_made_in_a_pass(a, v):
    for i in range(N):
        v = v * 0.5 + np.max([row * i for row in a], axis=0)
    return v


@UNROLLED.append
def one_array_that_is_written(a, v):
    frames = []
    for row in a:
        v += row
        frames.append(v)
    return np.stack(frames)


@UNROLLED.append
def item_written_in_the_next_pass(a, v):
    frames, v = [], v.copy()
    for row in a:
        v += 1
        v = v + row
        frames.append(v)
    return np.stack(frames)


@UNROLLED.append
def items_written_after_the_loop(a, v):
    frames, rows = [], []
    for row in a:
        v = v + row
        frames.append(v)
    for row in a:
        rows.append(row)
    v[0] = a[3] = 0
    return np.stack(frames), np.stack(rows)


@UNROLLED.append
def list_read_in_the_loop(a, v):
    frames = [v]
    for row in a:
        frames.append(frames[-1] + row)
    return np.stack(frames)


@UNROLLED.append
def two_items_a_pass(a, v):
    frames = []
    for row in a:
        frames.append(row + v)
        frames.append(row - v)
    return np.stack(frames)


@UNROLLED.append
def some_passes_only(a, v):
    frames = []
    for i in range(N):
        if i % 3:
            frames.append(a[i] + v)
    return np.stack(frames)


@ROLLED.append  # the first one is
def list_reduced_in_the_loop(a, v):
    history = [row.sum() for row in a]
    for row in a:
        history.append(np.max(history) + row[0])
    return np.array(history)


@UNROLLED.append
def number_that_python_needs(a, v):
    frames, time = [], 0.0
    for row in a:
        frames.append(row + v)
        time += 0.1
    return np.stack(frames), f"{time:.1f}"


@UNROLLED.append
def column_major_items(a, v):
    return np.stack([np.outer(row, v).T for row in a])


@pytest.mark.parametrize("function", ROLLED + UNROLLED, ids=lambda f: f.__name__)
def test_loop(function, python_runs):
    (graph,) = assert_parity(function, arguments)
    assert bool(count_ops(graph, "loop")) == (function in ROLLED)
    assert not python_runs


def sizes_of(items):
    return [0 for _ in items]


@pytest.mark.parametrize(
    "use",
    [
        len,
        sum,
        sizes_of,
        tuple,
        np.vstack,
        lambda items: items,
        lambda items: items[-2],
        lambda items: [*items[::-1], *items],
        lambda items: len([0] + items * 2),
        lambda items: np.array([items]),
        lambda items: np.array(items, np.int8),
        lambda items: (items.pop(), items.reverse(), np.stack(items)),
    ],
)
def test_any_other_use_of_the_list(use):
    assert_parity(lambda a, v: use([row + v for row in a]), arguments)


def test_a_recurrent_network_has_one_general_translation(python_runs):
    cell = sf.nn.Linear(3, 3, dtype=np.float64)

    def gradient(x):
        h, states = sf.zeros(x.shape[1:], np.float64), []
        for row in x:
            h = sf.tanh(cell(h) + row)
            states.append(h)
        cell.zero_grad()
        (sf.stack(states, 1) ** 2 * sf.arange(len(x))[:, None]).sum().backward()
        return cell.weight.grad

    compiled = sf.to_static(gradient, full_graph=True)
    with sf.translation_cache() as cache:
        for length in range(5, 30):
            x = sf.randn((length, 2, 3), np.float64)
            np.testing.assert_allclose(compiled(x), gradient(x), rtol=1e-10)
    assert cache.translate_count == 2 and not python_runs


def test_an_item_that_stops_requiring_a_gradient():
    @sf.to_static(full_graph=True)
    def frozen(weight):
        items = [weight for _ in range(N)]
        weight.requires_grad = False
        return sf.stack(items)

    assert not frozen(sf.ones(2, requires_grad=True)).requires_grad
