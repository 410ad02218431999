import os
import tempfile

import pytest


@pytest.fixture(scope="session", autouse=True)
def private_code_cache():
    with tempfile.TemporaryDirectory() as folder:
        os.environ["STILLFRAME_CACHE_DIR"] = folder
        yield
