import sys

import pytest

import stillframe as sf

WAYS = [
    lambda device: sf.ones(1).to(device),
    lambda device: sf.zeros(1, device=device),
    lambda device: sf.to_tensor([1], device=device),
    lambda device: sf.randn(1, device=device),
]


def test_moving_to_the_same_device_is_free():
    x = sf.ones(1)
    assert x.device == "cpu" and x.to("cpu") is x


@pytest.mark.parametrize("make", WAYS)
@pytest.mark.parametrize("device", ["gpu", "cuda:", "cuda:-1", "CPU", 0, 1.5])
def test_an_unknown_device_is_named(make, device):
    with pytest.raises(ValueError, match=r'unknown device .*: use "cpu"'):
        make(device)


@pytest.mark.parametrize("make", WAYS)
def test_cuda_without_cupy_says_what_to_install(make, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(RuntimeError, match="pip install cupy"):
        make("cuda")


def test_to_takes_a_dtype():
    x = sf.ones(2)
    assert x.to(sf.float32) is x and x.to(sf.float64).dtype == sf.float64


def test_a_tensor_is_made_from_anything_that_numpy_can_convert():
    class Foreign:
        def __array__(self, dtype=None, copy=None):
            return sf.arange(3).numpy()

    assert sf.to_tensor(Foreign()).tolist() == [0, 1, 2]
