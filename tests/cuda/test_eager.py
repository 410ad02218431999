"""Eager Tensors on a GPU, where CuPy differs from NumPy."""

import copy

import numpy as np
import pytest

import stillframe as sf
from stillframe import nn, optim
from stillframe.runtime import devices


def test_the_last_write_to_a_position_stays(cupy):
    def put(place):
        x, at = sf.zeros((3, 2, 2), device=place), np.arange(600) % 3
        y = sf.to_tensor(np.arange(1200.0).reshape(600, 2), np.float32, place, requires_grad=True)
        x[at, at // 2] = y
        x.sum().backward()
        return x.tolist(), y.grad.tolist()

    assert put("cuda") == put("cpu")


@pytest.mark.parametrize("dtype", "bool int8 uint16 int64 complex64".split())
def test_sums_into_repeated_positions(cupy, dtype):
    x, expected = sf.zeros(2, dtype, device="cuda"), np.zeros(2, dtype)
    for target in (x, expected):
        np.add.at(target, [0] * 300, np.ones((), dtype)[()])
    assert x.tolist() == expected.tolist()


def test_an_integer_tensor_is_a_size(cupy):
    assert range(sf.to_tensor(3, device="cuda")) == range(3)


@pytest.mark.parametrize(
    "function",
    [np.exp, np.argmax, np.median, np.sort, copy.deepcopy, sf.from_dlpack, lambda x: x[x > 2]],
)
def test_results_stay_on_the_second_gpu(imitated, function):
    x = sf.to_tensor([3.0, 1.0, 4.0])
    found = function(x.to("cuda:1"))
    assert found.device == "cuda:1" and found.tolist() == function(x).tolist()


@pytest.mark.parametrize("compiled", [False, True])
def test_training_on_the_second_gpu(imitated, compiled):
    def losses(place):
        sf.seed(0)
        model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.MaxPool2d(2), nn.GELU())
        x = sf.randn((2, 1, 6, 6)).to(place)
        opt = optim.AdamW(model.to(place).parameters())
        forward = sf.to_static(lambda x: model(x), "array") if compiled else model
        for _ in range(3):
            opt.zero_grad()
            loss = forward(x).sum()
            loss.backward()
            opt.step()
            assert loss.device == devices.parse(place)
            yield loss.item()

    np.testing.assert_allclose([*losses("cuda:1")], [*losses("cpu")], rtol=1e-5)
