"""The wider NumPy API enters the graph, and numbers that change do not multiply translations."""

import collections
import decimal
import enum
import fractions
import inspect
import sys

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import stillframe as sf
from tests.conformance.compare import same
from tests.tracer.parity import BACKENDS, assert_parity, observe
from tests.tracer.test_numpy_semantics import each, put, samples


class Axis(enum.IntEnum):
    Y = 1


WINDOW = collections.deque([1.0, 2.0], maxlen=3)


def arguments_of(program, **others):
    values = samples() | others
    return tuple(values[name] for name in inspect.signature(program).parameters)


def without_python(compiled, program, arguments):
    """A graph whose check fails leaves the call to Python, which would hide a wrong type."""
    events = []
    sys.setprofile(lambda frame, *_: frame.f_code is program.__code__ and events.append(frame))
    try:
        outcome = observe(compiled, arguments)
    finally:
        sys.setprofile(None)
    assert not events
    return outcome


@each(
    lambda v, zero_d: (np.reshape(v[0], ()), np.reshape(v[0], 1), np.reshape(zero_d, ())),
    lambda v, a: (np.transpose(v[0], ()), np.reshape(2.5, ()), np.reshape(a, (4, 3), order="F")),
    lambda v: (v * np.real(2j), np.real(2.0), np.imag(3)),
    lambda u, c: (u * np.iinfo(u.dtype).max, np.iinfo("i1").min, np.iscomplexobj(c)),
    lambda v, w: (np.allclose(v, w), np.allclose(v, v + 1e-3, atol=0.1), np.isrealobj([v[0]])),
    lambda v, a, special: (np.array_equal(v, a), np.array_equal(special, special, True)),
    lambda v, special: (v + 1 if np.array_equal(special, special) else v - 1, np.allclose(1, 1)),
    lambda a, v: (v[np.s_[1:]], a[np.s_[::2, None]], np.index_exp[1], np.index_exp[1, 2]),
    lambda v, u, single: (np.r_[0, v, 1:3], np.r_[u, 1], np.r_[single, single], np.r_[0:1:3j]),
    lambda v, m, u: (np.c_[v, u], np.c_[m, v], np.c_[1, 2.5], np.c_[m.T, m.T], np.c_[:4, v]),
    lambda v: (np.mgrid[:2, :3] * v[0], np.ogrid[0:1:3j, :2][0] * v[0]),
    lambda fortran, i, v: (fortran.flat[::5], fortran.flat[-2], fortran.flat[i], v.flat[v > 0]),
    lambda m, fortran: (put(m.flat, np.s_[::5], 0), put(fortran.flat, np.s_[1:6], [1, 2])),
    lambda a, v, i: (put(a.flat, i, v), put(a.flat, 3, v[0]), put(v.flat, v > 0, [7, 8])),
    lambda a: (a.flat[a.argmax()], type(a.flat), a.flat[[[0, 1], [2, 3]]]),
    lambda v, a: (sliding_window_view(v, 2), sliding_window_view(a, (2, 3)).mean((2, 3))),
    lambda strided: sliding_window_view(strided, (2, 2), axis=(1, -1)),
    lambda m, v, k: (np.block([[m, m.T], [v, v]]), np.block([1, v]), np.block([[k], [k]])),
    lambda a, cube: ([np.rot90(a, k) for k in range(-1, 4)], np.rot90(cube, 1, (2, 0))),
    lambda m, v, cube: (np.hsplit(m, 2), np.hsplit(v, [1]), np.vsplit(m, 2), np.dsplit(cube, 2)),
    lambda cube: [np.rollaxis(cube, axis, start) for axis in (0, 2) for start in (0, 1, 3, -1)],
    lambda a, v, mask, u: (np.copyto(a, v, where=mask), np.copyto(u, 7, where=v > 0)),
    lambda k, a, single, mask: (
        np.copyto(k, a, "unsafe"),
        np.copyto(single, 1e300 * ~mask, where=mask),
    ),
    lambda v, fortran, i: (np.put(v, i, [5, 6]), np.put(fortran, i * 9, 1.5, mode="wrap")),
    lambda a, k, i: (a.put(i - 1, i, mode="clip"), np.put(k, 2, [1.5, 9]), np.put(k, [0], 7)),
    lambda a, fortran, mask: (np.putmask(a, mask, 0), np.putmask(fortran, mask, [1, 2, 3])),
    lambda a: np.put_along_axis(a, a.argmax(1, keepdims=True), 0, 1),
    lambda a, v, k: (np.take(v, k, mode="wrap"), a.take(k, 1, mode="clip"), v.take(9, mode="wrap")),
    lambda a, v, mask: (np.compress(v > 0, a, 1), a.compress([0, 1]), np.extract(mask, a)),
    lambda k, a: np.multiply(k, 1.5, out=k, casting="unsafe"),
    lambda v, i: (np.lexsort((v, i)), np.unwrap(v * 4), np.ediff1d(v), np.choose(i, [1, v, 3])),
    lambda m, i: (m[np.diag_indices_from(m)], np.ravel_multi_index((i, i), (3, 3))),
    lambda a, m, v: (np.linalg.lstsq(a.T, v), np.linalg.cond(m), np.linalg.matrix_rank(a)),
    lambda c, v, w: (np.linalg.eigvals(c[:, 1:]), np.polyfit(v, w, 1, w=abs(w))),
    lambda i, u, v: (np.bincount(i), np.bincount(i, v, 5), np.bincount(u) * 2),
    lambda v, w: (np.histogram2d(v, w, 2), np.histogram2d(v, w, (np.sort(v), np.sort(w)))),
    lambda i, special, empty: (np.unique(i), np.unique(np.tile(special, 2)), np.unique(empty)),
    lambda k, i: (np.unique(k % 3, True, True, True), np.unique(i, return_counts=True)),
    lambda k, i: (np.union1d(i, [7]), np.intersect1d(k, i), np.setdiff1d(k, i), np.setxor1d(i, k)),
    lambda single, u: (single * Axis.Y, Axis.Y + u, u == Axis.Y, np.where(u, u, Axis.Y)),
    lambda a, single: (a[Axis.Y], a[:, Axis.Y], put(a, 0, Axis.Y), single[0, 0] * Axis.Y),
    lambda v: (v * np.mean(WINDOW), np.array(WINDOW), np.stack(collections.deque([v, v]))),
    lambda v: (np.histogram(v, 3, (v.min(), v.max())), np.nan_to_num(v, nan=v.mean())),
    lambda v: (np.arange(0, abs(v[0]) * 9, 0.3), np.arange(v[0], 1) * 2),
    lambda a, v, u: (np.resize(v, (2, 3)), np.diagflat(v), np.unpackbits(u), np.linalg.svdvals(a)),
)
def test_is_captured_whole(program):
    assert_parity(program, lambda: arguments_of(program))
    without_python(sf.to_static(program, "array"), program, arguments_of(program))


@each(
    lambda v, t: np.arange(0, t, 0.1) * v[0],
    lambda v, t: (np.arange(5, -t, -t, dtype="f4"), np.arange(t, 4) + v[0]),
    lambda v, n: np.arange(0, n, 0.5) * v[0],
    lambda v, t: np.histogram(v, 4, (1.5, t)),
    lambda v, n: np.histogram(v, n),
    lambda a, v, n: (np.delete(a, n), np.insert(a, n, 7), np.delete(v, v.argmax())),
    lambda t, n: (np.mgrid[-t:t:4j, :n], np.ogrid[t:9:0.3, 0:n:1j], np.mgrid[0:t:0.3]),
    lambda special, t: np.nan_to_num(special, nan=t, posinf=-t),
    lambda single, n: (single * complex(n, 1), single[0, 0] + complex(1, n)),
    lambda single, u, n: (np.append(single, n), np.searchsorted(u, n), np.r_[u, n]),
    lambda single, n, t: (np.percentile(single, n), np.percentile(single, [t, n])),
    lambda v, n: (np.linspace(0, 1, n) * v[0], np.linspace(0, n, 50) * v[0]),
    lambda v, n: (np.eye(n) * v[0], np.eye(3, n, n - 4), np.hanning(n), np.fft.fft(v, n)),
    lambda i, n: (np.bincount(i, minlength=n), np.unique(i * n % 4)),
    lambda a, n, t: (put(a.flat, n, t), a.flat[n - 1], np.allclose(a, 0, atol=t)),
)
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_changing_number_is_an_input(program, backend):
    with sf.translation_cache() as cache:
        compiled = sf.to_static(program, backend, full_graph=True)
        for n in range(3, 9):
            expected = observe(program, arguments_of(program, n=n, t=n * 0.7))
            actual = without_python(compiled, program, arguments_of(program, n=n, t=n * 0.7))
            assert same(expected[:2], actual[:2]) is None
            assert actual.memory() == expected.memory()
    assert cache.translate_count == 2


def outcome(function, arguments):
    try:
        return observe(function, arguments)[:2]
    except Exception as error:
        return type(error).__name__, arguments


@each(
    lambda v, n: (np.eye(n), np.linspace(0, 1, n), np.hanning(n) * v[0]),
    lambda v, n: np.arange(1.0, 3, n / 2) * v[0],
    lambda v, n: np.percentile(v, n * 30),
    lambda v, n: np.mgrid[:n, :2] * v[0],
    lambda i, n: np.bincount(i + n - 1),
    lambda m, v, n: np.linalg.lstsq(m[:, :2] * [1, n], v)[1],
    lambda m, n: np.linalg.eigvals(m + m.T * n),
    lambda m, n: np.linalg.matrix_power(m, n) is m,
    lambda v, n: np.put(v, [0, n], 9),
    lambda u, n: np.copyto(u.astype("i1"), n * 40),
    lambda u, n: (
        np.r_[u, n, 0 : 1 : n * 1j],
        np.mgrid[0 : n / 2 : n * 1j],
        np.mgrid[:2, 1 : n / 2],
    ),
    lambda special, n: np.nan_to_num(special, False, n),
    lambda a, n: [each + 1 for each in a.flat][n],
)
def test_data_that_changes_a_type_or_raises(program):
    compiled = sf.to_static(program, "array")
    for n in (2, 3, 1, 0, -1, 4):
        expected = outcome(program, arguments_of(program, n=n))
        assert same(expected, outcome(compiled, arguments_of(program, n=n))) is None, n


def test_a_flat_iterator_outlives_a_break():
    def program(fortran):
        elements = fortran.flat
        elements[1] = 5
        first = next(elements)
        elements[0] = next(elements)
        return first, list(elements), elements.base is fortran

    assert_parity(program, lambda: arguments_of(program), whole=False)


def test_a_growing_deque_causes_no_storm():
    window = collections.deque(maxlen=20)
    with sf.translation_cache() as cache:
        compiled = sf.to_static(lambda x: x * np.mean(window), "array")
        for n in range(20):
            window.append(float(n))
            assert compiled(np.ones(1)) == n / 2
    assert cache.translate_count <= 5


class Text(str):
    pass


@pytest.mark.parametrize(
    "value", [fractions.Fraction(1, 2), decimal.Decimal(1), Axis.Y, "a", Text("a"), None, [1]]
)
def test_isscalar(value):
    assert_parity(lambda x, k: x * np.isscalar(k), lambda: (np.ones(1), value))


def test_a_saved_program_may_call_the_library(tmp_path):
    def program(v, i):
        return np.unique(i), np.bincount(i), np.arange(0, abs(v[0]) * 9, 0.5), np.append(v, len(v))

    sf.save_program(program, tmp_path / "program", *arguments_of(program))
    loaded = sf.load_program(tmp_path / "program")
    arguments = np.arange(1.0, 5), np.array([7, 7, 0, 7])
    assert same(program(*arguments), loaded(*arguments)) is None


def test_a_break_does_not_name_our_classes():
    compiled = sf.to_static(
        lambda x, t: x * np.arange(0, t, dtype="f2")[0], "array", full_graph=True
    )
    compiled(np.ones(1), 1.5)
    with pytest.raises(sf.GraphBreakError, match="a float that changes"):
        compiled(np.ones(1), 2.5)


def test_errors_name_the_function_as_the_user_wrote_it():
    x = sf.to_tensor(np.eye(2), requires_grad=True)
    with pytest.raises(TypeError, match=r"^sum\(\) got an unexpected keyword argument 'dim'"):
        x.sum(dim=0)
    with pytest.raises(NotImplementedError, match=r"np\.linalg\.det has no gradient"):
        sf.linalg.det(x)
