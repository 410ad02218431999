import operator

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import stillframe as sf

DTYPES = ["bool", "uint8", "int8", "int32", "int64", "float16", "float32", "float64"]
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]


@pytest.mark.parametrize("a", DTYPES)
@pytest.mark.parametrize("b", DTYPES)
def test_pairs_follow_numpy_except_that_integers_never_widen_a_float(a, b):
    floats = [dtype for dtype in (a, b) if dtype.startswith("float")]
    expected = np.result_type(*(floats or (a, b)))
    x, y = sf.ones(2, a), sf.ones(2, b)
    assert (x + y).dtype == (x @ y).dtype == (np.ones(2, a) * y).dtype == expected
    assert np.where(x > 0, x, y).dtype == np.concatenate([x, y]).dtype == expected


@pytest.mark.parametrize("dtype", DTYPES)
def test_python_numbers_adapt(dtype):
    x = sf.ones(2, dtype)
    assert (x * 2).dtype == (np.ones(2, dtype) * 2).dtype
    assert (2.5 * x).dtype == (dtype if dtype.startswith("float") else np.float32)


@pytest.mark.parametrize("dtype", ["bool", "int8", "int64"])
@pytest.mark.parametrize("function", [np.sqrt, np.exp, np.mean, np.std, lambda x: x / x])
def test_integers_that_must_become_floats_become_float32(dtype, function):
    assert function(sf.ones(2, dtype)).dtype == np.float32


def test_factories():
    singles = [sf.zeros(1), sf.ones(1), sf.empty(1), sf.full(1, 1.0), sf.arange(0, 1, 0.5)]
    singles += [sf.rand(1), sf.randn(1), sf.to_tensor(1.0), sf.to_tensor([[1, 2.0]])]
    assert {x.dtype for x in singles} == {np.dtype(np.float32)}
    assert sf.arange(5).dtype == sf.full(1, 1).dtype == sf.to_tensor([1]).dtype == np.int64
    assert sf.to_tensor(np.ones(1)).dtype == (sf.ones(1) * np.float64(2)).dtype == np.float64


def test_in_place_operators_keep_the_dtype_or_refuse():
    x, counts = sf.ones(2), sf.arange(2)
    x += np.ones(2)
    assert x.dtype == np.float32 and x.tolist() == [2, 2]
    with pytest.raises(TypeError, match="same_kind"):
        counts += 0.5
    with pytest.raises(OverflowError):
        sf.ones(1, np.int8) + 300


@pytest.mark.parametrize("compare", COMPARISONS)
@pytest.mark.parametrize("number", [-100, 7, 300])
def test_comparing_with_an_int_that_the_dtype_cannot_hold(compare, number):
    x = np.array([0, 7, 255], np.uint8)
    assert_array_equal(compare(sf.to_tensor(x), number), compare(x, number))


@pytest.mark.parametrize("shapes", [((), ()), ((3,), ()), ((2, 1), (3,)), ((0, 1, 2), (3, 1))])
@pytest.mark.parametrize("function", [operator.sub, operator.pow, operator.lt, np.maximum])
def test_broadcasting(shapes, function):
    a, b = (np.random.default_rng(len(shape)).random(shape) for shape in shapes)
    for x, y in ((a, b), (b, a)):
        result = function(sf.to_tensor(x), sf.to_tensor(y))
        assert_array_equal(result.numpy(), function(x, y), strict=True)


def test_shapes_that_do_not_broadcast():
    x = sf.ones(3)
    with pytest.raises(ValueError, match="broadcast"):
        x + sf.ones(2)
    with pytest.raises(ValueError, match="broadcast"):
        x += sf.ones((2, 3))
    assert x.tolist() == [1, 1, 1]
