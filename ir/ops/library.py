"""Calls to pure NumPy functions that have no native form."""

from collections.abc import Sequence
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
        def fill(value: Any) -> Any:
            if isinstance(value, Operand):
                return arrays[value.position]
            return type(value)(map(fill, value)) if type(value) in (tuple, list) else value

        target = xp
        for name in function.split("."):
            target = getattr(target, name)
        return target(*map(fill, self.args), **{k: fill(v) for k, v in self.kwargs.items()})

    def __repr__(self) -> str:
        named = (f"{name}={value!r}" for name, value in self.kwargs.items())
        return f"({', '.join((*map(repr, self.args), *named))})"


def _call(xp: Any, *arrays: Any, function: str, arguments: Arguments, type: Any) -> Any:
    value = arguments.call(xp, function, arrays)
    pairs = [(value, type)] if isinstance(type, ArrayType) else zip(value, type, strict=True)
    if any((each.dtype, each.shape) != expected for each, expected in pairs):
        raise ValueError(f"{function} did not give {type}")
    return value


library = Op(
    name="library",
    infer=lambda *types, function, arguments, type: type,
    array=_call,
    may_fail=True,
)
