"""Compiled NumPy code has NumPy's values, types, layouts, aliasing and warnings."""

import inspect
import itertools
import operator

import numpy as np
import pytest

import stillframe as sf
from tests.conformance.compare import same
from tests.tracer.parity import BACKENDS, assert_parity, observe


def samples():
    """The values that a program's parameters ask for by name."""
    normal = np.random.default_rng(0).normal
    a, m = normal(size=(3, 4)), normal(size=(4, 4))
    return {
        "a": a,
        "b": normal(size=(3, 4)),
        "m": m,
        "definite": m @ m.T + np.eye(4),
        "v": normal(size=4),
        "w": normal(size=4),
        "cube": normal(size=(2, 3, 4)),
        "fortran": np.asfortranarray(normal(size=(3, 4))),
        "strided": normal(size=(6, 9))[::-2, 1::2],
        "frozen": np.broadcast_to(normal(size=4), (3, 4)),
        "empty": np.zeros((0, 3)),
        "single": a.astype(np.float32),
        "half": a.astype(np.float16),
        "c": a + 1j * a[::-1],
        "mask": a > 0,
        "i": np.array([2, 0, 1, 2]),
        "k": np.arange(-5, 7, dtype=np.int32).reshape(3, 4),
        "u": np.array([0, 1, 200, 255], np.uint8),
        "special": np.array([np.nan, np.inf, -np.inf, -0.0, 0.0, 1e308, -1.5, 2.5]),
        "zero_d": np.array(2.5),
        "scalar": np.float32(1.5),
        "n": np.int64(2),
    }


def check(program, whole=True):
    names = inspect.signature(program).parameters

    def arguments():
        values = samples()
        return tuple(values[name] for name in names)

    assert_parity(program, arguments, whole)


def each(*programs):
    """Parametrize by program; a failure's id is the line that the program is on."""
    return pytest.mark.parametrize(
        "program", programs, ids=lambda program: f"line{program.__code__.co_firstlineno}"
    )


put = operator.setitem


@each(
    lambda zero_d: (zero_d + 1, -zero_d, zero_d.copy(), zero_d.T, zero_d.sum(), zero_d > 1),
    lambda zero_d: (zero_d[()], zero_d[...], zero_d[None], np.where(zero_d > 1, zero_d, 0)),
    lambda zero_d: operator.iadd(zero_d, 1),
    lambda v: (operator.iadd(v[0], 1), v[0].astype(int), v[0].T, v[0][...], np.asarray(v[0])),
    lambda scalar, n, single, u: (single * scalar, single * n, u * n, u * scalar),
    lambda single, v, zero_d: (single * 2.0, single * v[0], single * zero_d, v[0] + 1j),
    lambda v, zero_d: (np.astype(v[0], int), np.copy(v[0]), np.dot(v, v, out=zero_d)),
    lambda v: (np.float32(v.sum()), np.int32(v[0]), round(v[1], 2), abs(v[2]), sum(v)),
    lambda scalar, v, u: (np.array([scalar, v[0]]), np.array([u[0], 300]), np.array([[v[0], 1]])),
    lambda k, mask, u: (k.sum(), mask.sum(), u.sum(), k.mean(), mask.any(), k.max(), k.argmax()),
)
def test_scalars_and_zero_dimensional_arrays(program):
    check(program)


@each(
    lambda a, b, v: (np.multiply(a, 2, b), np.add(v, 1, out=a), np.negative(v, out=(v,))),
    lambda a, k: np.divide(a, k, out=np.zeros_like(a), where=k != 0),
    lambda a, b: np.sqrt(a, out=b, where=a > 0),
    lambda a, b: (np.arccosh(a, out=b, where=a > 1), np.arctanh(a, out=a, where=abs(a) < 1)),
    lambda k, single, a: (np.add(k, k, dtype=np.float32), operator.imul(single, a)),
    lambda a, b: (np.add.reduce(a), np.maximum.reduce([a, b]), np.subtract.reduce(a, 1)),
    lambda a, v: (np.add.accumulate(a), np.maximum.accumulate(v), np.add.reduceat(v, [0, 2])),
    lambda v, i, fortran: (np.add.outer(v, i), np.multiply.outer(fortran, v)),
    lambda a, v, w, i: (np.add.at(v, i, 1), np.add.at(a, (i, i), w)),
    lambda v, w, u, i: (np.maximum.at(v, i, w), np.negative.at(w, i), np.add.at(u, i, 1)),
    lambda a, b: (np.modf(a), np.frexp(a), np.vecdot(a, b), divmod(a, 0.3), np.logaddexp(a, b)),
    lambda a, b, m, v, w: (np.matmul(a, m, out=b), np.dot(m, v, out=w), np.outer(v, w, out=m)),
    lambda a, v, w: (a.sum(axis=0, out=v), np.cumsum(v, out=w), np.clip(a, 0, 1, out=a)),
    lambda a, v, w: (np.einsum("ij,j", a, v, out=w[:3]), np.round(a, 1, out=a)),
)
def test_ufunc_options_and_out(program):
    check(program)


@each(
    lambda a, k, half, c: (a.std(0, ddof=1), k.var(), half.var(), c.var(), half.mean()),
    lambda a, mask: (
        a.sum(where=mask),
        a.max(initial=5),
        a.var(dtype="f4"),
        a.std(0, None, None, 1),
    ),
    lambda a: (a.argmax(), a.argmin(1), a.cumsum(0), a.repeat(2, 0), a.round(2), a.trace()),
    lambda a, k, v: (a.clip(0, 1), a.clip(min=0), k.clip(0.5, 2), a.clip(v, None), a.clip(1, 0)),
    lambda u: (u.clip(-1, 300), u.clip(np.int8(-1), np.float16(3)), u.round(-1)),
    lambda a, b: (a.sort(), b.sort(axis=0), a.real, a.conj()),
    lambda a: (a.astype(dtype="f4"), a.astype(float, copy=False), a.astype(int, order="F")),
    lambda a: (a.copy("F"), a.flatten("F"), a.ravel(order="F"), a.reshape(4, 3, order="F")),
    lambda a, fortran: (a.diagonal(), a.diagonal(2), a.diagonal(-1), np.diag(fortran, 1)),
    lambda a, b, v: (a.fill(2), np.fill_diagonal(b, v[:2]), np.fill_diagonal(a.T, 0, wrap=True)),
    lambda a, m, v, cube, k: (a.dot(v), v.dot(v), cube.dot(m), np.dot(v, cube.mT), k @ k.T),
)
def test_methods(program):
    check(program)


KEYS = [
    *(1, -1, (0, 1, 2), (), ..., None, [1, 0, 1], [], (0, [0, 2]), ([0, 1], [2, 0])),
    *np.s_[1:, ::-1, 5:, -9:9],
    np.s_[:, 1:, ::-2],
    np.s_[..., None, 0],
    np.s_[0, 1, 2, ...],
    np.s_[:, [0, 2], [1, 3]],
    np.s_[[0, 1], :, [1, 3]],
    np.s_[0, :, [1, 3]],
    np.s_[[[0], [1]], [0, 2]],
    np.s_[..., [3, -4]],
    np.s_[np.int8(1), np.int64(-1)],
]


@pytest.mark.parametrize("key", KEYS, ids=str)
def test_constant_keys(key):
    def program(cube):
        before = cube[key].copy()
        cube[key] += 1
        after = cube[key]
        cube[key] = before * 3
        return before, after.copy()

    check(program)


@each(
    lambda a, cube, i: (a[i], a[:, i], a[i, i], a[i[:, None], i], cube[0, :, i], a[np.ix_(i, i)]),
    lambda a, v, n: (a[n], a[n, n], a[:n], v[v.argmax()], v[np.argsort(v)[::-1][:2]]),
    lambda a, v, w, i: (put(v, i, w), put(a, (i[0], i[1]), 7), put(a, i[1], v)),
    lambda a, b, mask: (put(a, mask, 0), put(b, mask[:, 0], b.max())),
    lambda a, k: (put(a, 0, [1, 2, 3, 4]), put(a, 1, range(4)), put(k, 0, a[2] * 5)),
    lambda a, i: (a.take(i, axis=1), np.take_along_axis(a, np.argsort(a, 1), 1)),
)
def test_keys_that_are_data(program):
    check(program)


@each(
    lambda a, mask: a[mask] * 2,
    lambda a, b, mask: put(a, mask, b[mask] + 1),
    lambda a, v, mask: (a[:, v > 0] + 1, np.nonzero(mask)[0] * 2, np.unique(mask) + 1),
    lambda v, i: (v[: i[0]] + 1, np.repeat(v, i)),
    lambda a: len(np.histogram(a * a, "auto")[0]),
)
def test_sizes_that_depend_on_data(program):
    check(program, whole=False)


@pytest.mark.parametrize("dtype", [object, "U3", "m8[s]", ">f8", "f4, i4"])
def test_other_dtypes_are_left_to_numpy(dtype):
    check(lambda k: (np.zeros(2, dtype), np.asarray(k, dtype), k + 1), whole=False)


@each(
    lambda a, n: (np.zeros((2, n)), np.ones(3, int), np.full((2, 4), a[0]), np.full(2, True)),
    lambda a: (np.ndarray((2, 3), a.dtype).shape, np.empty(3).dtype, np.empty_like(a).shape, -a),
    lambda k: (np.ones_like(k, dtype=float), np.full_like(k, 2.7), np.zeros_like(k, shape=(2,))),
    lambda v, n: (np.linspace(0, 1, n), np.linspace(v.min(), v.max(), 5), np.arange(n)),
    lambda: (np.arange(0, 1, 0.25), np.arange(5, 0, -2), np.indices((2, 3)), np.eye(3), np.tri(3)),
    lambda a, v: (np.array(a, copy=True), np.array(v, ndmin=2), np.array([v, v]), np.array([])),
    lambda a: (
        np.mgrid[0:3, 1:9:2] * 2,
        np.mgrid[:4],
        np.mgrid[0:1:5j, 0:2],
        np.ogrid[: len(a), -1:1:0.5],
    ),
    lambda a: np.fromfunction(lambda i, j: i * j + a, a.shape, dtype=np.float32),
    lambda m, n: (np.triu(m, 1), np.tril(m, n), m[np.triu_indices(4)], np.diag(m[0])),
    lambda a, v, w: (np.stack([v, w], 1), np.hstack((v, 1.0, w)), np.concatenate([a, [v]])),
    lambda a, v: (np.split(a, 2, axis=1), np.split(v, [1, 3]), np.flip(a, 1), np.roll(a, 1)),
    lambda a, v, n: (np.repeat(v, n), np.tile(v, (2, 2)), np.pad(a, 1), np.insert(v, 1, a[0, 0])),
)
def test_creating_and_joining(program):
    check(program)


@each(
    lambda a, special: (np.sort(a), np.argsort(a, 0), np.sort(special), np.median(a, axis=1)),
    lambda m, v: (np.linalg.inv(m), np.linalg.solve(m, v), np.linalg.norm(m), np.linalg.det(m)),
    lambda definite: (np.linalg.cholesky(definite), np.linalg.eigh(definite).eigenvalues),
    lambda a, m: (np.linalg.svd(a), np.linalg.qr(m), np.linalg.matrix_power(m, 1)),
    lambda a, v: (np.fft.fft(a), np.fft.irfft(np.fft.rfft(v)), abs(np.fft.fft2(a))),
    lambda a, v, w: (np.cov(a), np.cov(v, w), np.corrcoef(a), np.percentile(a, [25, 75], axis=0)),
    lambda a, b: (np.histogram(a, 5), np.histogram(a, 3, weights=b, range=(b.min(), b.max()))),
    lambda a, v: (np.histogram(a, np.sort(v)), np.histogram(a, bins=[-1, 0, v.max() + 9])),
    lambda a, v, w: (np.average(a, 1, v), np.diff(v, prepend=v[0]), np.gradient(v, w)),
    lambda a, b, m: (np.einsum("ij,kj->ik", a, b), np.einsum("ii", m), np.tensordot(a, b)),
    lambda a, b: (np.select([a > 0, b > 0], [a, b]), np.unravel_index(a.argmax(), a.shape)),
    lambda special: (np.nanmean(special[:1]), np.nan_to_num(special), np.nanargmax(special)),
)
def test_library_calls(program):
    check(program)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_changing_float_stays_a_python_float_in_a_library_call(backend):
    def program(x, q):
        return np.quantile(x, q), np.linspace(x[0], q, 3)

    x = samples()["single"][0]
    with sf.translation_cache() as cache:
        compiled = sf.to_static(program, backend, full_graph=True)
        for q in (0.1, 0.5, 0.7, 0.9):
            assert same(program(x, q), compiled(x, q)) is None
    assert cache.translate_count == 2


@each(
    lambda fortran: (fortran + 1, fortran.astype(int), np.copy(fortran), fortran.copy()),
    lambda fortran, a: (fortran + a, np.zeros_like(fortran), np.where(fortran > 0, fortran, 0)),
    lambda fortran: (
        np.sort(fortran, 0),
        fortran.cumsum(1),
        np.pad(fortran, 1),
        np.dot(fortran, 2),
    ),
    lambda a, m: (np.einsum("ij,jk->ki", a, m), np.fft.fft2(a.T), np.eye(3, order="F")),
    lambda a: (np.zeros((2, 3), order="F"), np.array(a, order="F"), np.asfortranarray(a)),
    lambda fortran, a: (np.vstack([fortran] * 2), np.stack([a.T, a.T]), np.hstack([fortran, a])),
    lambda fortran, v: (np.roll(fortran, 1, 0), np.vstack([fortran, v]), np.transpose(v[0])),
    lambda cube: (cube.T.sum(axis=1), cube.transpose(1, 0, 2) * 2, cube.T.mean(0)),
)
def test_results_have_numpys_layout(program):
    check(program)


@each(
    lambda a: (a, a[1], a.T, a[:, ::2], a.reshape(-1), a.ravel(), np.asarray(a), a[None]),
    lambda a: (a + 0, a * 1, +a, a.copy(), a.flatten(), a[[0, 1, 2]], np.array(a), a.sum(axis=())),
    lambda fortran: (fortran.ravel(), fortran.reshape(-1), fortran.T.ravel()),
    lambda v: (np.broadcast_to(v, (2, 4)), np.squeeze(v), np.flip(v), np.ascontiguousarray(v)),
    lambda a: (lambda made: (made, made[1:], made.T, made))(a * 2),
    lambda strided: (strided.sum(0), strided @ strided.T, operator.imul(strided[1:], 2)),
    lambda frozen: (frozen + 1, frozen[0], frozen.sum(0), frozen.copy()),
    lambda empty: (empty + 1, empty.sum(0), empty.T @ empty, empty.mean(1), np.sort(empty)),
    lambda v, m: (operator.iadd(v[1:], v[:-1]), operator.iadd(m, m.T), put(v, ..., v[::-1])),
)
def test_views_copies_and_unusual_arguments(program):
    check(program)


@pytest.mark.parametrize(
    ("split", "whole"),
    [
        (lambda x: (x, x), True),
        (lambda x: (x[:3], x[3:]), True),
        (lambda x: (x[1:], x[:-1]), False),
        (lambda x: (x, x[::-1]), False),
        (lambda x: (x[::2], x[1::2]), False),
    ],
)
def test_arguments_that_share_memory(split, whole):
    def program(x, y):
        x += 1
        y *= x
        return x - y

    assert_parity(program, lambda: split(np.arange(6.0)), whole)


class Tagged(np.ndarray):
    def __mul__(self, other):
        return np.asarray(self) - other


@pytest.mark.parametrize(
    "make",
    [lambda a: np.ma.masked_less(a, 0), lambda a: a.view(np.matrix), lambda a: a.view(Tagged)],
)
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.filterwarnings("ignore:the matrix subclass")
def test_subclasses_run_as_python(make, backend):
    def program(x, plain):
        return (x * x).sum(), plain + x, np.mean(x, axis=0)

    m = samples()["m"]
    with sf.translation_cache() as cache:
        compiled = sf.to_static(program, backend)
        compiled(m, m)
        assert cache.graphs and not cache.graph_breaks
        assert repr(compiled(make(m), m)) == repr(program(make(m), m))
        assert cache.graph_breaks


@each(
    lambda u, k: (u + 1, u - 2, u * u, -u, u << 7, u**3, u.sum(dtype="u1"), k * 2**30),
    lambda u, k: (u > 300, u == -1, u + np.int8(1), k.astype("u1"), k // -2, k % -3, k >> 40),
    lambda k: (k // 0, k % 0),
    lambda special: (special + special, special * 0, special - special, 1 / special),
    lambda special: (special.max(), np.maximum(special, 0), np.sign(special), special == special),
    lambda special: (special**0.5, np.power(special, 0.5), special[2, ...] ** 0.5, special**-1),
    lambda special: (special[2] ** 0.5, np.signbit(special[3] ** 0.5), special[7] ** 0.5),
    lambda special: [np.signbit(x[3:5]) for x in (-special, special + 0, special.clip(0.0, 1))],
    lambda special: np.signbit(np.power(special[3:5], 0.5)),
)
def test_wrapping_and_special_values(program):
    check(program)


@pytest.mark.parametrize("dtype", ["i1", "u1", "i4", "i8", "u8"])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[0] + x[1],
        lambda x: x[0] - x[1],
        lambda x: x[0] * x[1],
        lambda x: -x[0],
        lambda x: abs(x[0]),
    ],
)
def test_integer_scalars_warn_when_they_wrap(function, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    edges = {low, low + 1, low // 2, max(low, -1), 0, 1, 2, high // 2, high // 2 + 1, high}
    for backend in BACKENDS:
        compiled = sf.to_static(function, backend, full_graph=True)
        for pair in itertools.product(edges, repeat=2):
            expected, actual = (observe(f, [np.array(pair, dtype)]) for f in (function, compiled))
            assert (actual.result, actual.warned) == (expected.result, expected.warned), pair


def test_complex_powers_that_are_other_functions():
    values = [complex(0, np.inf), complex(-np.inf, 1), -1j, 2 + 1j]
    with np.errstate(all="ignore"):
        assert_parity(lambda z: (z**-1, z**0.5), lambda: (np.array(values),))


def test_a_dot_that_numpy_deprecates_warns_as_numpy_does():
    assert_parity(lambda a: np.dot(a[0] + 1, a), lambda: (np.ones((2, 3, 3)),), whole=False)


@pytest.mark.parametrize("steps", [(1, 2), (2, 1), (3, 2), (-1, -2), (-3, -1), (2, -1)])
def test_a_vector_is_assigned_from_one_that_it_crosses(steps, python_runs):
    step, stride = steps

    def assign(a, start, first):
        a[start::step][:4] = a[first::stride][:4]

    compiled, echoes = sf.to_static(assign, full_graph=True), 0
    for start, first in itertools.product(range(9, 16), repeat=2):
        expected, found, copied = (np.arange(25.0) for _ in range(3))
        assign(expected, start, first)
        compiled(found, start, first)
        assert found.tolist() == expected.tolist()
        copied[start::step][:4] = copied[first::stride][:4].copy()
        echoes += copied.tolist() != expected.tolist()
    assert len(python_runs) == echoes  # where NumPy reads what it has just written


def test_dot_with_a_zero_scalar():
    assert_parity(lambda a: np.dot(0.0, a), lambda: (np.array([np.nan, np.inf, -1]),), exact=True)
