"""Sizes that change from call to call, declared or found out, and sizes that the data decides."""

import itertools

import numpy as np
import pytest

import stillframe as sf
import stillframe.nn.functional as F
from stillframe import nn, optim
from tests.conformance.compare import same
from tests.tracer.parity import BACKENDS, assert_parity


def statistics(x):
    top = np.sort(x, axis=0)[len(x) // 2 :]
    return np.diff(x, axis=0).cumsum(1), top.mean(0), x.argmax(1), x[x > 0.5].sum() / len(x)


@pytest.mark.parametrize("backend", BACKENDS)
def test_fifty_batch_sizes_take_two_translations(backend, python_runs):
    rng, compiled = np.random.default_rng(0), sf.to_static(statistics, backend, full_graph=True)
    with sf.translation_cache() as cache:
        for batch in range(4, 54):
            x = rng.random((batch, 3))
            assert same(statistics(x), compiled(x)) is None
    assert cache.translate_count == 2 and not python_runs


def test_fifty_batch_sizes_of_a_training_step():
    def losses(compile_):
        sf.seed(0)
        model = nn.Sequential(nn.Linear(5, 7), nn.ReLU(), nn.Linear(7, 3))
        opt = optim.SGD(model.parameters(), 0.1)

        @compile_
        def step(x, y):
            opt.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            opt.step()
            return loss

        return [step(sf.randn((n, 5)), sf.arange(n) % 3).item() for n in range(2, 52)]

    with sf.translation_cache() as cache:
        np.testing.assert_allclose(losses(sf.to_static), losses(lambda f: f), rtol=1e-5)
    assert cache.translate_count == 2


def test_declared_sizes_are_free_from_the_first_call():
    specs = [sf.InputSpec([None, 3], "float64"), None, sf.InputSpec([None], np.int64)]
    compiled = sf.to_static(lambda x, scale, rows: x[rows] * scale, input_spec=specs)
    with sf.translation_cache() as cache:
        for batch, count in [(3, 3), (9, 2), (4, 30)]:
            result = compiled(np.ones((batch, 3)), 2, rows=np.zeros(count, np.int64))
            assert result.tolist() == [[2] * 3] * count
    assert cache.translate_count == 1


def test_a_layer_takes_specs_for_forward():
    layer = sf.to_static(nn.Linear(3, 2), input_spec=[sf.InputSpec([None, 3])])
    with sf.translation_cache() as cache:
        assert [layer(sf.ones((n, 3))).shape for n in (2, 5)] == [(2, 2), (5, 2)]
    assert cache.translate_count == 1


@pytest.mark.parametrize(
    ("argument", "error", "message"),
    [
        (np.ones((2, 4), "f"), ValueError, r"x has shape \(None, 3\), but it has \(2, 4\)"),
        (np.ones(3, "f"), ValueError, r"but it has \(3,\)"),
        (np.ones((2, 3)), TypeError, "x is float32, but it is float64"),
        ([1.0], TypeError, "x is an array, but it is a list"),
    ],
)
def test_an_argument_that_contradicts_its_spec(argument, error, message):
    compiled = sf.to_static(lambda x: x + 1, input_spec=[sf.InputSpec([None, 3], "float32")])
    compiled(np.ones((2, 3), "f"))
    with pytest.raises(error, match=message):
        compiled(argument)


def put(x, key, value):
    x[key] = value


@pytest.mark.parametrize("level", [0.5, -1, 2], ids=["some", "all", "none"])
@pytest.mark.parametrize(
    "program",
    [
        lambda a, m: a[m] * 2,
        lambda a, m: put(a, m, a[m] ** 2 + 1),
        lambda a, m: (a[m[:, 0]], a[:, m[0]].sum(0), a[m[:, 1], 2]),
        lambda a, m: (np.flatnonzero(m), *(each + 0 for each in np.nonzero(m)), np.argwhere(m) + 0),
        lambda a, m: a[np.where(m)].sum(),
        lambda a, m: (len(a[m]), a[m].shape, np.ones(m.sum()), a[: m[0].sum()]),
        lambda a, m: np.concatenate([a[m], a[~m]]),
        lambda a, m: np.sort(a[m][a[m] < 0.8]),
        lambda a, m: a[m].sum() if len(a[m]) > 2 else a[0, 0],
        lambda a, m: put(a[m.argmax() // 5], 1, 7),
        lambda a, m: a[m.argmax() // 5],
    ],
)
def test_sizes_that_the_data_decides(program, level, python_runs):
    a = np.random.default_rng(0).random((6, 5))
    assert_parity(program, lambda: (a.copy(), a > level))
    assert not python_runs


def double_if_contiguous(a, width):
    np.ascontiguousarray(a[:, :width])[...] *= 2
    np.asfortranarray(a.T[:width])[...] += 1
    a[:, :width].ravel()[0] += 5


def add_every(a, step):
    a[1::step] += a[:, ::-step].sum()


def fill_the_interior(a, margin):
    for i, j in itertools.product(range(len(a) - margin), range(len(a) - margin)):
        a[i, j] = i - j


@pytest.mark.parametrize("function", [double_if_contiguous, add_every, fill_the_interior])
def test_a_free_number_that_reaches_a_special_value(function):
    compiled = sf.to_static(function, full_graph=True)
    with sf.translation_cache() as cache:
        for number in (2, 3, 4, 5, 6, 7, 8, 9, 1):
            expected, found = (np.arange(81.0).reshape(9, 9) for _ in range(2))
            function(expected, number)
            compiled(found, number)
            assert found.tolist() == expected.tolist()
    assert cache.translate_count < 7


def test_padding_a_selection_that_is_empty():
    pad = sf.to_static(lambda x: np.pad(x[x > 0], 1, "edge"), full_graph=True)
    assert pad(np.array([-1, 2, 3])).tolist() == [2, 2, 3, 3]
    with pytest.raises(ValueError, match="empty axis"):
        pad(np.array([-1, -2, -3]))


def test_a_carried_int_that_outgrows_64_bits():
    def generate(state, out):
        for i in range(len(out)):
            state = (6364136223846793005 * state + 1442695040888963407) % 2**64
            out[i] = state >> 11
        return state

    compiled = sf.to_static(generate)
    for state, count in ((850, 60), (473, 60), (837, 81)):
        assert compiled(state, np.zeros(count)) == generate(state, np.zeros(count))


def softmax_of_all_but_the_first(x):
    rows = x[:, 1:].reshape(-1, x.shape[2])
    return sf.nn.functional.softmax(rows) @ x[0, :4].T


def attention_after_a_prefix(x):
    x = sf.concatenate([x[:1], x]).swapaxes(0, 1)[1:]
    return sf.nn.functional.softmax(x[:, None] @ x[:, None].mT / 40) @ x[:, None]


@pytest.mark.parametrize("function", [softmax_of_all_but_the_first, attention_after_a_prefix])
def test_large_arrays_whose_sizes_are_sums(function, python_runs):
    def results(x):
        out = function(x)
        return out.detach(), sf.grad(lambda x: (function(x) ** 2).sum())(x)

    compiled = sf.to_static(results, full_graph=True)
    with sf.translation_cache() as cache:
        for sizes in ((64, 24), (100, 16), (32, 40), (5, 6)):
            x = sf.randn((*sizes, 48), np.float64)
            for found, expected in zip(compiled(x), results(x)):
                np.testing.assert_allclose(found, expected, atol=1e-10)
    assert cache.translate_count <= 3 and not python_runs


def test_a_real_fft_has_one_general_translation(python_runs):
    def smooth(x):
        return np.fft.irfft(np.fft.rfft(x) * 0.5, len(x))

    compiled = sf.to_static(smooth, full_graph=True)
    with sf.translation_cache() as cache:
        for size in range(16, 30):
            np.testing.assert_allclose(compiled(np.arange(size)), smooth(np.arange(size)))
    assert cache.translate_count == 2 and not python_runs
