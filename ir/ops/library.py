"""Calls to pure NumPy functions that have no native form."""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from stillframe.ir.op import Op
from stillframe.ir.types import ArrayType


class Operand(NamedTuple):
    """Stands for an array among a library call's arguments."""

    position: int

    def __repr__(self) -> str:
        return f"#{self.position}"


class Arguments:
    """A call's constant arguments, with an `Operand` wherever an array goes."""

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs

    def call(self, xp: Any, function: str, arrays: Sequence[Any]) -> Any:
        target = _finder(function)(xp)
        if not self.kwargs:
            return target(*_filled(self.args, arrays))
        kwargs = dict(zip(self.kwargs, _filled(self.kwargs.values(), arrays)))
        return target(*_filled(self.args, arrays), **kwargs)

    def __repr__(self) -> str:
        named = (f"{name}={value!r}" for name, value in self.kwargs.items())
        return f"({', '.join((*map(repr, self.args), *named))})"


_finder = functools.cache(operator.attrgetter)


def _filled(values: Iterable[Any], arrays: Sequence[Any]) -> list[Any]:
    filled = []
    for value in values:
        kind = type(value)
        if kind is tuple or kind is list:
            value = kind(_filled(value, arrays))
        filled.append(arrays[value.position] if kind is Operand else value)
    return filled


def _call(xp: Any, *arrays: Any, function: str, arguments: Arguments, type: Any) -> Any:
    value = arguments.call(xp, function, arrays)
    is_one = isinstance(type, ArrayType)
    found = (value.dtype, value.shape) if is_one else tuple((x.dtype, x.shape) for x in value)
    if found != type:
        raise ValueError(f"{function} did not give {type}")
    return value


library = Op(
    name="library",
    infer=lambda *types, function, arguments, type: type,
    array=_call,
    may_fail=True,
)
