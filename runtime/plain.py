"""Stand-ins for NumPy's arrays and scalars during a trace. They follow NumPy in everything."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stillframe.ir.op import Op
from stillframe.ir.ops.views import inverse, permute, reshape
from stillframe.ir.sizes import Size, example
from stillframe.runtime.array import Array
from stillframe.runtime.methods import NDArrayLike
from stillframe.runtime.modes import Untraceable
from stillframe.runtime.promotion import copy_of


class PlainArray(NDArrayLike):
    _default_float = np.dtype(np.float64)

    @property
    def _python_type(self) -> type:
        return np.ndarray

    def _new(self, data: Any) -> Any:
        return PlainArray(data)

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

    def astype(self, dtype: Any) -> Any:  # type: ignore[override]
        return super().astype(dtype)._as_result()

    def copy(self) -> Any:
        return self

    def reshape(self, *shape: Any) -> Any:
        return super().reshape(*shape)._as_result()

    T = property(copy)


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
