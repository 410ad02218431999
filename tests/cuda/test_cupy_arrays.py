"""CuPy arrays, and Tensors on "cuda". Without a GPU these run on an imitation of CuPy."""

import contextlib
import functools
import sys
import types

import numpy as np
import pytest

import stillframe as sf
from stillframe import nn, optim
from stillframe.kernels.cuda import device
from stillframe.runtime import devices
from tests.tracer.parity import BACKENDS


class Imitation(np.ndarray):
    """As in CuPy, there are no scalars."""

    device = types.SimpleNamespace(id=0)

    def get(self):
        return np.array(self)

    def __array_wrap__(self, array, context=None, return_scalar=False):
        return np.asarray(array).view(Imitation)

    def __getitem__(self, key):
        key = key if isinstance(key, tuple) else (key,)
        return super().__getitem__(key if any(k is ... for k in key) else (*key, ...))


def imitate_cupy():
    def on_device(function):
        def call(*args, **kwargs):
            result = function(*args, **kwargs)
            is_array = isinstance(result, np.ndarray | np.generic) and type(result) is not Imitation
            return np.asarray(result).view(Imitation) if is_array else result

        return functools.update_wrapper(call, function, ("__name__",), ())

    cupy = types.ModuleType("cupy")
    for name, value in vars(np).items():
        is_function = callable(value) and not isinstance(value, type)
        if not name.startswith("_"):
            setattr(
                cupy,
                name,
                on_device(value) if is_function and hasattr(value, "__name__") else value,
            )
    cupy.asarray = lambda x, **k: (
        x if type(x) is Imitation and x.flags.c_contiguous else np.asarray(x, **k).view(Imitation)
    )
    cupy.add.at, cupy.ndarray = np.add.at, Imitation
    cupy.get_array_module = lambda x: cupy if type(x) is Imitation else np
    runtime = types.SimpleNamespace(getDevice=lambda: 0, getDeviceCount=lambda: 1)
    cupy.cuda = types.SimpleNamespace(
        Device=lambda number: contextlib.nullcontext(), runtime=runtime
    )
    return cupy


@pytest.fixture(params=["imitation", "gpu"])
def cupy(request, monkeypatch):
    if request.param == "gpu":
        real = pytest.importorskip("cupy", reason="needs CuPy and a GPU")
        if not real.is_available():
            pytest.skip("needs a GPU")
        yield real
        return
    emulator = request.getfixturevalue("emulator")
    emulator.xp = imitate_cupy()
    monkeypatch.setitem(sys.modules, "cupy", emulator.xp)
    monkeypatch.setattr(device, "Device", lambda: emulator)
    yield emulator.xp
    sf.random._counters.pop("cuda:0", None)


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


def test_dlpack_shares_memory_with_pytorch():
    torch = pytest.importorskip("torch")
    for place in ["cpu", *["cuda"] * torch.cuda.is_available()]:
        ours, theirs = sf.zeros(2, device=place), torch.zeros(2, device=place)
        torch.from_dlpack(ours)[0] = 1
        sf.from_dlpack(theirs)[1] = 2
        assert ours.tolist() == [1, 0] and theirs.tolist() == [0, 2]
