"""The operators and methods of `ndarray`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np

from stillframe.ir.sizes import Symbolic
from stillframe.runtime import devices
from stillframe.runtime.array import Array
from stillframe.runtime.functions import (
    copies,
    creation,
    elementwise,
    indexing,
    products,
    reductions,
    scans,
    shapes,
    sorting,
    ufuncs,
)
from stillframe.runtime.functions.table import as_size, as_sizes
from stillframe.runtime.promotion import FreeFloat, as_array, copy_of

_Method = Callable[..., Any]
_OPERANDS = (Array, int, float, complex, np.generic, list, tuple, Symbolic, FreeFloat)


def _binary(function: Any, swapped: bool = False, in_place: bool = False) -> _Method:
    if isinstance(function, np.ufunc):
        general = functools.partial(ufuncs.apply, function, "__call__")
        function = general if function.nout > 1 else functools.partial(elementwise.call, function)

    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, _OPERANDS) and not devices.is_array(other):
            return NotImplemented
        if in_place:
            return function(self, other, out=self)
        return function(other, self) if swapped else function(self, other)

    return method


def _arithmetic(function: Any) -> tuple[_Method, _Method, _Method]:
    return _binary(function), _binary(function, swapped=True), _binary(function, in_place=True)


def _unary(ufunc: np.ufunc) -> _Method:
    return lambda self: elementwise.call(ufunc, self)


def _conversion(convert: Callable[[Any], Any]) -> _Method:
    return lambda self: convert(self._real(f"{convert.__name__}()"))


class NDArrayLike(Array):
    __add__, __radd__, __iadd__ = _arithmetic(np.add)
    __sub__, __rsub__, __isub__ = _arithmetic(np.subtract)
    __mul__, __rmul__, __imul__ = _arithmetic(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _arithmetic(np.floor_divide)
    __mod__, __rmod__, __imod__ = _arithmetic(np.remainder)
    __pow__, __rpow__, __ipow__ = _arithmetic(elementwise.power)
    __matmul__, __rmatmul__, __imatmul__ = _arithmetic(products.matmul)
    __and__, __rand__, __iand__ = _arithmetic(np.bitwise_and)
    __or__, __ror__, __ior__ = _arithmetic(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _arithmetic(np.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _arithmetic(np.left_shift)
    __rshift__, __rrshift__, __irshift__ = _arithmetic(np.right_shift)
    __divmod__, __rdivmod__ = _binary(np.divmod), _binary(np.divmod, swapped=True)
    __lt__, __le__ = _binary(np.less), _binary(np.less_equal)
    __gt__, __ge__ = _binary(np.greater), _binary(np.greater_equal)
    __eq__, __ne__ = _binary(np.equal), _binary(np.not_equal)
    __hash__ = object.__hash__
    __neg__, __pos__ = _unary(np.negative), _unary(np.positive)
    __abs__, __invert__ = _unary(np.absolute), _unary(np.invert)
    __bool__, __int__, __float__, __complex__ = map(_conversion, (bool, int, float, complex))
    __getitem__, __setitem__ = indexing.getitem, indexing.setitem

    sum, prod, mean = reductions.sum_, reductions.prod, reductions.mean
    max, min, any, all = reductions.max_, reductions.min_, reductions.any_, reductions.all_
    var, std = reductions.var, reductions.std
    argmax, argmin, argsort = reductions.argmax, reductions.argmin, sorting.argsort
    cumsum, cumprod, repeat, trace = scans.cumsum, scans.cumprod, copies.repeat, copies.trace
    diagonal, searchsorted = copies.diagonal, sorting.searchsorted
    real, imag = property(creation.real), property(creation.imag)
    squeeze, swapaxes = shapes.squeeze, shapes.swapaxes
    astype, clip, round = elementwise.astype, elementwise.clip, elementwise.round_
    dot, take, nonzero = products.dot, indexing.take, indexing.nonzero
    T, mT = property(shapes.transpose), property(shapes.matrix_transpose)

    def copy(self, order: str = "C") -> Self:
        copied: Self = elementwise.in_order(copy_of(self), order)
        return copied

    def reshape(self, *shape: Any, order: str = "C") -> Any:
        if not shape:
            raise TypeError("reshape() takes exactly 1 argument (0 given)")
        sizes = as_sizes(shape[0] if len(shape) == 1 else shape)
        if elementwise.is_column_major(order):
            return shapes.reshape(self.T, sizes[::-1]).T
        return shapes.reshape(self, sizes)

    def ravel(self, order: str = "C") -> Any:
        return shapes.ravel(self.T if elementwise.is_column_major(order) else self)

    def flatten(self, order: str = "C") -> Any:
        return shapes.flatten(self.T if elementwise.is_column_major(order) else self)

    def transpose(self, *axes: Any) -> Any:
        return shapes.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def conjugate(self) -> Any:
        return elementwise.call(np.conjugate, self) if self.dtype.kind == "c" else self

    conj = conjugate

    def sort(self, axis: Any = -1, *args: Any, **kwargs: Any) -> None:
        self._write(sorting.sort(self, as_size(axis), *args, **kwargs))

    def fill(self, value: Any) -> None:
        if as_array(value, self, self.dtype).ndim:
            raise ValueError("fill() takes one value")
        self[...] = value

    def item(self, *index: Any) -> Any:
        return self._real("item()").item(*index)

    def tolist(self) -> Any:
        return self._real("tolist()").tolist()

    def __index__(self) -> int:
        index: int = devices.move(self._real("an index or a size"), devices.CPU).__index__()
        return index

    def __len__(self) -> Any:
        if not self.ndim:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool((self == value).any())
