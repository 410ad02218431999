"""`erf` and `windows`, on arrays and in native code."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import stillframe as sf
from stillframe.runtime.functions.primitives import erf, windows

pytestmark = pytest.mark.filterwarnings("error")
in_each_mode = pytest.mark.parametrize("backend", [None, "array", "native"])


def runner(function, backend):
    return sf.to_static(function, backend=backend, full_graph=True) if backend else function


@in_each_mode
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_erf_is_within_4_ulp(dtype, backend):
    limits = np.finfo(dtype)
    sizes = [np.linspace(0, 6.5, 100_001), np.geomspace(float(limits.tiny), 1, 5000), [limits.max]]
    x = np.concatenate([*sizes, -np.concatenate(sizes)]).astype(dtype)
    exact = np.array([math.erf(each) for each in x.tolist()])
    found = runner(lambda x: erf(x), backend)(x)
    assert found.dtype == dtype
    assert np.max(np.abs(found - exact) / np.spacing(np.abs(exact).astype(dtype))) <= 4


@in_each_mode
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_erf_of_special_values(dtype, backend):
    found = runner(lambda x: erf(x), backend)(
        np.array([-0.0, 0, -np.inf, np.inf, np.nan] * 9, dtype)
    )
    assert_array_equal(found, [0, 0, -1, 1, np.nan] * 9)
    assert np.signbit(found[:2]).tolist() == [True, False]


def test_erf_does_not_underflow_on_the_way():
    with np.errstate(all="raise"):
        erf(np.array([1e-30, 30], np.float32))


@in_each_mode
def test_windows_show_what_numpy_shows(backend):
    x = np.arange(66.0).reshape(3, 11, 2)[::-1]
    expected = np.lib.stride_tricks.sliding_window_view(x, 5, 1)[:, ::3, :, ::2]
    found = runner(lambda x: windows(x, 1, 3, 3, 2), backend)(x)
    assert_array_equal(found, expected.transpose(0, 3, 1, 2))
    assert np.shares_memory(found, x) and not found.flags.writeable


def test_a_window_must_fit():
    with pytest.raises(ValueError, match="does not fit"):
        windows(sf.ones(4), 0, 3, 1, 2)


@in_each_mode
def test_second_derivatives(backend):
    first = sf.grad(lambda x: erf(windows(x, 0, 2, 1, 1)).sum())
    x = np.array([0.3, -0.8, 1.5])
    found = runner(sf.grad(lambda x: first(x).sum()), backend)(sf.to_tensor(x))
    assert_allclose(found, -4 * x * np.exp(-x * x) / math.sqrt(math.pi) * [1, 2, 1])
