"""CuPy arrays, and Tensors on "cuda". On an imitation of CuPy, and with `--cuda` on a GPU."""

import numpy as np
import pytest

import stillframe as sf
from stillframe import nn, optim
from stillframe.runtime import devices
from tests.tracer.parity import BACKENDS


@pytest.mark.parametrize("backend", BACKENDS)
def test_cupy_calls_are_traced(cupy, backend, python_runs):
    def relax(u, rate):
        xp = cupy.get_array_module(u)
        first, total = u[0], xp.zeros(3)
        for i in range(20):
            u[1:] += rate * cupy.tanh(u[:-1])
            total += np.sum(u) * i
        u[0] = 9
        return first, total, xp.sum(u[u > 2]), isinstance(u, cupy.ndarray), u[::2]

    expected = relax(cupy.arange(6.0), np.float64(0.1))
    with sf.translation_cache() as cache:
        actual = sf.to_static(relax, backend, full_graph=True)(cupy.arange(6.0), np.float64(0.1))
    assert cache.graphs and not python_runs
    assert list(map(type, actual)) == list(map(type, expected)) and actual[3]
    for at in (0, 1, 2, 4):
        np.testing.assert_allclose(actual[at].get(), expected[at].get())


def test_methods_of_ufuncs_are_traced(cupy, python_runs):
    @sf.to_static(full_graph=True)
    def count(x, at):
        cupy.add.at(x, at, 1)
        return cupy.add.reduce(x)

    x = cupy.zeros(3)
    assert count(x, cupy.array([2, 0, 2])).item() == 3 and x.tolist() == [1, 0, 2]
    assert not python_runs


def test_no_driver_says_so(imitated, monkeypatch):
    def count():
        raise RuntimeError("cudaErrorInsufficientDriver")

    monkeypatch.setattr(devices.namespace("cuda").cuda.runtime, "getDeviceCount", count)
    with pytest.raises(RuntimeError, match="needs an NVIDIA GPU and its driver"):
        sf.ones(1).to("cuda")


def test_a_device_has_one_name():
    assert [*map(devices.parse, ("cuda", "cuda:00", "cuda:01"))] == ["cuda:0", "cuda:0", "cuda:1"]


def test_leaving_the_gpu_is_a_break(cupy):
    result = sf.to_static(lambda x: (x * 2).get() + np.ones(2))(cupy.ones(2))
    assert type(result) is np.ndarray and result.tolist() == [3, 3]


@pytest.mark.parametrize(
    "jit", [lambda f: f, sf.to_static(full_graph=True)], ids=["eager", "compiled"]
)
def test_training_matches_the_cpu(cupy, jit):
    def losses(place):
        sf.seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Dropout(0.1), nn.Linear(8, 3)).to(
            place
        )
        opt, x = optim.Adam(model.parameters(), 0.01), sf.randn((5, 4)).to(place)
        sf.seed(1)
        sf.rand(1, device=place)

        @jit
        def step(x, y):
            opt.zero_grad()
            loss = nn.functional.cross_entropy(model(x), y)
            loss.backward()
            opt.step()
            return loss

        found = [step(x, sf.arange(5, device=place) % 3) for _ in range(4)]
        assert found[0].device == devices.parse(place)
        return [each.item() for each in found]

    np.testing.assert_allclose(losses("cuda"), losses("cpu"), rtol=1e-5)


@pytest.mark.parametrize("jit", [lambda f: f, sf.to_static], ids=["eager", "compiled"])
def test_errors(cupy, jit):
    x = sf.ones(3, device="cuda")
    with pytest.raises(ValueError, match=r"cuda:0 and on cpu|cpu and on cuda:0"):
        jit(lambda a, b: a + b)(x, sf.ones(3))
    with pytest.raises(IndexError):
        jit(lambda a, at: a[at])(x, sf.arange(4, device="cuda"))
    with pytest.raises(MemoryError):
        jit(lambda a: sf.ones(2**46, device="cuda") * a[0])(x)
    with pytest.raises(RuntimeError, match="cuda:99"):
        x.to("cuda:99")
    assert (x + 1).tolist() == [2, 2, 2]


@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_dlpack_shares_memory_with_pytorch(place, request):
    torch = pytest.importorskip("torch")
    if place == "cuda" and not (request.config.option.cuda and torch.cuda.is_available()):
        pytest.skip("needs a GPU and PyTorch's CUDA build: run pytest --cuda")
    ours, theirs = sf.zeros(2, device=place), torch.zeros(2, device=place)
    torch.from_dlpack(ours)[0] = 1
    sf.from_dlpack(theirs)[1] = 2
    assert ours.tolist() == [1, 0] and theirs.tolist() == [0, 2]
