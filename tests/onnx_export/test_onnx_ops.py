"""Each op means in onnxruntime what it means in NumPy."""

import numpy as np
import pytest

import stillframe as sf
from stillframe.ir.op import OPS, Elementwise
from tests.onnx_export.running import Exported

DTYPES = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 float32 float64".split()
UFUNCS = [op.ufunc for op in OPS.values() if isinstance(op, Elementwise) and op.scalar and op.ufunc]
NO_DOUBLE_KERNEL = "tan sinh cosh arcsin arccos arctan arctan2 arcsinh arccosh arctanh".split()


def awkward(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if "float" in dtype:
        finite = [0.0, -0.0, 1e-7, -1e-4, 0.1, 0.5, -0.5, 1, -1, 1.5, 2.5, -3, 7, -7.25, 20]
        return np.array([*finite, np.inf, -np.inf, np.nan], dtype)
    info = np.iinfo(dtype)
    values = [0, 1, -1, 2, 3, -3, 7, -7, 64, 2**31, 2**32 + 1, info.min, info.max, info.max - 2]
    return np.array([n for n in values if info.min <= n <= info.max], dtype)


def applies(ufunc, dtype):
    loop = np.dtype(dtype).char * ufunc.nin + "->"
    if not any(each.startswith(loop) for each in ufunc.types):
        return False
    if "float" not in dtype:
        return ufunc not in (np.reciprocal, np.power)
    return dtype != "float64" or ufunc.__name__ not in NO_DOUBLE_KERNEL


@pytest.mark.parametrize("dtype", DTYPES)
def test_elementwise_ops_on_every_pair_of_awkward_values(tmp_path, dtype):
    ufuncs = [each for each in UFUNCS if applies(each, dtype)]

    def every_op(x, y):
        return {ufunc.__name__: ufunc(*(x, y)[: ufunc.nin]) for ufunc in ufuncs}

    x, y = (each.ravel() for each in np.meshgrid(awkward(dtype), awkward(dtype)))
    Exported(tmp_path, every_op, x, y).check(x, y, atol=0)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64", "uint64"])
def test_integer_powers_are_exact(tmp_path, dtype):
    x = awkward(dtype)
    y = (np.arange(len(x)) * 5).astype(dtype)
    Exported(tmp_path, lambda x, y: (x**y, x**3, x**0, 3**y), x, y).check(x, y)


@pytest.mark.parametrize("dtype", DTYPES)
def test_casts(tmp_path, dtype):
    def casts(x):
        return [(x.astype(to), x.astype(to).astype(x.dtype)) for to in DTYPES]

    x = np.array([0, 0.5, 1, 2.75, 100.1], dtype) if "float" in dtype else awkward(dtype)[:3] > 0
    x = x.astype(dtype)
    Exported(tmp_path, casts, x).check(x)


@pytest.mark.parametrize("dtype", DTYPES)
def test_reductions_and_products(tmp_path, dtype):
    def folds(x):
        along = [
            (x.sum(axis), x.prod(axis), x.max(axis), x.min(axis), x.any(axis), x.all(axis))
            for axis in (0, 1, None)
        ]
        return along, x.argmax(0), x.argmin(1), x @ x.T, x.sum(0, dtype=x.dtype)

    values = awkward(dtype)
    x = np.random.default_rng(0).choice(values, (40, 3))
    model = Exported(tmp_path, folds, x)
    for rows in (x, x[:1], x[:2], x[5:8], np.tile(values[-1:], (2, 3))):
        model.check(rows)


def slices(x, i):
    return x[1:], x[::-1, ::2], x[-1], x[:, None, 3:0:-2], x[::2], x[: len(x) // 2], x[-2:], x[:-3]


def shapes(x, i):
    wide = np.broadcast_to(x[:, None], (len(x), 2, 4))
    return x.T, x.reshape(-1, 2), wide, np.concatenate([x, x[:1]]), np.stack([x, x], -1), len(x) * x


def gathers(x, i):
    rows = np.arange(len(x))
    return x[rows, i], x[:, i], x[i % len(x)], x[rows[:, None], i], x[0, i[0]], x[:, : i[0]]


def masks(x, i):
    y = x.copy()
    y[i > 0] = x[0]
    return x[i > 0], x[x > 1], x[i > 9], x[i > 9].sum(0), np.nonzero(x), y, np.where(x > 1, x, y)


def updates(x, i):
    y, z = x.copy(), x.copy()
    y[1:, ::2] = x[:-1, 1::2]
    y.T[::-1][0] = x[:, 0]
    z.reshape(-1)[1::3] = 1
    z[0, i[0]] = x[0, 0]
    return y, z


def padding(x, i):
    y = np.ones((len(x) + 3, 6), x.dtype)
    y[1:-2, 2:] = x
    return y, np.eye(4, dtype=x.dtype) * x[0]


def repeated_places(x, i):
    y, z, w = x[0].copy(), x[0].copy(), x.T.copy()
    y[i] = x[:, 1]
    np.add.at(z, i, x[:, 2])
    w[i] = x[:, 0]
    w[i, i % len(x)] = x[:, 3]
    return y, z, w


@pytest.mark.parametrize("dtype", ["bool", "int16", "uint64", "float16", "float32", "float64"])
@pytest.mark.parametrize(
    "function", [slices, shapes, gathers, masks, updates, padding, repeated_places]
)
def test_moving_elements_at_any_batch_size(tmp_path, function, dtype):
    rng = np.random.default_rng(0)

    def arguments(n):
        return rng.integers(0, 5, (n, 4)).astype(dtype), rng.integers(-4, 4, n)

    model = Exported(tmp_path, function, *arguments(5))
    for n in (1, 2, 5, 12):
        model.check(*arguments(n))


@pytest.mark.parametrize("wrap", [np.asarray, sf.to_tensor])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "float32"])
def test_running_sums(tmp_path, dtype, wrap):
    def sums(x):
        return np.cumsum(x, 0), np.cumsum(x, axis=-1), np.cumsum(x[0]), np.cumsum(x[:1].T)

    x = wrap((np.arange(12).reshape(4, 3) * 20).astype(dtype))
    model = Exported(tmp_path, sums, x)
    for rows in (x, x[1:2]):
        model.check(rows)


def test_a_gradient(tmp_path):
    def loss(x):
        return (np.tanh(x[:, [0, 0, 2]]) ** 2).max(1).sum() + x[1:].mean()

    x = sf.randn((4, 3))
    gradient = sf.grad(loss)
    Exported(tmp_path, lambda x: gradient(x), x).check(sf.randn((6, 3)))


@pytest.mark.parametrize("dtype", DTYPES)
def test_sorting(tmp_path, dtype):
    def sorts(x):
        return np.sort(x, axis=0), np.argsort(x, kind="stable"), np.argsort(x, 0, stable=True)

    x = np.random.default_rng(0).choice(awkward(dtype), (30, 20))
    Exported(tmp_path, sorts, x).check(x[:17], atol=0)


def test_a_library_call_on_constants(tmp_path):
    x = np.ones((2, 5))
    Exported(tmp_path, lambda x: x * np.linspace(-1, 1, 5), x).check(x)
