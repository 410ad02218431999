import numpy as np
import pytest
from numpy.testing import assert_allclose

import stillframe as sf
from stillframe.ir.op import OPS

UFUNCS = {name: op.ufunc for name, op in OPS.items() if op.grads and getattr(op, "ufunc", None)}
POSITIVE_ONLY = {"sqrt", "log", "log2", "log10", "power"}
MASK = np.array([True, False, True])


def assigned(key):
    def write(x, y):
        x = x * 1
        x[key] = y
        return x

    return write


def written_through_views(x, y):
    base = x * 1
    row, column = base[1], base.T[::-1][0]
    row *= y
    column += np.sin(y[:2])
    return base * row


def written_into_a_constant(x):
    base = np.zeros_like(x)
    flat = base.reshape(-1)
    base[:, 1:] = x[:, :2] ** 2
    return flat


def shifted_onto_itself(x):
    x = x * 1
    x[1:] *= x[:-1]
    return x


def added_at(x, y):
    x = x * 1
    np.add.at(x, [1, 1, 0], y)
    return x


def reductions(function):
    return [
        (lambda x, axis=axis, keep=keep: function(x, axis, keepdims=keep), (2, 3, 2))
        for axis in (None, 1, (0, -1))
        for keep in (False, True)
    ]


# By op: a function, and the shapes of its arguments.
CASES = {
    "accumulate": [
        (lambda x, y: OPS["accumulate"](x, y) if sf.Tensor is type(x) else x + y, (2,), (2,))
    ],
    "cast": [(lambda x: x.astype(np.longdouble).astype(np.float64), (3,))],
    "where": [(lambda x, y: np.where(MASK, x, y), (2, 1), (3,)), (assigned(MASK), (3, 2), ())],
    "sum": [*reductions(np.sum), *reductions(np.mean), *reductions(np.std)],
    "prod": reductions(np.prod),
    "max": reductions(np.max),
    "min": reductions(np.min),
    "matmul": [
        (np.matmul, *shapes)
        for shapes in [
            ((3,), (3,)),
            ((2, 3), (3,)),
            ((3,), (2, 3, 2)),
            ((2, 3), (3, 4)),
            ((2, 2, 3), (3, 2)),
            ((2, 1, 2, 3), (3, 3, 1)),
        ]
    ],
    "select": [(lambda x: x[1, None, ::-2], (2, 3)), (lambda x: np.split(x, [1, 3])[1], (4,))],
    "permute": [(lambda x: x.transpose(1, 2, 0), (2, 3, 2))],
    "broadcast": [(lambda x: np.broadcast_to(x, (2, 3, 2)), (3, 1))],
    "reshape": [(lambda x: x.T.reshape(-1), (2, 3))],
    "concatenate": [(lambda x, y: np.concatenate([x, y, x], 1), (2, 1), (2, 3))],
    "update": [
        (assigned(np.s_[:, 1:]), (2, 3), (2,)),
        (written_through_views, (2, 3), (3,)),
        (written_into_a_constant, (2, 3)),
        (shifted_onto_itself, (4,)),
    ],
    "gather": [
        (lambda x: x[[0, 0, -1]], (3, 2)),
        (lambda x: x[:, [[1], [1]], [0, 1]], (2, 2, 2)),
        (lambda x: x[MASK], (3, 2)),
    ],
    "scatter": [
        (assigned([1, 1, 0]), (3, 2), (3, 2)),
        (assigned(np.s_[:, [2, 0, 2]]), (2, 3), (3,)),
        (assigned(MASK), (3,), (2,)),
        (added_at, (3, 2), (3, 1)),
    ],
}


def check_gradients(function, shapes, signed=True):
    """Compare with NumPy's values on plain arrays, and with their central differences."""
    rng = np.random.default_rng(0)
    arrays = [
        np.array(rng.uniform(0.2, 0.9, shape) * rng.choice([1, -1 if signed else 1], shape))
        for shape in shapes
    ]
    leaves = [sf.to_tensor(array, requires_grad=True) for array in arrays]
    out = function(*leaves)
    assert_allclose(out.detach(), function(*arrays), rtol=1e-12)
    seed = rng.standard_normal(out.shape)
    out.backward(seed)
    for array, leaf in zip(arrays, leaves):
        expected = np.zeros_like(array)
        for index in np.ndindex(array.shape):
            centre = array[index]
            for step in (1e-6, -1e-6):
                array[index] = centre + step
                expected[index] += np.sum(function(*arrays) * seed) / (2 * step)
            array[index] = centre
        found = np.zeros_like(array) if leaf.grad is None else leaf.grad.numpy()
        assert_allclose(found, expected, rtol=1e-6, atol=1e-7, strict=True)


def test_every_op_with_a_gradient_rule_is_checked():
    assert {name for name, op in OPS.items() if op.grads} == {*UFUNCS, *CASES}


@pytest.mark.parametrize("name", UFUNCS)
def test_elementwise(name):
    ufunc = UFUNCS[name]
    check_gradients(ufunc, [(2, 1, 3), (4, 1)][: ufunc.nin], name not in POSITIVE_ONLY)


@pytest.mark.parametrize(
    "name", ["add", "subtract", "multiply", "divide", "power", "maximum", "minimum"]
)
@pytest.mark.parametrize(
    "form",
    [
        lambda f, x, y: f(x, 0.6) + f(0.6, y),
        lambda f, x, y: f(z := x * 1, y, out=z),
        lambda f, x, y: f(y, z := x * 1, out=z),
    ],
    ids=["scalar", "out is first", "out is second"],
)
def test_scalar_and_in_place_forms(name, form):
    check_gradients(lambda x, y: form(UFUNCS[name], x, y), [(2, 3), (3,)], signed=False)


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, id=f"{name}{at}") for name in CASES for at, case in enumerate(CASES[name])],
)
def test_other_ops(case):
    check_gradients(case[0], case[1:])


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (np.max, [[1, 3], [3, 3]], [[0, 1], [0, 0]]),
        (lambda x: x.min(axis=0), [[1, 3], [1, 2]], [[1, 0], [0, 1]]),
        (lambda x: np.maximum(x[0], x[1]), [2, 2], [0, 1]),
        (lambda x: np.minimum(x[0], x[1]), [2, 2], [0, 1]),
        (np.prod, [2, 0, 3], [0, 6, 0]),
        (np.prod, [0, 0, 3], [0, 0, 0]),
        (np.abs, [-2, 0], [-1, 0]),
        (lambda x: x**0, [0, 2], [0, 0]),
        (lambda x: 0.0**x, [2], [0]),
    ],
)
def test_ties_and_zeros(function, x, expected):
    leaf = sf.to_tensor(x, np.float32, requires_grad=True)
    function(leaf).sum().backward()
    assert leaf.grad.tolist() == expected


def test_a_gradient_has_the_dtype_of_its_leaf():
    x = sf.ones(2, np.float16, requires_grad=True)
    (x * np.array([2.0, 3.0])).sum().backward()
    assert x.grad.dtype == np.float16 and x.grad.tolist() == [2, 3]
