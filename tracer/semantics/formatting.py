"""Formatting that reaches the user's objects: `%`, `str.format`, and the text of containers."""

from typing import Any

from stillframe.runtime.array import Array
from stillframe.runtime.modes import Untraceable
from stillframe.tracer.interpreter import Tracer, handles
from stillframe.tracer.kinds import is_a
from stillframe.tracer.semantics.iteration import reentering
from stillframe.tracer.semantics.scalars import fold
from stillframe.tracer.values import (
    Raised,
    is_named,
    is_self_contained,
    natively,
    unsupported,
    would_raise,
)


class _Shown:
    """Lets a builtin ask for the text of one of the tracer's values."""

    def __init__(self, t: Tracer, value: Any) -> None:
        self.__text = reentering(lambda how, *spec: t.pin(t.use(t.call(how, value, *spec))))

    def __repr__(self) -> Any:
        return self.__text(repr)

    def __str__(self) -> Any:
        return self.__text(str)

    def __format__(self, spec: str) -> Any:
        return self.__text(format, spec)


def _showable(t: Tracer, value: Any) -> Any:
    value = t.pin(t.use(value))
    if is_self_contained(value) or is_named(value):
        return value
    if type(value) in (list, tuple):
        return type(value)(_showable(t, item) for item in t.contents(value))
    if type(value) is dict:
        return {_showable(t, k): _showable(t, item) for k, item in t.contents(value).items()}
    if is_a(value, Array | tuple | list | dict | set | frozenset):
        raise unsupported(f"formatting a {type(value).__name__} in this way")
    return _Shown(t, value)


def formatted(t: Tracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return fold(t, function, *args, **kwargs)
    except Untraceable as problem:
        if problem.kind != "unsupported":
            raise
    args, kwargs = _showable(t, args), _showable(t, kwargs)
    try:
        return natively(function, *args, **kwargs)
    except Raised:
        raise would_raise("the format needs more of an object than its text") from None


def _register(method: Any) -> None:
    handles(method)(lambda t, /, *args, **kwargs: formatted(t, method, *args, **kwargs))


_register(str.format)
_register(str.__mod__)
