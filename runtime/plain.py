"""Stand-ins for NumPy's arrays and scalars during a trace. They follow NumPy in everything."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from stillframe.ir.op import Op
from stillframe.ir.ops.elementwise import ON_SCALARS, check_numeric
from stillframe.ir.ops.sources import iota
from stillframe.ir.ops.views import broadcast, inverse, part, permute, reshape
from stillframe.ir.sizes import Size, Symbolic, example
from stillframe.runtime.array import Array
from stillframe.runtime.functions import elementwise, indexing, library, shapes
from stillframe.runtime.functions.flat import Flat, put
from stillframe.runtime.functions.table import as_size, without_enum
from stillframe.runtime.methods import NDArrayLike
from stillframe.runtime.modes import Untraceable, open_recording
from stillframe.runtime.promotion import as_array, copy_of, result_dtype


class PlainArray(NDArrayLike):
    _default_float = np.dtype(np.float64)

    @property
    def _python_type(self) -> type:
        return np.ndarray

    def _new(self, data: Any) -> Any:
        return PlainArray(data)

    def _literal(self, value: Any) -> Any:
        check_numeric(value.dtype)
        return super()._literal(value)

    def _adopt(self, other: Any) -> Any:
        if not isinstance(other, PlainArray):
            raise Untraceable("tensor-to-numpy", "a Tensor is turned into a NumPy array")
        return other

    def _as_result(self) -> Any:
        return self if self.ndim else PlainScalar(self._value())

    def _apply_in_layout(self, op: Op, operands: Sequence[Array], attrs: Mapping[str, Any]) -> Any:
        order = _memory_order(operands)
        if order is None:
            return self._apply(op, operands, attrs)
        aligned = [reshape(x, to=(1,) * (len(order) - x.ndim) + x.shape) for x in operands]
        if "axes" in attrs:
            attrs = {"axes": tuple(sorted(order.index(axis) for axis in attrs["axes"]))}
        result = self._apply(op, [permute(x, to=order) for x in aligned], attrs)
        return permute(result, to=inverse(order))

    def _laid_out_like(self, other: Any) -> Any:
        order = _memory_order([self])
        if order is None:
            return other
        return permute(copy_of(permute(other, to=order)), to=inverse(order))

    def _write(self, value: Array) -> None:
        value._storage.check_leaving(lambda twin: twin is self._storage and self.ndim == 1)
        is_within = value._storage is self._storage and self.ndim == value.ndim == 1
        if is_within and not self._elements_are_views:
            _expect_no_echo(self, value)
        super()._write(value)

    # Methods that differ from a Tensor's

    @property
    def real(self) -> Any:
        return self._part("real") if self.dtype.kind == "c" else self

    @property
    def imag(self) -> Any:
        if self.dtype.kind == "c":
            return self._part("imag")
        zeros = broadcast(as_array(0, self, self.dtype), to=self.shape)
        return zeros if self._as_array() is self else zeros._as_result()

    def _part(self, name: str) -> Any:
        view = part(self, to=name)
        return view if self._as_array() is self else view._as_result()

    @property
    def flat(self) -> Any:
        if self._as_array() is not self or self._elements_are_views:
            raise TypeError("only a NumPy array has a traced flat iterator")
        return Flat(self)

    def put(self, indices: Any, values: Any, /, mode: str = "raise") -> None:
        put(self, indices, values, mode)

    def compress(self, condition: Any, axis: Any = None) -> Any:
        return indexing.compress(condition, self, axis)

    def diagonal(self, offset: Any = 0) -> Any:
        """A read-only view, which only a matrix in one piece of memory can give here."""
        if self.ndim != 2 or not (shapes.is_row_major(self) or shapes.is_row_major(self.T)):
            raise ValueError("only the diagonal of a contiguous matrix is traced")
        offset = int(as_size(offset))
        if not shapes.is_row_major(self):
            return self.T.diagonal(-offset)
        corner = self[max(-offset, 0) :, max(offset, 0) :]
        width, count = int(self.shape[1]), min(corner.shape)
        start = offset if offset >= 0 else -offset * width
        found = self.ravel()[start :: width + 1][:count]
        return broadcast(found, to=found.shape)


def _expect_no_echo(target: Any, source: Any) -> None:
    """In `a[::2] = a[:5]` NumPy reads elements that it has just written. That is left to it."""
    (_, (step,), start), ((count,), (stride,), first) = target._layout(), source._layout()
    if step == stride or count == 1 or example(step) * example(stride) <= 0:
        return
    if example(step) < 0:
        return _expect_no_echo(target[::-1], source[::-1])
    written, lead = iota.like(target, count=count), as_array(start - first, target)
    read, miss = divmod(lead + written * step, stride)
    is_backwards = (lead > 0) & (lead < count * stride)
    is_later = elementwise.select(is_backwards, read < written, read > written)
    echoes = (miss == 0) & (read >= 0) & (read < count) & is_later
    open_recording().expect((~echoes.any())._value())


def _diag(v: Any, k: Any = 0) -> Any:
    is_matrix = isinstance(v, PlainArray) and v.ndim == 2
    return v.diagonal(k) if is_matrix else library.call("diag", 1, v, k)


library.LIBRARY[np.diag] = _diag
library.LIBRARY[np.real] = lambda val: (val if isinstance(val, PlainArray) else as_array(val)).real
library.LIBRARY[np.imag] = lambda val: (val if isinstance(val, PlainArray) else as_array(val)).imag


def _scalar_operator(ufunc: np.ufunc, name: str) -> Callable[..., Any]:
    """NumPy's scalars do their own arithmetic when one has the dtype of the result."""
    inherited = getattr(PlainArray, name)

    def method(self: Any, *others: Any) -> Any:
        others = tuple(map(without_enum, others))
        values = [*others, self] if name.startswith("__r") else [self, *others]
        if not all(isinstance(v, PlainScalar | np.integer | int | Symbolic) for v in values):
            return inherited(self, *others)
        values = [as_array(v, self) if isinstance(v, np.integer) else v for v in values]
        dtype, own = result_dtype(self, values), [v.dtype for v in values if isinstance(v, Array)]
        if dtype.kind not in "iu" or dtype not in own or own[0].kind == "b":
            return inherited(self, *others)
        operands = [as_array(value, self, dtype) for value in values]
        return self._apply(ON_SCALARS[ufunc], operands, {})._as_result()

    return method


class PlainScalar(PlainArray):
    """A NumPy scalar: a 0-d array that cannot change, and of which there are no views."""

    _size: Size | None = None  # of an integer input, which can then be an index or an extent

    @property
    def _python_type(self) -> type:
        return self.dtype.type

    def _as_array(self) -> Any:
        return PlainArray(self._value())

    def _apply(self, op: Op, operands: Sequence[Array], attrs: Mapping[str, Any]) -> Any:
        return super()._apply(op, [operand._as_array() for operand in operands], attrs)

    def _write(self, value: Array) -> None:
        raise TypeError("a NumPy scalar cannot be written to")

    __add__, __radd__ = (_scalar_operator(np.add, name) for name in ("__add__", "__radd__"))
    __sub__, __rsub__ = (_scalar_operator(np.subtract, name) for name in ("__sub__", "__rsub__"))
    __mul__, __rmul__ = (_scalar_operator(np.multiply, name) for name in ("__mul__", "__rmul__"))
    __neg__ = _scalar_operator(np.negative, "__neg__")
    __abs__ = _scalar_operator(np.absolute, "__abs__")

    def __pow__(self, other: Any) -> Any:
        if self.dtype.kind == "f" and type(other) is float and other == 0.5:
            # A scalar calls pow(), which is the square root except at -inf and -0.0.
            return elementwise.call(np.sqrt, elementwise.select(self == -np.inf, np.inf, self + 0))
        return PlainArray.__pow__(self, other)

    def __round__(self, ndigits: Any = None) -> Any:
        if ndigits is None:
            self._real("round()")
        return self.round(ndigits)

    def copy(self) -> Any:  # type: ignore[override]
        return self

    def reshape(self, *shape: Any, order: str = "C") -> Any:
        return super().reshape(*shape, order=order)._as_result()

    def transpose(self) -> Any:
        return self

    T = property(copy)


class DeviceArray(PlainArray):
    """A CuPy array. It has no scalars: one element is a view like any other."""

    _elements_are_views = True

    def _new(self, data: Any) -> Any:
        return DeviceArray(data)

    def _as_result(self) -> Any:
        return self

    @property
    def device(self) -> Any:
        return self._real("its device")


def _memory_order(arrays: Sequence[Array]) -> tuple[int, ...] | None:
    """The axis order, outermost first, that NumPy gives a result; None for row-major."""
    if all(x.ndim < 2 or not (x._path or x._storage.strides) for x in arrays):
        return None
    sketches = [
        np.lib.stride_tricks.as_strided(
            np.empty(1, np.uint8),
            [min(example(size), 2) for size in x.shape],
            [example(stride) for stride in x._strides()],
        )
        for x in arrays
    ]
    result = np.nditer([*sketches, None], ["zerosize_ok"]).operands[-1]  # allocated, never read
    if result.flags.c_contiguous:
        return None
    return tuple(sorted(range(result.ndim), key=lambda axis: -result.strides[axis]))
