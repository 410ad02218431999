"""Python's numbers, where a graph computes them: a loop's index, say, or a running total.

They keep Python's meaning. Wherever 64 bits would give something else, or Python would raise, a
check fails and the call runs in Python.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from stillframe.ir.graph import Node
from stillframe.ir.ops.elementwise import compose
from stillframe.ir.ops.sources import size_value
from stillframe.ir.sizes import Size, Symbolic, always
from stillframe.ir.types import BOOL, DType
from stillframe.runtime.functions.elementwise import call
from stillframe.runtime.modes import open_recording
from stillframe.runtime.plain import PlainScalar
from stillframe.runtime.promotion import PYTHON_KINDS, as_array, leader

_WIDEST = 9.2e18  # just inside an int64, with room for the error of a float estimate
_EXACT = 2.0**53


class Number(PlainScalar):
    """A bool, int, float or complex. Beside an array it promotes as Python's numbers do."""

    python: type

    @property
    def _python_type(self) -> type:
        return self.python

    def __pos__(self) -> Any:
        return _combine(operator.add, self, 0) if self.python is bool else self

    def __neg__(self) -> Any:
        is_integer = self.python in (bool, int)
        return _combine(operator.sub, 0, self) if is_integer else _same(np.negative, self)

    def _part(self, name: str) -> Any:
        return _weak(super()._part(name))

    @property
    def real(self) -> Any:
        return self._part("real") if self.python is complex else +self

    @property
    def imag(self) -> Any:
        return self._part("imag") if self.python is complex else +self.python()

    def conjugate(self) -> Any:
        return _same(np.conjugate, self) if self.python is complex else +self

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return self.__rfloordiv__(other), self.__rmod__(other)

    def __round__(self, ndigits: Any = None) -> Any:
        raise TypeError("Python rounds to digits exactly, which a graph does not")

    def __invert__(self) -> Any:
        return _combine(operator.sub, -1, self)

    def __abs__(self) -> Any:
        if self.python in (bool, int):
            _expect(_strong(self, int) > np.iinfo(int).min)
        magnitude = call(np.absolute, _strong(self, np.result_type(self.dtype, int)))
        return _finite(magnitude) if self.python is complex else _weak(magnitude)


class Bool(Number):
    python = bool


class Int(Number):
    python = int


class Float(Number):
    python = float


class Complex(Number):
    python = complex


BY_KIND: dict[str, type[Number]] = {"b": Bool, "i": Int, "f": Float, "c": Complex}
PYTHON_KINDS.update({Bool: BOOL, Int: int, Float: float, Complex: complex})


def is_python(array: Any) -> bool:
    return getattr(array, "_python_type", None) in (bool, int, float, complex)


def dtype_of(value: Any) -> DType:
    dtype: DType = np.dtype(PYTHON_KINDS[type(value)])
    return dtype


def from_size(size: Size) -> Int:
    made = Int(Node(size_value, size=size))
    made._size = size
    return made


def _strong(value: Any, dtype: Any) -> Any:
    """As a NumPy scalar."""
    return PlainScalar(as_array(value, leader(), dtype)._value())


def _weak(scalar: Any) -> Number:
    return BY_KIND[scalar.dtype.kind](scalar._value())


def _expect(condition: Any) -> None:
    open_recording().expect(condition._value())


def _same(ufunc: np.ufunc, value: Number) -> Number:
    return _weak(call(ufunc, _strong(value, value.dtype)))


def _finite(scalar: Any) -> Number:
    """Python raises for some results that are not finite, and warns of none."""
    _expect(call(np.isfinite, scalar))
    return _weak(scalar)


# Operators

_ARITHMETIC = "add sub mul truediv floordiv mod pow lshift rshift and or xor".split()
_COMPARISONS = "lt le gt ge eq ne".split()
_BITWISE = operator.and_, operator.or_, operator.xor


def _combine(function: Any, a: Any, b: Any) -> Any:
    dtype = np.result_type(dtype_of(a), dtype_of(b))
    if dtype == BOOL and function not in _BITWISE:
        dtype = np.dtype(int)
    sizes = [getattr(x, "_size", x) for x in (a, b)]
    if all(type(size) in (int, Symbolic) for size in sizes):
        known = _on_sizes(function, *sizes)
        if known is not None:
            return known
    if function.__name__ in _COMPARISONS or function in _BITWISE:
        if dtype.kind == "c" and function not in (operator.eq, operator.ne):
            raise TypeError("complex numbers have no order")
        if dtype.kind == "f":  # Python compares an int with a float exactly
            for exact in (x for x in (a, b) if dtype_of(x).kind == "i"):
                _expect(abs(_strong(exact, dtype)) < _EXACT)
        return _weak(function(_strong(a, dtype), _strong(b, dtype)))
    if dtype.kind == "i" and function is not operator.truediv:
        return _integer(function, a, b)
    dtype = np.result_type(dtype, float)
    x, y = _strong(a, dtype), _strong(b, dtype)
    if function is operator.pow and dtype.kind == "c":
        _expect((x != 0) | (y.imag == 0))
    # A scalar raised to a constant 0.5 keeps the sign that pow() gives to zero.
    return _finite(function(x, b if type(b) is float else y))


def _on_sizes(function: Any, a: Any, b: Any) -> Any:
    """What the bounds of a loop's index settle, or show to be small enough; else None."""
    if function.__name__ in _COMPARISONS:
        cases = [n for n, ruled_out in ((-1, a - b), (1, b - a)) if not always(ruled_out)]
        cases += [] if always(a - b - 1) or always(b - a - 1) else [0]
        answers = {function(difference, 0) for difference in cases}
        return answers.pop() if len(answers) == 1 else None
    divides = function in (operator.floordiv, operator.mod) and always(b - 1)
    if not (divides or function in (operator.add, operator.sub, operator.mul)):
        return None
    size = a - a // b * b if function is operator.mod else function(a, b)
    return size if divides or (always(2**62 - size) and always(2**62 + size)) else None


def _integer(function: Any, a: Any, b: Any) -> Number:
    x, y, rough_x, rough_y = (_strong(each, dtype) for dtype in (int, float) for each in (a, b))
    if function in (operator.floordiv, operator.mod):
        _expect((y != 0) & (rough_x > -_WIDEST))
    elif function in (operator.pow, operator.lshift, operator.rshift):
        _expect(y >= 0)
    if function is operator.pow and not (type(b) is int and b == 2):
        power = call(np.power, rough_x, rough_y)
        _expect(abs(power) < _EXACT)
        return _weak(power.astype(int))
    if function is operator.lshift:
        _expect(abs(rough_x * call(np.exp2, rough_y)) < _WIDEST)
    elif function is operator.pow:
        return _integer(operator.mul, a, a)
    elif function in (operator.add, operator.sub, operator.mul):
        _expect(abs(function(rough_x, rough_y)) < _WIDEST)
    return _weak(function(x, y))


def _define_operator(name: str, function: Any, swapped: bool) -> None:
    def method(self: Number, other: Any) -> Any:
        if isinstance(other, list | tuple | range):
            raise TypeError("a Python number does not broadcast")
        if type(other) not in PYTHON_KINDS:
            return getattr(PlainScalar, name)(self, other)
        return _combine(function, other, self) if swapped else _combine(function, self, other)

    setattr(Number, name, method)


for _name in (*_ARITHMETIC, *_COMPARISONS):
    _define_operator(f"__{_name}__", getattr(operator, f"__{_name}__"), swapped=False)
for _name in _ARITHMETIC:
    _define_operator(f"__r{_name}__", getattr(operator, f"__{_name}__"), swapped=True)


# Functions that take any real number, a NumPy scalar included, and give one of Python's


def _real(value: Any) -> Any:
    scalar = as_array(value, leader(value))
    if scalar.ndim or scalar.dtype.kind == "c":
        raise TypeError("a real number is required")
    return PlainScalar(scalar._value())


def to_bool(value: Any) -> Number:
    return _weak(_strong(leader()._new(as_array(value).reshape(())._value()), BOOL))


def to_float(value: Any) -> Number:
    return _weak(_strong(_real(value), float))


def to_complex(real: Any, imag: Any) -> Number:
    return Complex(Node(compose, *(to_float(part)._value() for part in (real, imag))))


def to_int(value: Any) -> Any:
    if type(value) is Int:
        return value
    scalar = _real(value)
    if scalar.dtype.kind == "f" or scalar.dtype == np.uint64:
        _expect(abs(_strong(scalar, float)) < _WIDEST)
    return _weak(_strong(scalar, int))


def to_python(array: Any) -> Any:
    """`item()`."""
    scalar = array.reshape(())
    if array.dtype.kind == "b":
        return to_bool(scalar)
    return to_float(scalar) if array.dtype.kind == "f" else to_int(scalar)


def _rounding(ufunc: np.ufunc) -> Callable[[Any], Any]:
    return lambda x: to_int(call(ufunc, _real(x)) if _real(x).dtype.kind == "f" else x)


def _math(ufunc: np.ufunc) -> Callable[..., Number]:
    return lambda *args: _finite(call(ufunc, *(_strong(_real(x), float) for x in args)))


def _test(ufunc: np.ufunc) -> Callable[[Any], Number]:
    return lambda x: _weak(call(ufunc, _strong(_real(x), float)))


_MATH = "sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh asin acos atan atan2"

BINARY = "atan2", "hypot", "copysign", "pow", "complex"

FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{getattr(math, name): _math(getattr(np, name)) for name in _MATH.split()},
    **{f: _math(getattr(np, f.__name__)) for f in (math.hypot, math.fabs, math.copysign, math.pow)},
    **{f: _test(getattr(np, f.__name__)) for f in (math.isnan, math.isinf, math.isfinite)},
    **{f: _rounding(getattr(np, f.__name__)) for f in (math.floor, math.ceil, math.trunc)},
    round: _rounding(np.rint),
    int: to_int,
    float: to_float,
    complex: to_complex,
    bool: to_bool,
}
