import shutil

import pytest

import stillframe as sf
from stillframe.kernels.cpu import backend
from stillframe.kernels.cuda.backend import CudaProgram
from tests.cuda.emulator import Emulator, cubin


@pytest.fixture
def gpu(monkeypatch):
    """Sends the native back end's graphs to emulated CUDA. Their source must suit NVRTC too."""
    if not shutil.which("c++"):
        pytest.skip("the emulator needs a C++ compiler")
    pytest.importorskip("cuda.bindings.nvrtc")
    emulator = Emulator()
    monkeypatch.setattr(backend, "compile_graph", lambda graph: CudaProgram(graph, emulator))
    with sf.translation_cache():
        yield emulator
    assert emulator.sources
    assert all(cubin(source).startswith(b"\x7fELF") for source in emulator.sources)
