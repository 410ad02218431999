import os
import tempfile

import pytest

from stillframe.tracer.sites import Site


def pytest_addoption(parser):
    parser.addoption("--cuda", action="store_true", help="test on the GPU too; fail without one")
    parser.addoption(
        "--cuda-imitation", action="store_true", help="--cuda, on an imitation of CuPy"
    )


def pytest_configure(config):
    if config.option.cuda or config.option.cuda_imitation:
        from tests.cuda.injection import Injection

        config.pluginmanager.register(Injection(imitated=config.option.cuda_imitation))


@pytest.fixture(scope="session", autouse=True)
def private_code_cache():
    with tempfile.TemporaryDirectory() as folder:
        os.environ["STILLFRAME_CACHE_DIR"] = folder
        yield


@pytest.fixture
def python_runs(monkeypatch):
    """The sites at which a call was handed to Python, as when a check in its graph failed."""
    runs, original = [], Site.in_python

    def counting(self, *values):
        runs.append(self.where)
        return original(self, *values)

    monkeypatch.setattr(Site, "in_python", counting)
    return runs
