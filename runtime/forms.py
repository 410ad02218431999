"""What a value must have in common on all paths through a branch or a loop to be one node."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from stillframe.ir.graph import Node
from stillframe.ir.ops.sources import constant, literal
from stillframe.ir.ops.views import broadcast
from stillframe.ir.sizes import Shape, Symbolic, is_local
from stillframe.ir.types import BOOL, ArrayType, DType, same_shape
from stillframe.runtime import numbers
from stillframe.runtime.array import Array
from stillframe.runtime.branching import mismatch
from stillframe.runtime.functions.elementwise import select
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

    def __init__(self, strong: PlainScalar, is_weak: Any, weak_kind: type[Number]) -> None:
        super().__init__(strong._value())
        self.strong, self.is_weak, self.weak_kind = strong, is_weak, weak_kind

    @property
    def _python_type(self) -> type:
        return self.strong._python_type

    @property
    def weak(self) -> Number:
        exact: Any = self.strong._as_array()
        if self.weak_kind.python is not complex:
            exact = exact.real
        if self.weak_kind.python is int and exact.dtype.kind == "f":  # any float may be there
            exact = select(self.is_weak._as_array(), exact, 0)
        return self.weak_kind(_converted(exact, self.weak_kind.python))


class Form(NamedTuple):
    kind: type[Any]
    dtype: DType
    shape: Shape = ()
    weak_kinds: tuple[type[Number], ...] = ()  # of an Either, the narrowest first

    @staticmethod
    def of(value: Any) -> Form | None:
        """None for what is neither an array nor a number."""
        if isinstance(value, Either):
            flags, strong = _unwrap(value)
            return Form(type(strong), value.dtype, (), tuple(flags))
        if isinstance(value, Array):
            return Form(Tensor if isinstance(value, Tensor) else type(value), *value._data.type)
        if type(value) in PYTHON_KINDS:
            dtype = numbers.dtype_of(value)
            fits = type(value) is not int or -(2**63) <= value < 2**63
            return Form(numbers.BY_KIND[dtype.kind], dtype) if fits else None
        return Form(PlainScalar, value.dtype) if isinstance(value, np.number | np.bool_) else None

    def common(self, other: Form) -> Form | None:
        """A form that holds the values of both."""
        narrow, wide = sorted(
            (self, other), key=lambda form: (form._rank, form.kind is PlainScalar)
        )
        weak = {*narrow.weak_kinds, *wide.weak_kinds}
        if (narrow.kind, narrow.dtype) == (wide.kind, wide.dtype):
            # A size that one path has bound means nothing on another.
            if self.shape != other.shape and (
                is_local((self.shape, other.shape)) or not same_shape(self.shape, other.shape)
            ):
                return None
        elif issubclass(narrow.kind, Number) and issubclass(wide.kind, PlainScalar):
            weak.add(narrow.kind)
        else:
            return None
        return wide._replace(weak_kinds=tuple(k for k in numbers.BY_KIND.values() if k in weak))

    @property
    def _rank(self) -> int:
        return "bifc".index(self.dtype.kind.replace("u", "i"))

    def split(self, value: Any) -> list[Any]:
        """The arrays that hold a value in this form. None stands for any value."""
        flags, value = _unwrap(_blank(self) if value is None else value)
        given = Form.of(value)
        assert given is not None
        if given.kind in self.weak_kinds:
            flags[given.kind] = _flag(True)
        if given.kind in self.weak_kinds or not isinstance(value, Array):
            value = self.kind(_exactly(value, given.dtype, self.dtype))
        return [value, *(flags[k] if k in flags else _flag(False) for k in self.weak_kinds)]

    def assemble(self, arrays: Iterator[Any]) -> Any:
        value, flags = next(arrays), [(next(arrays), kind) for kind in self.weak_kinds]
        for flag, kind in reversed(flags):
            value = Either(value, flag, kind)
        return value

    def __str__(self) -> str:
        if issubclass(self.kind, Number):
            return f"a Python {self.kind.python.__name__}"
        name = {Tensor: "Tensor", PlainScalar: "scalar"}.get(self.kind, "array")
        return f"a {ArrayType(self.dtype, self.shape)} {name}"


def _unwrap(value: Any) -> tuple[dict[type[Number], Array], Any]:
    flags = {}
    while isinstance(value, Either):
        flags[value.weak_kind], value = value.is_weak, value.strong
    return flags, value


def _converted(value: Any, dtype: Any) -> Node:
    node: Node = as_array(value, leader(), dtype)._value()
    return node


def _exactly(number: Any, own: DType, dtype: DType) -> Node:
    if type(number) is Symbolic and not is_local(number) and not -(2**63) <= number < 2**63:
        raise mismatch("a Python int does not fit in 64 bits")
    if own in (dtype, BOOL):
        return _converted(number, dtype)
    if own.kind == "f" and dtype == np.complex128:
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
        open_recording().expect((converted.real.astype(own) == number)._value())
    node: Node = converted._value()
    return node


def _flag(truth: bool) -> PlainScalar:
    return PlainScalar(_converted(truth, BOOL))


def _blank(form: Form) -> Any:
    zero = Node(constant, **literal(np.zeros((), form.dtype)))
    return form.kind(Node(broadcast, zero, to=form.shape))
