"""Compiled code fails and warns as the original does."""

import traceback
import warnings

import numpy as np
import pytest

import stillframe as sf
from tests.conformance.compare import same
from tests.tracer.parity import BACKENDS, assert_parity

FAILURES = {
    "broadcast": lambda x, i: x + x.T,
    "matmul": lambda x, i: x @ x,
    "reshape": lambda x, i: x.reshape(4, 2),
    "axis": lambda x, i: x.sum(axis=2),
    "join": lambda x, i: np.concatenate([x, x.T]),
    "empty maximum": lambda x, i: x[:0].max(),
    "out shape": lambda x, i: np.add(x, 1, out=x[0]),
    "cast": lambda x, i: i.__iadd__(0.5),
    "no loop": lambda x, i: x & 1,
    "int too large": lambda x, i: i.astype(np.int8) + 1000,
    "constant index": lambda x, i: x[2],
    "too many indices": lambda x, i: x[0, 0, 0],
    "float index": lambda x, i: x[x],
    "index in data": lambda x, i: x[i],
    "unused index in data": lambda x, i: (x[i], x)[1],
    "written index in data": lambda x, i: x.__setitem__(i, 0),
    "negative power": lambda x, i: i**-i,
    "singular": lambda x, i: np.linalg.inv(x[:, :2] * 0),
    "truth": lambda x, i: 1 if x else 0,
    "unknown out": lambda x, i: np.sort(x, out=x),
    "bool range": lambda x, i: np.arange(3, dtype=bool),
    "unsigned range": lambda x, i: np.arange(-2, 2, dtype=np.uint32),
    "read-only": lambda x, i: np.broadcast_to(x, (2, 2, 3)).fill(0),
}


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def cache():
    with sf.translation_cache() as fresh:
        yield fresh


def arguments(convert=np.array):
    return convert(np.arange(6.0).reshape(2, 3)), convert(np.array([1, 5]))


def failure(function, *args):
    """The error, and the lines of this file that its traceback passes through."""
    try:
        function(*args)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [(frame.name, frame.lineno) for frame in frames if frame.filename == __file__]
        return type(error), str(error), lines, error.__context__ is None
    raise AssertionError("nothing was raised")


@pytest.mark.parametrize("convert", [np.array, sf.to_tensor])
@pytest.mark.parametrize("name", FAILURES)
def test_the_error_its_line_and_earlier_effects_are_eagers(cache, backend, name, convert):
    def function(x, i, log):
        x *= 2
        log.append("before")
        result = FAILURES[name](x, i)
        x += 100
        log.append("after")
        return result

    def outcome(run):
        x, i, log = *arguments(convert), []
        return failure(run, x, i, log), x.tolist(), i.tolist(), log

    compiled = sf.to_static(function, backend)
    assert outcome(compiled) == outcome(compiled) == outcome(function)
    assert cache.graphs


@pytest.mark.parametrize("name", FAILURES)
def test_the_functions_own_handlers_run(cache, backend, name):
    def function(x, i):
        try:
            x += 1
            FAILURES[name](x, i)
            x += 100
        except Exception as error:
            return type(error).__name__, str(error), x * 2
        finally:
            x *= 3

    expected, actual = arguments(), arguments()
    assert same(function(*expected), sf.to_static(function, backend)(*actual)) is None
    assert same(expected, actual) is None
    assert cache.graphs


def test_a_translation_survives_bad_data(backend):
    def function(x, i):
        x += 1
        return x[i]

    compiled, x = sf.to_static(function, backend, full_graph=True), np.zeros(3)
    assert compiled(x, np.array([0, -3])).tolist() == [1, 1]
    with pytest.raises(IndexError, match="index 3 is out of bounds for axis 0 with size 3"):
        compiled(x, np.array([0, 3]))
    assert compiled(x, np.array([2, 1])).tolist() == [3, 3]


FAULTS = {
    "divide": lambda x: 1 / x,
    "invalid": lambda x: np.sqrt(x - 1),
    "over": lambda x: np.exp(x * 1000),
    "under": lambda x: x * 1e-300 * 1e-300,
}


def ramp():
    return (np.arange(40.0),)


@pytest.mark.parametrize("mode", ["warn", "ignore"])
@pytest.mark.parametrize("kind", ["divide", "invalid", "over"])
def test_floating_point_warnings(kind, mode):
    with np.errstate(**{kind: mode}):
        assert_parity(FAULTS[kind], ramp)


def test_values_that_are_already_not_finite_do_not_warn():
    def function(x):
        return x + 1, x > 0, np.maximum(x, 0), x.max(), np.exp(x), np.tanh(x), np.sqrt(abs(x))

    assert_parity(function, lambda: (np.array([np.nan, np.inf, -np.inf, 1.0] * 10),))


@pytest.mark.parametrize("kind", FAULTS)
def test_the_callers_errstate_can_raise(backend, kind):
    compiled = sf.to_static(FAULTS[kind], backend)
    with np.errstate(all="ignore"):
        sf.to_static(FAULTS[kind], backend, full_graph=True)(*ramp())
        compiled(*ramp())
    with np.errstate(**{kind: "raise"}):
        assert failure(compiled, *ramp()) == failure(FAULTS[kind], *ramp())


def test_a_warning_that_a_filter_raises_comes_from_the_users_line(backend):
    compiled = sf.to_static(FAULTS["divide"], backend, full_graph=True)
    with warnings.catch_warnings(action="error"):
        assert failure(compiled, *ramp()) == failure(FAULTS["divide"], *ramp())


@pytest.mark.parametrize("mode", ["ignore", "warn", "raise"])
def test_errstate_inside_covers_only_its_block(mode):
    def function(x):
        roots = np.sqrt(x - 1)
        try:
            with np.errstate(all=mode):
                inverses = 1 / x
        except FloatingPointError as error:
            inverses = str(error)
        return roots, inverses, np.exp(x * 1000)

    before = np.geterr()
    assert_parity(function, ramp, whole=False)
    assert np.geterr() == before


@pytest.mark.parametrize("size", [1, 3, 8, 37, 1000])
def test_a_guarded_division_does_not_warn(size):
    def ratio(x):
        return x / np.where(x == 0, 1, x), (x + np.inf) * np.where(x == 0, 1, x)

    assert_parity(ratio, lambda: (np.zeros(size),))


@pytest.mark.parametrize("size", [2, 3, 5, 7, 9, 35])
def test_unused_lanes_do_not_warn(size):
    assert_parity(lambda x: ((x / 72).max(), (x / 72)[::2] / 3), lambda: (np.arange(float(size)),))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_warning_that_raises_does_so_at_its_own_line(backend, python_runs):
    def careful(x, log):
        log.append("before")
        try:
            y = np.log(x)
        except RuntimeWarning:
            return None
        x += 1
        return y

    compiled, x, log = sf.to_static(careful, backend), np.arange(3.0), []
    with warnings.catch_warnings(action="error"):
        assert compiled(x + 1, []) is not None and not python_runs
        assert compiled(x, log) is None
    assert (x.tolist(), log) == ([0, 1, 2], ["before"])


def test_errstate_raises_for_a_value_that_nothing_uses():
    def is_safe(x):
        try:
            1 / x
        except FloatingPointError:
            return False
        return True

    with np.errstate(divide="raise"):
        assert not sf.to_static(is_safe)(np.arange(3.0))


def test_a_bad_number_of_threads_is_the_users_error(monkeypatch):
    monkeypatch.setenv("STILLFRAME_NUM_THREADS", "0")
    with pytest.raises(ValueError, match="STILLFRAME_NUM_THREADS must be from 1"):
        sf.to_static(lambda x: x)
