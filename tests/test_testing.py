import subprocess
import sys
import unittest
from dataclasses import dataclass

import numpy as np
import pytest

import stillframe as sf
from stillframe import nn, testing
from stillframe.testing import functions, results


@dataclass(slots=True)
class Box:
    content: object


def test_each_run_gets_its_own_arguments():
    def bump(x, *, log):
        x += 1
        log.append(x.sum())
        return {"twice": [x * 2], "box": Box(x)}

    x, log = sf.zeros(2), []
    testing.assert_results(bump, x, log=log)
    assert x.tolist() == [0, 0] and log == []


@pytest.mark.parametrize(
    ("eager", "compiled", "message"),
    [
        (1, 1.0, r"type\(result\)"),
        (np.float32(1), np.array(1, np.float32), r"type\(result\)"),
        (np.ones(2), np.ones(2, np.float32), "result.dtype"),
        (np.ones(2), np.ones((1, 2)), "result.shape"),
        (np.ones(2), np.ones(2) + 1e-8, "result differs"),
        (np.array([1e9, 1, 1], "f"), np.array([1e9, 1, 2], "f"), "result differs"),
        (np.array([2**60]), np.array([2**60 + 1]), "result differs"),
        (1.0, float("nan"), "result differs"),
        (sf.ones(1), sf.ones(1, requires_grad=True), "result.requires_grad"),
        ([1], [1, 2], r"len\(result\)"),
        ({"a": 1, "b": 1}, {"b": 1, "a": 1}, r"list\(result\)"),
        ({"a": [Box(sf.ones(1))]}, {"a": [Box(sf.zeros(1))]}, r"result\['a'\]\[0\].content"),
        (nn.Linear(2, 2), nn.Linear(2, 2), "result.weight"),
    ],
)
def test_a_different_result_is_located(monkeypatch, eager, compiled, message):
    monkeypatch.setattr(results, "to_static", lambda fn: lambda: compiled)
    with pytest.raises(AssertionError, match=message):
        testing.assert_results(lambda: eager)


def test_a_lost_effect_on_an_argument_is_located(monkeypatch):
    monkeypatch.setattr(results, "to_static", lambda fn: lambda model: None)
    with pytest.raises(AssertionError, match=r"args\[0\].weight.grad"):
        testing.assert_results(lambda model: model(sf.ones(2)).backward(), nn.Linear(2, 1))


def test_rounding_nan_and_cycles_are_accepted(monkeypatch):
    def build(error):
        items = [np.array([1 + error, np.nan, np.inf], np.float32), np.zeros(0), 0.0]
        items.append(items)
        return items

    runs = [1e-6, 0]
    monkeypatch.setattr(results, "to_static", lambda fn: fn)
    testing.assert_results(lambda: build(runs.pop()))
    assert not runs


X = np.array([0.5, -1.5, 2.0])


def with_gradient(function, rule):
    wrapped = sf.custom_vjp(function)
    wrapped.defvjp(lambda x: (function(x), x), rule)
    return wrapped


def test_a_function_with_other_arguments_and_several_results():
    def function(x, rows, scale, fixed):
        return x[rows] * scale * fixed, x > 0

    inputs = [X, np.array([2, 2]), 3, np.float64(2)]
    testing.function_tester(function, function, inputs, requires_grad=[True, False, False, False])


def test_a_reference_gradient_replaces_finite_differences():
    through = with_gradient(np.sign, lambda x, g: g)
    testing.function_tester(through, np.sign, [X], ref_grad=lambda x, dy: [dy])
    with pytest.raises(AssertionError, match="gradient 0 differs"):
        testing.function_tester(through, np.sign, [X])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x * x + 1e-9, "output 0 differs"),
        (lambda x: (x * x)[None], r"output 0 has shape \(1, 3\)"),
        (lambda x: (x * x, x), "found 2, but expected 1"),
        (lambda x: X * X, "output 0 is a ndarray"),
        (lambda x: x * x.detach(), "gradient 0 differs"),
        (lambda x: (x * x).detach(), "gradient 0 differs"),
        (lambda x: setattr(x, "grad", None) or x * x, "accumulated gradient"),
        (lambda x: setattr(x, "requires_grad", True) or x * x, "when input 0 wants none"),
        (lambda x: x * x + (x * 1).recompute, "under recompute"),
        (lambda x: x * x + 4096 - 4096, "in float16"),
    ],
)
def test_each_kind_of_fault_is_found(function, message):
    with pytest.raises(AssertionError, match=message):
        testing.function_tester(function, np.square, [X], backends=())


def test_faults_of_compiled_code_and_of_second_derivatives_are_found(monkeypatch):
    with pytest.raises(sf.GraphBreakError):
        testing.function_tester(lambda x: x * x + 0 * len(x.tolist()), np.square, [X])
    with pytest.raises(AssertionError, match="second derivative"):
        flat = lambda x: x.detach() * (2 * x - x.detach())  # noqa: E731
        testing.function_tester(flat, np.square, [X], second_order=True, backends=())
    monkeypatch.setattr(functions, "to_static", lambda f, *_, **__: lambda fn, *a: f(np.sin, *a))
    with pytest.raises(AssertionError, match="native back end"):
        testing.function_tester(np.square, np.square, [X])


def test_inputs_keep_their_strides_and_their_values():
    def function(x):
        seen.add(tuple(stride // x.itemsize for stride in x.detach().numpy().strides))
        return x * 2

    seen, x = set(), np.arange(12.0).reshape(3, 4)[::-1, ::2].T
    testing.function_tester(function, lambda x: x * 2, [x], backends=())
    assert seen == {(2, -4)} and x[0].tolist() == [8, 4, 0]


def test_product():
    assert testing.product({"a": [1, 2], "b": "xy"}) == [
        {"a": a, "b": b} for a in (1, 2) for b in "xy"
    ]


@pytest.mark.parametrize(
    ("config", "message"),
    [({"gpu": 0}, "key 'gpu'"), ({"backend": "c"}, "backend 'c'"), ({"device": "tpu"}, "'tpu'")],
)
def test_a_config_that_means_nothing(config, message):
    with pytest.raises(ValueError, match=message):
        testing.inject_backend_tests(None, [config])


def test_decorators_refuse_what_they_would_not_repeat():
    with pytest.raises(TypeError, match="one or more dicts"):
        testing.parameterize(testing.product({"a": [1]}))
    for decorate in (testing.parameterize({"a": 1}), testing.inject_backend_tests(None, [{}])):
        with pytest.raises(TypeError, match="TestCase"):
            decorate(type("Old", (unittest.TestCase,), {}))
    with pytest.raises(AttributeError, match="test_typo"):
        testing.inject_backend_tests(["test_typo"], [{}])(Box)


STACKED = """
import numpy as np
from stillframe import testing

class Base:
    def test_inherited(self, config):
        assert config.xp is np and config.device == "cpu"

@testing.parameterize(*testing.product({"n": [1, 2]}))
@testing.inject_backend_tests(None, [{}, {"compiled": True}, {"device": "cuda:99"}])
@testing.parameterize({"f": lambda x: -x})
class TestAll(Base):
    def setup_method(self):
        self.x = np.ones(self.n)

    def test_own(self, n, backend_config):
        x = backend_config.get_array(self.x)
        assert x is not self.x and backend_config.wrap(self.f)(x).tolist() == [-1] * n

@testing.inject_backend_tests(["test_inherited"], [{"backend": "array"}])
class TestSome(Base):
    def test_once(self):
        pass

@testing.parameterize({"a": 1, "b": 2}, {"b": 3, "a": 2})
def test_function(a, b):
    assert b == a + 1
"""


def run_python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_decorators_stack(tmp_path):
    (tmp_path / "test_stacked.py").write_text(STACKED)
    report = run_python("-m", "pytest", "-rs", "-p", "no:cacheprovider", str(tmp_path))
    assert "12 passed, 4 skipped" in report and "cuda:99 is not available" in report


def test_the_checks_work_without_pytest():
    run_python(
        "-c",
        "import sys; sys.modules['pytest'] = None; import numpy as np, stillframe as sf;"
        "sf.testing.assert_results(lambda x: x + 1, np.ones(2));"
        "sf.testing.function_tester(sf.sin, np.sin, [np.ones(2)], backends=['array'])",
    )


def test_both_runs_draw_the_same_random_numbers():
    before = sf.get_rng_state()
    testing.assert_results(nn.Dropout(), sf.ones(64))
    assert sf.get_rng_state() - before == 64


@pytest.mark.parametrize("inputs", [[sf.ones(2, requires_grad=True)], np.ones((1, 2))])
def test_inputs_that_would_go_unchecked_are_refused(inputs):
    with pytest.raises(TypeError, match="list of NumPy arrays"):
        testing.function_tester(lambda x: x * x.detach(), np.square, inputs)
