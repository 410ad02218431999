"""What it takes to declare an op. Eager mode, autodiff and every back end read these records."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np

from stillframe.ir.types import DType

# A Tensor, inside a gradient rule. The runtime defines it, so the IR knows it only by use.
Value: TypeAlias = Any

# A gradient rule names what it needs, and only that is kept alive for the backward pass:
#   g          the gradient of the result      out          the result
#   x, y, z    the first three operands        indices      the operands after those with rules
#   shapes     the shapes of all operands      position     which operand is being differentiated
#   shape      the shape of that operand       other names  the op's attributes
# Broadcast axes are summed away, and the dtype is restored, after the rule has run.
Rule: TypeAlias = Callable[..., Value]

OPS: dict[str, Op] = {}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Op:
    name: str
    infer: Callable[..., Any]  # (*operand types, **attributes) -> a type, or a tuple of types
    array: Callable[..., Any]  # (xp, *arrays, **attributes), where xp is NumPy or CuPy
    grads: tuple[Rule | None, ...] = ()  # one per operand; None where the gradient is zero
    variadic: bool = False  # the last rule serves all remaining operands
    may_fail: bool = False  # on some data; the node then runs even if its result is unused
    binds: tuple[str, ...] = ()  # the attributes that are local symbols, which it gives values
    show: Callable[..., str | None] | None = None  # (**attributes) -> how to print it in place

    # Supplied by the runtime: applies an op to Tensors, making results like the first argument.
    dispatch: ClassVar[Callable[[Value, Op, tuple[Value, ...], Mapping[str, Any]], Value]]

    def __post_init__(self) -> None:
        if OPS.setdefault(self.name, self) is not self:
            raise ValueError(f"the op {self.name} is declared twice")

    def __call__(self, *operands: Value, **attrs: Any) -> Value:
        return Op.dispatch(operands[0], self, operands, attrs)

    def like(self, other: Value, **attrs: Any) -> Value:
        """Apply an op that has no operands, on the device of `other`."""
        return Op.dispatch(other, self, (), attrs)

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Elementwise(Op):
    """Each result element depends on the matching element of each broadcast operand."""

    ufunc: np.ufunc | None = None  # whose promotion rules and public name the op takes
    scalar: Callable[..., Any] | None = None  # (k, *elements, **attributes); see `scalar.Emitter`
    kinds: str = "biuf"  # the dtype kinds that `scalar` is right for
    function: str | None = None  # the C math function, if `scalar` only calls one

    def has_form_for(self, dtypes: Sequence[DType]) -> bool:
        """Whether `scalar` serves operands of these dtypes."""
        uniform = self.ufunc is None or len(set(dtypes)) == 1
        return self.scalar is not None and uniform and all(d.kind in self.kinds for d in dtypes)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class View(Op):
    """Shows its operand's elements at other positions."""

    # (result index, operand shape, **attributes) -> operand index, or None if that is not affine
    index: Callable[..., tuple[Any, ...] | None]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Reduction(Op):
    """Folds the attribute `axes` away, leaving each with size 1."""

    combine: Elementwise
    start: Callable[[DType], Any]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Component(View, Elementwise):
    """A view of one part of each element. Kernels compute it, as its dtype is another."""
