import os
import tempfile

import pytest

from stillframe.tracer.sites import Site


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
