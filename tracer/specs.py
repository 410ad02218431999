"""Declaring the types of a function's arguments."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stillframe.runtime import devices
from stillframe.runtime.tensor import Tensor


@dataclass(frozen=True, init=False)
class InputSpec:
    """An array or Tensor argument. A size of None is free: one translation serves any."""

    shape: tuple[int | None, ...]
    dtype: np.dtype[Any]

    def __init__(self, shape: Sequence[int | None], dtype: Any = "float32") -> None:
        if not all(n is None or (isinstance(n, int | np.integer) and n >= 0) for n in shape):
            raise ValueError(f"each size must be None or an int of at least 0, not {shape}")
        object.__setattr__(self, "shape", tuple(shape))
        object.__setattr__(self, "dtype", np.dtype(dtype))

    def check(self, name: str, value: Any) -> None:
        if not (isinstance(value, Tensor) or devices.is_array(value)):
            raise TypeError(
                f"input_spec says that {name} is an array, but it is a {type(value).__name__}"
            )
        if value.dtype != self.dtype:
            raise TypeError(f"input_spec says that {name} is {self.dtype}, but it is {value.dtype}")
        pairs = zip(self.shape, value.shape)
        if len(self.shape) != value.ndim or any(n is not None and n != size for n, size in pairs):
            raise ValueError(
                f"input_spec says that {name} has shape {self.shape}, but it has {value.shape}"
            )


@dataclass(frozen=True)
class Declaration:
    """The specs of one function, each with its parameter's position and name."""

    specs: tuple[tuple[int, str, InputSpec], ...]

    @staticmethod
    def of(
        function: Any, specs: Sequence[InputSpec | None], is_method: bool = False
    ) -> Declaration:
        """They go with the parameters in order, leaving out `self`. None declares nothing."""
        if not isinstance(specs, list | tuple) or not all(
            isinstance(s, InputSpec | None) for s in specs
        ):
            raise TypeError("input_spec must be a list with an InputSpec or None for each argument")
        parameters = inspect.signature(function).parameters.values()
        names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        first = int(is_method or names[:1] in (["self"], ["cls"]))
        if first + len(specs) > len(names) and all(p.kind != p.VAR_POSITIONAL for p in parameters):
            raise TypeError(
                f"input_spec has {len(specs)} entries for {len(names) - first} parameters"
            )
        names += [f"argument {at}" for at in range(len(names), first + len(specs))]
        return Declaration(tuple((at, names[at], s) for at, s in enumerate(specs, first) if s))

    def _given(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[tuple[Any, ...]]:
        for at, name, spec in self.specs:
            if at < len(args) or name in kwargs:
                yield spec, name, args[at] if at < len(args) else kwargs[name]

    def check(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        for spec, name, value in self._given(args, kwargs):
            spec.check(name, value)

    def free_axes(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[int, list[int]]:
        """By the id of each argument."""
        return {
            id(value): [axis for axis, size in enumerate(spec.shape) if size is None]
            for spec, _, value in self._given(args, kwargs)
        }
