"""`pytest --cuda`: what the suite tests through `stillframe.testing`, it tests on a GPU too."""

import shutil
import sys
from importlib.util import find_spec

import pytest

from stillframe.runtime import devices
from tests.cuda.imitation import imitate


def why_no_gpu():
    try:
        devices.run_on("cuda:0", lambda xp: xp.empty(1))
    except RuntimeError as error:
        return str(error)
    return None


def why_no_emulator():
    if not shutil.which("c++"):
        return "the emulator needs a C++ compiler"
    if not (find_spec("cuda") and find_spec("cuda.bindings")):
        return "the emulator's tests need NVRTC: pip install cuda-bindings nvidia-cuda-nvrtc"
    return None


class Injection:
    """A pytest plugin. Each test with a `backend_config` or a `function_tester` is repeated."""

    def __init__(self, imitated):
        self.patches = pytest.MonkeyPatch()
        if imitated:
            self.patches.setitem(sys.modules, "cupy", imitate())
        if reason := why_no_emulator() if imitated else why_no_gpu():
            raise pytest.UsageError(f"--cuda cannot run: {reason}")

    def pytest_unconfigure(self):
        self.patches.undo()

    def pytest_generate_tests(self, metafunc):
        names = (*metafunc.fixturenames, *metafunc.function.__code__.co_names)
        is_of_the_testers = metafunc.module.__name__.endswith("test_testing")
        if {"backend_config", "function_tester"} & {*names} and not is_of_the_testers:
            metafunc.parametrize("default_device", ["cpu", "cuda"], indirect=True)

    @pytest.fixture(autouse=True)
    def default_device(self, request, monkeypatch):
        """Where a Tensor is made if the test does not say."""
        if getattr(request, "param", None) == "cuda":
            parse = devices.parse
            monkeypatch.setattr(devices, "parse", lambda device: parse(device or "cuda"))
