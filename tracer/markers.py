"""Wrappers that tell the tracer how to treat a call. It knows them by their code."""

import functools
from collections.abc import Callable
from types import CodeType
from typing import ParamSpec, TypeVar

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

TRANSPARENT_CODES: list[CodeType] = []  # of wrappers that mean the same as their `__wrapped__`


def capture_control_flow(
    function: Callable[_Parameters, _Result],
) -> Callable[_Parameters, _Result]:
    """Keep branches on array values in the graph, here and in everything that this calls."""

    def capturing(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        return function(*args, **kwargs)

    return like(function, capturing)


def not_to_static(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Always run this function in Python. A call to it is a graph break."""

    def eager(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        return function(*args, **kwargs)

    return like(function, eager)


def like(
    original: object, wrapper: Callable[_Parameters, _Result]
) -> Callable[_Parameters, _Result]:
    """`functools.wraps`, which for a callable object would also copy all of its attributes."""
    if not callable(original):
        raise TypeError(f"expected a function, a method or a Layer, not {type(original).__name__}")
    updated = functools.WRAPPER_UPDATES if hasattr(original, "__code__") else ()
    return functools.update_wrapper(wrapper, original, updated=updated)


CAPTURING_CODE, EAGER_CODE = (
    mark(print).__code__ for mark in (capture_control_flow, not_to_static)
)
