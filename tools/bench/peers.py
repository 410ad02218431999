"""Importing the peers, set up to do their best."""

import atexit
import functools
import importlib
import os
import shutil
import tempfile
from typing import Any


class MissingPeer(Exception):
    pass


def _load(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise MissingPeer(name) from error


@functools.cache
def load_jax() -> Any:
    jax = _load("jax")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # the hand-over outlasts small work
    return jax


@functools.cache
def load_torch() -> Any:
    # A first call should include compiling, not a hit in the disk cache of an earlier run.
    if "TORCHINDUCTOR_CACHE_DIR" not in os.environ:
        cache = os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp(prefix="inductor-")
        atexit.register(shutil.rmtree, cache, ignore_errors=True)
    return _load("torch")
