"""The functions taken from nnabla and Chainer give those libraries' values and gradients."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import stillframe as sf
import stillframe.nn.functional as F

GOLDEN = Path(__file__).parent.parent / "golden"
FUNCTIONS = {
    "binary_tanh": F.binary_tanh,
    "binary_sigmoid": F.binary_sigmoid,
    "global_average_pooling": F.global_average_pooling,
    "broadcast_like": lambda like, value, axis: F.broadcast_like(value, like, axis),
    "max_pool2d": lambda x, ksize, stride, pad, cover_all: F.max_pool2d(
        x, ksize, stride, pad, cover_all
    ),
}
CASES = [
    case
    for case in json.loads((GOLDEN / "golden.json").read_text())["cases"]
    # Chainer keeps a window that lies wholly in the padding. PyTorch drops it, and so do we.
    if case["op"] in FUNCTIONS and "empty_window" not in case["name"]
]


@pytest.fixture(scope="module")
def arrays():
    with np.load(GOLDEN / "golden.npz") as file:
        yield file


def assert_matches(found, expected):
    tolerance = 4 * np.finfo(expected.dtype).eps
    atol = tolerance * np.abs(expected).max()
    assert_allclose(found.detach().numpy(), expected, rtol=0, atol=atol, strict=True)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_reference_values(case, compiled, arrays):
    def step(dy, *inputs):
        out = FUNCTIONS[case["op"]](*inputs, **case["args"])
        out.backward(dy)
        return out.detach()

    layouts = [np.copy, lambda x: np.repeat(x, 2, -1)[..., ::2]]
    for layout in layouts[: 2 if case["op"] == "max_pool2d" else 1]:
        inputs = [sf.from_numpy(layout(arrays[key])) for key in case["inputs"]]
        for each in inputs:
            each.requires_grad = True
        with sf.translation_cache():
            run = sf.to_static(step, full_graph=True) if compiled else step
            out = run(sf.to_tensor(arrays[case["dy"][0]]), *inputs)
        assert_matches(out, arrays[case["outputs"][0]])
        for each, key in zip(inputs, case["grads"], strict=True):
            if key is None:
                assert each.grad is None
            else:
                assert_matches(each.grad, arrays[key])
