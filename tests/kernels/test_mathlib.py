"""The vectorised math functions, against NumPy."""

import functools
import itertools
import platform
import warnings
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import pytest

from stillframe.ir.graph import Graph, Node, parameter
from stillframe.ir.types import ArrayType
from stillframe.kernels.cpu import backend, mathlib, support, target
from stillframe.runtime import backends
from stillframe.runtime.functions import elementwise
from stillframe.runtime.modes import Recording, recording
from stillframe.runtime.plain import PlainArray

FUNCTIONS = ("exp", "exp2", "expm1", "tanh", "log", "log2", "log10", "log1p", "sin", "cos")
COUNT = 8192
SHORT = 3  # all tail, in the narrowest vector

every_function = pytest.mark.parametrize("name", FUNCTIONS)
every_dtype = pytest.mark.parametrize("dtype", ["float32", "float64"])
every_processor = pytest.mark.parametrize("processor", ["host", "without_fma"])


def traceable(name: str) -> Callable[[Any], Any]:
    return functools.partial(elementwise.call, getattr(np, name))


def graph_of(function: Callable[..., Any], *types: ArrayType) -> Graph:
    record = Recording()
    token = recording.set(record)
    try:
        parameters = tuple(Node(parameter, type=each) for each in types)
        result = function(*map(PlainArray, parameters))
    finally:
        recording.reset(token)
    return backends.prepare(Graph(parameters, (result._value(),), {}, tuple(record.checks)))


def native(function: Callable[..., Any], dtype: str, count: int) -> Callable[[Any], Any]:
    graph = graph_of(function, ArrayType(np.dtype(dtype), (count,)))
    executable = backends.build(graph, "native", "cpu")
    return lambda x: executable(np.ascontiguousarray(x, dtype))[0]


@functools.cache
def compiled(name: str, dtype: str, processor: str, count: int = COUNT) -> Callable[[Any], Any]:
    chosen = target.host()
    if processor == "without_fma":
        if platform.machine() not in ("x86_64", "AMD64"):
            pytest.skip("only x86-64 comes without fused multiply-add")
        chosen = target.Target("x86-64", "")
    support.symbols()  # they are shared, so they must be made for the real host
    with mock.patch.object(target, "host", return_value=chosen):
        return native(traceable(name), dtype, count)


def with_warnings(function: Callable[[Any], Any], x: Any) -> tuple[Any, set[str]]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = function(x)
    return result, {str(each.message).partition(" encountered")[0] for each in caught}


def ulp_errors(name: str, x: Any, got: Any) -> Any:
    """Infinite where a NaN, an infinity or a sign is wrong."""
    wide = np.float64 if x.dtype == np.float32 else np.longdouble
    if np.finfo(wide).nmant <= np.finfo(x.dtype).nmant:
        pytest.skip("there is no wider float to compare with")
    with np.errstate(all="ignore"):
        exact = getattr(np, name)(x.astype(wide))
        want = exact.astype(x.dtype)
        spacing = np.spacing(np.nextafter(np.abs(want), 0))
        errors = np.where(got == want, 0, np.abs(got - exact) / spacing)
    errors[np.isnan(errors) | (np.signbit(got) != np.signbit(want))] = np.inf
    errors[np.isnan(got) & np.isnan(want)] = 0
    return errors


def samples(dtype: str, seed: int = 0) -> Any:
    """Rows that cover every exponent, and the places where range reductions are weakest."""
    random, info = np.random.default_rng(seed), np.finfo(dtype)
    anything = np.frombuffer(random.bytes(COUNT * info.bits // 8), dtype)
    limits = (0.5, 2, 20, 1.2 * info.maxexp, 1e5, 2e6)
    rows = [
        np.where(np.isnan(anything), 1, anything),
        *(random.uniform(-limit, limit, COUNT) for limit in limits),
        random.choice([-1, 1], COUNT) + random.normal(size=COUNT) * np.logspace(-16, 0, COUNT),
        random.normal(size=COUNT) * np.logspace(-20, 0, COUNT),
        random.uniform(-4, 4, COUNT) * info.smallest_normal,
        np.arange(COUNT) * (np.pi / 2),
        random.integers(700_000, size=COUNT) * (np.pi / 2),
    ]
    return np.array(rows, dtype)


def special_values(dtype: str) -> Any:
    info = np.finfo(dtype)
    ends = [float(info.smallest_subnormal), float(info.smallest_normal), float(info.max)]
    edges = np.array([0, 1, 2.0**20, *np.log(ends), *np.log2(ends), *ends[:2]], dtype)
    others = np.array([0.5, 2, 20, 40, 1000, 1e9, info.max, np.inf, np.nan], dtype)
    values = np.concatenate([edges, np.nextafter(edges, -1e9), np.nextafter(edges, 1e9), others])
    return np.concatenate([values, -values])


@every_processor
@every_dtype
@every_function
def test_is_within_four_ulp(name: str, dtype: str, processor: str) -> None:
    for x in samples(dtype):
        got, raised = with_warnings(compiled(name, dtype, processor), x)
        errors = ulp_errors(name, x, got)
        assert errors.max() <= 4, x[errors.argmax()]
        assert raised == with_warnings(getattr(np, name), x)[1]


@pytest.mark.parametrize(
    ("processor", "count"), [("host", COUNT), ("host", SHORT), ("without_fma", COUNT)]
)
@every_dtype
@every_function
def test_special_values_and_warnings(name: str, dtype: str, processor: str, count: int) -> None:
    for at, value in enumerate(special_values(dtype)):
        x, lane = np.full(count, 0.75, dtype), at % count
        x[lane] = value
        got, raised = with_warnings(compiled(name, dtype, processor, count), x)
        want, expected = with_warnings(getattr(np, name), x)
        assert raised == expected, value
        assert ulp_errors(name, x[[lane]], got[[lane]]) <= 4, value
        if value == 0 or np.isinf(value):
            np.testing.assert_equal(got[lane], want[lane])


@every_dtype
@every_function
def test_lanes_do_not_depend_on_their_neighbours(name: str, dtype: str) -> None:
    function = compiled(name, dtype, "host")
    x = np.linspace(0.1, 9, COUNT, dtype=dtype)
    mixed = x.copy()
    mixed[1::2] = np.inf
    np.testing.assert_array_equal(with_warnings(function, mixed)[0][::2], function(x)[::2])


@every_processor
@every_dtype
def test_whole_powers_and_logarithms_are_exact(dtype: str, processor: str) -> None:
    info = np.finfo(dtype)
    n = np.resize(np.arange(info.minexp - info.nmant, info.maxexp), COUNT)
    np.testing.assert_array_equal(compiled("exp2", dtype, processor)(n), np.ldexp(1.0, n))
    np.testing.assert_array_equal(compiled("log2", dtype, processor)(np.ldexp(1.0, n)), n)
    n = np.resize(np.arange(-37, 39), COUNT)
    powers = [float(f"1e{each}") for each in n]
    np.testing.assert_array_equal(compiled("log10", dtype, processor)(powers), n)


@every_dtype
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("exp", [-np.inf, -1e30, -720, -100, 0, 88]),
        ("tanh", [-np.inf, -1e30, 0, 50]),
        ("log", [2.0**-126, 1, 1e30]),
        ("sin", [-1e6, 0, 1e5]),
        ("cos", [-1e6, 0, 1e5]),
    ],
)
def test_common_inputs_avoid_the_c_library(name: str, values: list[float], dtype: str) -> None:
    with mock.patch.object(mathlib, "by_lane", lambda code, _, x: x * np.nan):
        function = native(traceable(name), dtype, len(values))
    assert not np.isnan(function(values)).any()


@every_dtype
@every_function
def test_fuses_without_a_library_call(name: str, dtype: str) -> None:
    graph = graph_of(lambda x: traceable(name)(x * 2) + x, ArrayType(np.dtype(dtype), (COUNT,)))
    source, _ = backend.render(graph, target.host())
    assert "@call_back" not in source
    assert "@llvm.fmuladd" in source


def native_power(dtype: str, count: int) -> Callable[..., Any]:
    kind = ArrayType(np.dtype(dtype), (count,))
    executable = backends.build(graph_of(traceable("power"), kind, kind), "native", "cpu")
    return lambda pair: executable(*(np.ascontiguousarray(each, dtype) for each in pair))[0]


@every_dtype
def test_power_is_within_four_ulp(dtype: str) -> None:
    random, power = np.random.default_rng(0), native_power(dtype, COUNT)
    for base_range, exponent_range in [(0.35, 110), (1, 45), (10, 5), (80, 0.6), (1e-3, 4e4)]:
        x = np.exp(random.uniform(-base_range, base_range, COUNT)).astype(dtype)
        y = random.uniform(-exponent_range, exponent_range, COUNT).astype(dtype)
        for pair in ((x, y), (-x, np.rint(y))):
            exact = np.power(*(each.astype(np.longdouble) for each in pair))
            assert (abs(power(pair) - exact) <= 4 * np.spacing(abs(exact).astype(dtype))).all()


@every_dtype
def test_power_of_special_values(dtype: str) -> None:
    values = np.array([0, 1, 0.5, 2, 3, 2.5, 1e-30, 1e30, np.inf, np.nan], dtype)
    values, power = np.concatenate([values, -values]), native_power(dtype, 5)
    for pair in itertools.product(values, repeat=2):
        x, y = (np.array([each, 0.75, 0.75, 0.75, 0.75], dtype) for each in pair)
        (got, raised), (want, expected) = (
            with_warnings(f, (x, y)) for f in (power, lambda p: np.array(p[0][0] ** p[1][0]))
        )
        np.testing.assert_allclose(got[0], want, rtol=4 * np.finfo(dtype).eps, err_msg=str(pair))
        assert np.isnan(want) or np.signbit(got[0]) == np.signbit(want), pair
        assert expected <= raised <= expected | with_warnings(lambda p: p[0] ** p[1], (x, y))[1], (
            pair
        )


@every_dtype
def test_whole_results_are_exact(dtype: str) -> None:
    x, y = np.array([10, 3, 7, 100, 81, 10, 0.25, 5.0]), np.array([3, 2, 5, 1.5, 0.25, -2, -1.5, 0])
    assert (
        native_power(dtype, 8)((x, y)).tolist()
        == np.array([1000, 9, 16807, 1000, 3, 0.01, 8, 1], dtype).tolist()
    )
    assert native(traceable("log10"), dtype, 11)(10.0 ** np.arange(11)).tolist() == list(range(11))
