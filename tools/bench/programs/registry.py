"""Each program comes with a function that makes its arguments, at a scale where 1 is usual."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Program(NamedTuple):
    function: Callable[..., Any]
    make: Callable[..., tuple[Any, ...]]

    def arguments(self, scale: float = 1, odd: bool = False) -> tuple[Any, ...]:
        return self.make(np.random.default_rng(0), lambda size: max(round(size * scale), 6) | odd)


PROGRAMS: dict[str, Program] = {}


def program(make: Callable[..., tuple[Any, ...]]) -> Callable[[Any], Any]:
    """`make(rng, n)` gives the arguments, where `n(size)` is that size to scale."""

    def register(function: Any) -> Any:
        PROGRAMS[function.__name__.replace("_", "-")] = Program(function, make)
        return function

    return register
