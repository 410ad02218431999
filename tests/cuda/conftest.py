import sys

import pytest

import stillframe as sf
from stillframe.kernels.cpu import backend
from tests.cuda import imitation
from tests.cuda.injection import why_no_emulator
from tests.cuda.routing import on_the_gpu


@pytest.fixture(autouse=True)
def nothing_from_another_cupy(monkeypatch):
    monkeypatch.setattr(sf.random, "_counters", {"cpu": sf.random._counters["cpu"]})
    with sf.translation_cache():
        yield


@pytest.fixture
def imitated(monkeypatch):
    """Puts the imitation in CuPy's place, and gives its log."""
    if reason := why_no_emulator():
        pytest.skip(reason)
    monkeypatch.setitem(sys.modules, "cupy", imitation.imitate())
    return imitation.state


@pytest.fixture(params=["imitation", "gpu"])
def cupy(request):
    if request.param == "imitation":
        request.getfixturevalue("imitated")
    elif not (request.config.option.cuda or request.config.option.cuda_imitation):
        pytest.skip("needs a GPU: run pytest --cuda")
    return sys.modules["cupy"]


@pytest.fixture
def gpu(cupy, monkeypatch):
    """Sends the graphs of arrays on the CPU to the CUDA back end."""
    graphs = []
    monkeypatch.setattr(backend, "compile_graph", lambda g: graphs.append(g) or on_the_gpu(g))
    yield
    assert graphs
