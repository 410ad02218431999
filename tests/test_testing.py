from dataclasses import dataclass

import numpy as np
import pytest

import stillframe as sf
from stillframe import nn, testing
from stillframe.testing import results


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
