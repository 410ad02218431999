"""Branches become If and loops become Loop, and one file takes every path."""

import numpy as np
import pytest

import stillframe as sf
from stillframe import nn
from tests.onnx_export.running import Exported


class Refiner(nn.Layer):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 4), nn.Linear(4, 4)

    @sf.capture_control_flow
    def forward(self, x):
        h = self.up(x) if x.sum() > 0 else -self.down(x)
        passes = 0
        while abs(h).max() > 0.3:
            h, passes = 0.5 * h + 0.1 * np.tanh(self.up(h)), passes + 1
        return h, passes


def test_a_model_with_a_branch_and_a_loop(tmp_path):
    sf.seed(0)
    model = Exported(tmp_path, Refiner(), sf.randn((3, 4)))
    assert {"If", "Loop"} <= model.op_types()
    counts = set()
    for n in (1, 3, 8):
        for scale in (-900, -2, 0.01, 2, 50):
            x = sf.rand((n, 4)) * scale
            model.check(x)
            counts.add(int(model(x)[1]))
    assert len(counts) > 3


def over_rows(x):
    total = np.zeros_like(x[0])
    for i in range(len(x)):
        total = total * 0.5 + x[i] * i
    return total


def writes_rows(x):
    y = x.copy()
    for i in range(1, len(x)):  # no pass at all for one row
        y[i] += y[i - 1]
    return y


def triangle(x):
    y = np.zeros_like(x)
    for i in range(len(x)):
        for j in range(i):
            y[i, j % 3] += x[:j].sum() - x[j:i, ::-1][0, 0]
    return y


def break_and_continue(x):
    for i in range(40):
        x = x * 0.8 + 1
        if x[0, 0] > x[0, 1]:
            continue
        x = x + i / 100
        if x.mean() > 4:
            break
    else:
        x = -x
    return x


def masks_in_arms(x):
    if x[0, 0] > 0:
        return x[x > 0].sum(), x
    elif x[0, 1] > 0:
        return x[x < 0].sum(), x * 2
    return x.max(), np.ones_like(x)


def a_count_from_data(x):
    for _ in range((x > 1).sum()):
        x = np.sin(x) + 0.5
    return x


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "function",
    [over_rows, writes_rows, triangle, break_and_continue, masks_in_arms, a_count_from_data],
)
def test_control_flow_at_any_batch_size(tmp_path, function, dtype):
    rng = np.random.default_rng(0)
    model = Exported(tmp_path, sf.capture_control_flow(function), np.ones((4, 3), dtype))
    assert {"If", "Loop"} & model.op_types()
    for n in (1, 1, 1, 2, 2, 4, 4, 7, 7):
        model.check(rng.standard_normal((n, 3)).astype(dtype))


def test_the_gradient_of_a_loop_reads_what_each_pass_stacked(tmp_path):
    @sf.capture_control_flow
    def loss(x):
        h = x[0] * x[0]
        for i in range(1, len(x)):
            h = np.tanh(h * x[i] + x.sum(0))
        return h.sum()

    gradient = sf.grad(loss)
    model = Exported(tmp_path, lambda x: gradient(x), sf.randn((4, 3)))
    assert "Loop" in model.op_types()
    for n in (1, 2, 6):
        model.check(sf.randn((n, 3)))
