"""Outputs and gradients computed by nnabla and Chainer, for the cases that are array ops."""

import json
from pathlib import Path

import numpy as np
import pytest

import stillframe as sf
from stillframe import testing

HERE = Path(__file__).parent
LAYERS = "binary_tanh binary_sigmoid broadcast_like global_average_pooling max_pool2d".split()
CASES = [
    case
    for case in json.loads((HERE / "golden.json").read_text())["cases"]
    if case["op"] not in LAYERS and "upstream_bug" not in case
]
TOLERANCES = {"float16": 1e-3, "float32": 1e-5, "float64": 1e-12}


@pytest.fixture(scope="module")
def arrays():
    with np.load(HERE / "golden.npz") as archive:
        return dict(archive)


def assert_close(found, expected):
    assert found.shape == expected.shape and found.dtype in (expected.dtype, bool)
    tolerance = TOLERANCES[expected.dtype.name]
    np.testing.assert_allclose(found.detach().numpy(), expected, tolerance, tolerance)


@testing.inject_backend_tests(None, [{}, {"backend": "array"}, {"backend": "native"}])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
class TestGolden:
    def test_case(self, backend_config, case, arrays):
        function, in_place = getattr(sf, case["op"]), case["name"].endswith("/inplace")
        options = {k: tuple(v) if isinstance(v, list) else v for k, v in case["args"].items()}
        scalar = [options.pop("scalar")] if "scalar" in options else []

        def step(inputs, seeds):
            if in_place:
                target = inputs[0] * 1
                outputs = function(target, *inputs[1:], out=target)
            else:
                outputs = function(*inputs, *scalar, **options)
            outputs = outputs if isinstance(outputs, list) else [outputs]
            if seeds:
                terms = [(out * dy).sum() for out, dy in zip(outputs, seeds) if dy is not None]
                sum(terms).backward()
            return [out.detach() for out in outputs]

        inputs = [sf.to_tensor(arrays[key], requires_grad=True) for key in case["inputs"]]
        seeds = [key and sf.to_tensor(arrays[key]) for key in case["dy"] or ()]
        with sf.translation_cache():
            outputs = backend_config.wrap(step)(inputs, seeds)
        for found, key in zip(outputs, case["outputs"], strict=True):
            assert_close(found, arrays[key])
        for each, key in zip(inputs, case["grads"] or [None] * len(inputs), strict=True):
            if key is None:
                assert each.grad is None
            else:
                assert_close(each.grad, arrays[key])
