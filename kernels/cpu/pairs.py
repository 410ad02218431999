"""Complex numbers in generated code. In registers their parts are apart; in memory, interleaved."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from stillframe.ir.types import DType

PART_OF: dict[DType, DType] = {np.dtype(c): np.dtype(c.lower()) for c in "FD"}

_Part = TypeVar("_Part")


class Pair:
    """Stands wherever a `Value` does."""

    def __init__(self, real: Any, imag: Any) -> None:
        self.code = real.code
        self.real, self.imag = self.code.unify(real, imag)
        self.dtype, self.lanes = np.dtype(real.dtype.char.upper()), self.real.lanes

    @staticmethod
    def each(function: Callable[..., _Part], *pairs: Any) -> _Part:
        """Apply `function` to the real parts, and to the imaginary ones. Python's numbers fit."""
        real, imag = function(*(x.real for x in pairs)), function(*(x.imag for x in pairs))
        return cast(_Part, Pair(real, imag))

    def __add__(self, other: Any) -> Any:
        return Pair.each(lambda a, b: a + b, self, other)

    def __sub__(self, other: Any) -> Any:
        return Pair.each(lambda a, b: a - b, self, other)

    def __neg__(self) -> Any:
        return Pair.each(lambda a: -a, self)

    def __mul__(self, other: Pair) -> Pair:
        a, b, c, d = self.real, self.imag, other.real, other.imag
        if max(self.lanes, other.lanes) == 1:
            return Pair(a * c - b * d, a * d + b * c)
        # NumPy's loops for arrays fuse just these, and a fractal shows each last bit.
        fused = functools.partial(self.code.intrinsic, "fmuladd", a)
        return Pair(fused(c, -(b * d)), fused(d, b * c))

    def __truediv__(self, other: Pair) -> Pair:
        """Smith's method, which is NumPy's: scale by the larger part of the divisor."""
        code = self.code
        upright = code.intrinsic("fabs", other.real) >= code.intrinsic("fabs", other.imag)
        # Turning both operands by a quarter leaves the quotient as it is.
        x, y = (code.where(upright, z, Pair(z.imag, -z.real)) for z in (self, other))
        is_zero = y.real == 0
        ratio = y.imag / code.where(is_zero, 1, y.real)
        size = y.real + y.imag * ratio
        # Dividing by zero scales by infinity, and is a fault only for a finite part that is not 0.
        sizes = [code.intrinsic("fabs", part) for part in (x.real, x.imag)]
        real, imag = ((each != 0) & (each != np.inf) & (each == each) for each in sizes)
        is_quiet = is_zero & ~(real | imag)
        scale = 1 / code.where(is_zero, code.where(is_quiet, code.const(1, size.dtype), 0), size)
        scale = code.where(is_quiet, np.inf, scale)
        cross = code.where(is_zero, code.const(0, x.dtype), x)
        return Pair((x.real + cross.imag * ratio) * scale, (x.imag - cross.real * ratio) * scale)

    def __eq__(self, other: Any) -> Any:
        return (self.real == other.real) & (self.imag == other.imag)

    def __ne__(self, other: Any) -> Any:
        return ~(self == other)


class PairVariable:
    def __init__(self, real: Any, imag: Any, dtype: DType) -> None:
        self.real, self.imag, self.dtype = real, imag, dtype

    def get(self) -> Pair:
        return Pair(self.real.get(), self.imag.get())

    def set(self, value: Pair) -> None:
        self.real.set(value.real)
        self.imag.set(value.imag)


def load(code: Any, pointer: Any, dtype: DType, lanes: int, mask: Any, otherwise: Any) -> Pair:
    part = PART_OF[dtype]
    if lanes == 1 or pointer.lanes > 1:
        pointers = pointer, code.offset(pointer, 1, part)
        return Pair(*(code.load(each, part, lanes, mask) for each in pointers))
    rest = None if otherwise is None else _interleaved(code, code.splat(otherwise, lanes))
    both = code.load(pointer, part, 2 * lanes, _doubled(code, mask), rest)
    return Pair(*(code.shuffle(both, both, range(first, 2 * lanes, 2)) for first in (0, 1)))


def store(code: Any, x: Pair, pointer: Any, mask: Any) -> None:
    if x.lanes == 1 or pointer.lanes > 1:
        code.store(x.real, pointer, mask)
        code.store(x.imag, code.offset(pointer, 1, x.real.dtype), mask)
    else:
        code.store(_interleaved(code, x), pointer, _doubled(code, mask))


def _interleaved(code: Any, x: Pair) -> Any:
    return code.shuffle(x.real, x.imag, [at // 2 + at % 2 * x.lanes for at in range(2 * x.lanes)])


def _doubled(code: Any, mask: Any) -> Any:
    return (
        None
        if mask is None
        else code.shuffle(mask, mask, [at // 2 for at in range(2 * mask.lanes)])
    )
