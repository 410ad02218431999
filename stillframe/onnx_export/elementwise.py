"""Elementwise ops in ONNX.

Most are their declared scalar form, run on whole arrays, so they mean what native code means.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from stillframe.ir.graph import Node
from stillframe.ir.op import Elementwise
from stillframe.ir.types import BOOL
from stillframe.onnx_export.builder import SINGLE, Builder, NoForm, Value

# Where one ONNX op means the same as a longer scalar form: that op, and for which dtypes.
_SHORT = {
    "absolute": ("Abs", "fd"),
    "maximum": ("Max", "fd"),
    "minimum": ("Min", "fd"),
    "erf": ("Erf", "f"),
}


def _copysign(k: "_Emitter", x: Any, y: Any) -> Any:
    is_negative = (y < 0) | (1 / y < 0)  # the latter for -0.0
    return k.call("fabs", x) * (1 - 2 * k.cast(is_negative, x.dtype))


def _log1p(k: "_Emitter", x: Any) -> Any:
    """The second factor undoes the rounding of the sum."""
    total = 1 + x
    exact = (total == 1) | (x == math.inf)
    return k.where(exact, x, k.call("log", total) * (x / (total - 1)))


def _atan2(k: "_Emitter", y: Any, x: Any) -> Any:
    high, wide = k.call("fabs", y), k.call("fabs", x)
    slope = k.where(high == wide, k.cast(high != 0, x.dtype), high / wide)
    angle = k.call("atan", slope)
    is_left = k.call("copysign", k.const(1, x.dtype), x) < 0
    return k.call("copysign", k.where(is_left, math.pi - angle, angle), y)


def _hypot(k: "_Emitter", x: Any, y: Any) -> Any:
    """Scaled, so that no square overflows."""
    x, y = k.call("fabs", x), k.call("fabs", y)
    large, small = k.where(x < y, y, x), k.where(x < y, x, y)
    ratio = small / k.where(large == 0, 1, large)
    infinite = (x == math.inf) | (y == math.inf)
    return k.where(infinite, math.inf, large * k.call("sqrt", 1 + ratio * ratio))


# The C functions that scalar forms call: an ONNX op, or how to compose one.
_FUNCTIONS: dict[str, str | Callable[..., Any]] = {
    **{
        name: name.title()
        for name in "floor ceil sqrt exp log pow sin cos tan asin acos atan".split()
        + "sinh cosh tanh asinh acosh atanh".split()
    },
    "fabs": "Abs",
    "rint": "Round",
    "fmod": lambda k, x, y: k.builder.emit("Mod", x, y, fmod=1),
    "trunc": lambda k, x: k.call("copysign", k.call("floor", k.call("fabs", x)), x),
    "exp2": lambda k, x: k.call("pow", k.const(2, x.dtype), x),
    "expm1": lambda k, x: k.call("tanh", x / 2) * (k.call("exp", x) + 1),  # nothing cancels
    "log2": lambda k, x: k.call("log", x) / math.log(2),
    "log10": lambda k, x: k.call("log", x) / math.log(10),
    "log1p": _log1p,
    "copysign": _copysign,
    "atan2": _atan2,
    "hypot": _hypot,
}


class _Emitter:
    """An `ir.scalar.Emitter` for real numbers. An ONNX graph can neither fail nor warn."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.const, self.cast = builder.const, builder.cast
        self.where, self.size = builder.where, builder.size

    def call(self, function: str, *args: Any) -> Any:
        form = _FUNCTIONS.get(function)
        if form is None:
            raise NoForm(function)
        like = next(each for each in args if isinstance(each, Value))
        values = [self.builder.like(each, like) for each in args]
        return self.builder.emit(form, *values) if isinstance(form, str) else form(self, *values)

    def fail(self, condition: Value) -> None:
        pass

    def warn(self, kind: str, condition: Value) -> None:
        pass


def _integer_power(b: Builder, x: Any, y: Any) -> Any:
    """By squaring. Pow may go through a float, and then loses the low bits."""
    known = b.arrays.get(y.name)
    bits = 8 * y.dtype.itemsize if known is None else int(known.max(initial=1)).bit_length()
    total = b.const(1, x.dtype)
    for _ in range(bits):
        total = total * b.where((y & 1) == 1, x, 1)
        x, y = x * x, y / 2
    return total


# For the ops whose scalar form is only for floats.
_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("floor", "ceil", "trunc"), lambda b, x: x),
    "power": _integer_power,
    "checked_power": _integer_power,
    "isfinite": lambda b, x: x == x,
    "isinf": lambda b, x: x != x,
}


def elementwise(b: Builder, node: Node, *operands: Value) -> Any:
    op = node.op
    assert isinstance(op, Elementwise)
    # NumPy too computes halves in single precision.
    operands = tuple(b.cast(x, SINGLE) if x.dtype == np.float16 else x for x in operands)
    dtype = operands[-1].dtype
    short, dtypes = _SHORT.get(op.name, ("", ""))
    if dtype.char in dtypes:
        value = b.emit(short, *operands)
    elif op.name == "conjugate" or (op.name == "absolute" and dtype == BOOL):
        (value,) = operands
    elif dtype.kind != "f" and op.name in _ON_INTEGERS:
        value = _ON_INTEGERS[op.name](b, *operands)
    elif op.scalar and dtype.kind in op.kinds:
        value = op.scalar(_Emitter(b), *operands, **node.attrs)
    else:
        raise NoForm(f"{op.name} of {dtype}" if op.scalar else op.name)
    return b.cast(value, node.dtype)
