"""Every row of the table of ops, on Tensors and on plain arrays."""

import numpy as np
import pytest

import stillframe as sf
from stillframe import testing
from stillframe.ir.autodiff import OpStep
from stillframe.ir.op import OPS
from tests.ops.table import TABLE
from tests.tracer.parity import assert_parity

TESTED_WITH_THEIR_LAYERS = {"windows", "erf"}


@pytest.fixture(autouse=True)
def fresh_cache():
    with sf.translation_cache():
        yield


def flat(result):
    return list(result) if isinstance(result, tuple | list) else [result]


@testing.parameterize(*testing.product({"name": TABLE}))
class TestOp:
    def test_contiguous_float64(self, name):
        function, inputs = TABLE[name].function, TABLE[name].inputs(np.float64)
        second_order = any(out.dtype.kind == "f" for out in flat(function(*inputs)))
        testing.function_tester(function, function, inputs, second_order=second_order, half=False)

    def test_strided_float32_and_float16(self, name):
        function, inputs = TABLE[name].function, TABLE[name].inputs(np.float32, strided=True)
        testing.function_tester(function, function, inputs)

    def test_dtypes(self, name):
        function, inputs = TABLE[name].function, TABLE[name].inputs(np.float64)
        wide = [out.dtype for out in flat(function(*inputs))]
        for dtype in (np.float16, np.float32, np.float64):
            found = [out.dtype for out in flat(function(*(sf.to_tensor(x, dtype) for x in inputs)))]
            assert found == [dtype if each == np.float64 else each for each in wide]


@testing.parameterize(*({"name": name} for name in TABLE if TABLE[name].plain))
def test_plain_arrays(name):
    row = TABLE[name]
    function, count = row.function, len(row.shapes)
    assert_parity(
        lambda *xs: (function(*xs[:count]), function(*xs[count:])),
        lambda: (*row.inputs(np.float64), *row.inputs(np.float64, strided=True)),
    )


def test_every_gradient_rule_is_reached(monkeypatch):
    reached, backward = set(), OpStep.backward

    def spy(step, grads, walk):
        reached.add(step.op.name)
        return backward(step, grads, walk)

    def total(function):
        return lambda xs: sum((out * out * 1.0).sum() for out in flat(function(*xs)))

    monkeypatch.setattr(OpStep, "backward", spy)
    for row in TABLE.values():
        sf.grad(total(sf.grad(total(row.function))), 0)([row.inputs(np.float64)])
    wanted = {name for name, op in OPS.items() if op.grads}
    assert wanted - TESTED_WITH_THEIR_LAYERS - reached == set()
