"""What a value must have in common on all paths through a branch or a loop to be one node."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from stillframe.ir.graph import Node
from stillframe.ir.ops.sources import constant, literal
from stillframe.ir.ops.views import broadcast
from stillframe.ir.sizes import Shape, is_local
from stillframe.ir.types import BOOL, ArrayType, DType, same_shape
from stillframe.runtime import numbers
from stillframe.runtime.array import Array
from stillframe.runtime.branching import mismatch
from stillframe.runtime.modes import open_recording
from stillframe.runtime.numbers import Number
from stillframe.runtime.plain import PlainArray, PlainScalar
from stillframe.runtime.promotion import PYTHON_KINDS, as_array, leader
from stillframe.runtime.tensor import Tensor


class Either(PlainScalar):
    """A scalar whose class depends on the path taken, as a sum that began as 0.0 may be empty.

    Where `is_weak`, it is a Python number that `strong` holds exactly. The tracer applies an
    operation to both alternatives, so the runtime never sees one of these.
    """

    def __init__(self, strong: PlainScalar, is_weak: Array, weak_kind: type[Number]) -> None:
        super().__init__(strong._value())
        self.strong, self.is_weak, self.weak_kind = strong, is_weak, weak_kind

    @property
    def _python_type(self) -> type:
        return self.strong._python_type

    @property
    def weak(self) -> Number:
        return self.weak_kind(_converted(self.strong._as_array(), self.weak_kind.python))


class Form(NamedTuple):
    kind: type[Any]
    dtype: DType
    shape: Shape = ()
    weak_kind: type[Number] | None = None

    @staticmethod
    def of(value: Any) -> Form | None:
        """None for what is neither an array nor a number."""
        if isinstance(value, Either):
            return Form(type(value.strong), value.dtype, (), value.weak_kind)
        if isinstance(value, Array):
            return Form(Tensor if isinstance(value, Tensor) else type(value), *value._data.type)
        if type(value) in PYTHON_KINDS:
            dtype = numbers.dtype_of(value)
            fits = type(value) is not int or -(2**63) <= value < 2**63
            return Form(numbers.BY_KIND[dtype.kind], dtype) if fits else None
        return Form(PlainScalar, value.dtype) if isinstance(value, np.number | np.bool_) else None

    def common(self, other: Form) -> Form | None:
        """A form that holds the values of both."""
        if (self.kind, self.dtype) == (other.kind, other.dtype):
            weak = {self.weak_kind, other.weak_kind} - {None}
            # A size that one path has bound means nothing on another.
            fits = self.shape == other.shape or (
                not is_local((self.shape, other.shape)) and same_shape(self.shape, other.shape)
            )
            return (
                self._replace(weak_kind=next(iter(weak), None)) if fits and len(weak) < 2 else None
            )
        for narrow, wide in ((self, other), (other, self)):
            scalars = issubclass(narrow.kind, Number) and issubclass(wide.kind, PlainScalar)
            ranks = ["buifc".index(each.dtype.kind.replace("u", "i")) for each in (narrow, wide)]
            free = narrow.weak_kind is None and wide.weak_kind in (None, narrow.kind)
            if (
                scalars
                and free
                and ranks[0] <= ranks[1]
                and (wide.dtype.kind != "c" or ranks[0] == 4)
            ):
                return wide._replace(weak_kind=narrow.kind)
        return None

    def split(self, value: Any) -> list[Any]:
        """The arrays that hold a value in this form. None stands for any value."""
        if value is None:
            return [_blank(self), *([_flag(False)] if self.weak_kind else [])]
        if isinstance(value, Either):
            return [value.strong, value.is_weak]
        given = Form.of(value)
        is_weak = given is not None and given.kind is self.weak_kind
        if is_weak or not isinstance(value, Array):
            assert given is not None
            value = self.kind(_exactly(value, given.dtype, self.dtype))
        return [value, _flag(is_weak)] if self.weak_kind else [value]

    def assemble(self, arrays: Iterator[Any]) -> Any:
        value = next(arrays)
        return Either(value, next(arrays), self.weak_kind) if self.weak_kind else value

    def __str__(self) -> str:
        if issubclass(self.kind, Number):
            return f"a Python {self.kind.python.__name__}"
        name = {Tensor: "Tensor", PlainScalar: "scalar"}.get(self.kind, "array")
        return f"a {ArrayType(self.dtype, self.shape)} {name}"


def _converted(value: Any, dtype: Any) -> Node:
    node: Node = as_array(value, leader(), dtype)._value()
    return node


def _exactly(number: Any, own: DType, dtype: DType) -> Node:
    if own == dtype or own == BOOL:
        return _converted(number, dtype)
    if type(number) in (int, float):
        with np.errstate(all="ignore"):
            fits = abs(number) < 2**63 or dtype.kind == "f"
            fits = fits and np.array(number).astype(dtype).item() == number
    else:
        fits = own.kind == "i"
    if not fits:
        raise mismatch(f"a Python number on one path may not fit the {dtype} on another")
    converted = PlainArray(_converted(number, dtype))
    if type(number) not in (int, float):
        open_recording().expect((converted.astype(own) == number)._value())
    node: Node = converted._value()
    return node


def _flag(truth: bool) -> PlainScalar:
    return PlainScalar(_converted(truth, BOOL))


def _blank(form: Form) -> Any:
    zero = Node(constant, **literal(np.zeros((), form.dtype)))
    return form.kind(Node(broadcast, zero, to=form.shape))
