"""Checking a compiled function against the original."""

import copy
from collections.abc import Callable
from typing import Any

from stillframe.compiling import to_static
from stillframe.random import get_rng_state, set_rng_state
from stillframe.testing.comparison import assert_same


def assert_results(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Assert that `to_static(fn)` returns what `fn` returns, and leaves the arguments as it does.

    Each runs on its own deep copy of the arguments, and draws the same random numbers on the CPU.
    What `fn` reaches in other ways, such as its globals or its `self`, is shared by both runs.
    """
    eager_args, eager_kwargs = copy.deepcopy((args, kwargs))
    compiled_args, compiled_kwargs = copy.deepcopy((args, kwargs))
    position = get_rng_state()
    expected = fn(*eager_args, **eager_kwargs)
    set_rng_state(position)
    actual = to_static(fn)(*compiled_args, **compiled_kwargs)
    assert_same(actual, expected, "result")
    assert_same(compiled_args, eager_args, "args")
    assert_same(compiled_kwargs, eager_kwargs, "kwargs")
