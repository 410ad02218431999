import shutil

import pytest

import stillframe as sf
from stillframe.kernels.cpu import backend
from stillframe.kernels.cuda.backend import CudaProgram
from tests.cuda.emulator import Emulator, cubin


@pytest.fixture
def emulator():
    """Whatever source it is given must suit NVRTC too."""
    if not shutil.which("c++"):
        pytest.skip("the emulator needs a C++ compiler")
    pytest.importorskip("cuda.bindings.nvrtc")
    emulator = Emulator()
    with sf.translation_cache():
        yield emulator
    assert all(cubin(source).startswith(b"\x7fELF") for source in emulator.sources)


@pytest.fixture
def gpu(emulator, monkeypatch):
    """Sends the native back end's graphs to emulated CUDA."""
    monkeypatch.setattr(backend, "compile_graph", lambda graph: CudaProgram(graph, emulator))
    yield emulator
    assert emulator.sources
