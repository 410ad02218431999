"""Elementwise ops. Operands broadcast, and already have the dtypes of NumPy's loop."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from stillframe.ir.op import Elementwise, Rule, Value
from stillframe.ir.scalar import Element, Emitter
from stillframe.ir.types import BOOL, ArrayType, DType, broadcast_shapes

BY_UFUNC: dict[np.ufunc, Elementwise] = {}


def _declare(
    ufunc: np.ufunc,
    scalar: Callable[..., Element] | None = None,
    *grads: Rule | None,
    **details: Any,
) -> Elementwise:
    name = ufunc.__name__

    @functools.cache
    def result_dtype(*dtypes: DType) -> DType:
        *loop, out = ufunc.resolve_dtypes((*dtypes, None))
        if tuple(loop) != dtypes:
            raise TypeError(f"{name} has no loop for {', '.join(map(str, dtypes))}")
        return out

    BY_UFUNC[ufunc] = Elementwise(
        name=name,
        ufunc=ufunc,
        infer=lambda *types: ArrayType(
            result_dtype(*(t.dtype for t in types)), broadcast_shapes(*(t.shape for t in types))
        ),
        array=lambda xp, *arrays: getattr(xp, name)(*arrays),
        scalar=scalar,
        grads=grads,
        **details,
    )
    return BY_UFUNC[ufunc]


def _math(ufunc: np.ufunc, function: str, *grads: Rule | None) -> Elementwise:
    return _declare(
        ufunc, lambda k, *args: k.call(function, *args), *grads, kinds="f", function=function
    )


def _is_float(x: Element) -> bool:
    return bool(x.dtype.kind == "f")


ANY_KIND = "biufc"

# Conversion and choice


def check_numeric(dtype: DType) -> DType:
    if dtype.kind not in "biufc" or not dtype.isnative:
        raise TypeError(f"arrays of dtype {dtype} are not supported")
    return dtype


cast = Elementwise(
    name="cast",
    infer=lambda x, dtype: ArrayType(check_numeric(dtype), x.shape),
    array=lambda xp, x, dtype: x.astype(dtype, order="C"),
    scalar=lambda k, x, dtype: k.cast(x, dtype),
    grads=(lambda g: g,),
    kinds=ANY_KIND,
)


def _where_type(condition: ArrayType, x: ArrayType, y: ArrayType) -> ArrayType:
    if condition.dtype != BOOL or x.dtype != y.dtype:
        raise TypeError(f"where cannot choose by {condition} between {x} and {y}")
    return ArrayType(x.dtype, broadcast_shapes(condition.shape, x.shape, y.shape))


def _where_array(xp: Any, condition: Any, x: Any, y: Any) -> Any:
    """NumPy's own branches on each element, and on noisy data takes six times as long as this."""
    if xp is not np or condition.size < 4096 or x.dtype.kind == "b" or x.itemsize > 8:
        return xp.where(condition, x, y)
    first, second = (each.view(f"u{x.itemsize}") for each in (x, y))
    chosen = (first ^ second) * condition
    chosen ^= second
    return chosen.view(x.dtype)


where: Elementwise = Elementwise(
    name="where",
    infer=_where_type,
    array=_where_array,
    scalar=lambda k, condition, x, y: k.where(condition, x, y),
    grads=(None, lambda g, x: where(x, g, 0), lambda g, x: where(x, 0, g)),
    kinds=ANY_KIND,
)

compose = Elementwise(
    name="compose",
    infer=lambda x, y: ArrayType(np.result_type(x.dtype, 1j), broadcast_shapes(x.shape, y.shape)),
    array=lambda xp, x, y: (
        xp.stack(xp.broadcast_arrays(x, y), -1).view(np.result_type(x, 1j))[..., 0].copy()
    ),
    scalar=lambda k, real, imag: k.complex(real, imag),
)

# Arithmetic

_arithmetic = functools.partial(_declare, kinds=ANY_KIND)


def _absolute(k: Emitter, x: Element) -> Element:
    if x.dtype.kind != "c":
        return k.call("fabs", x) if _is_float(x) else k.where(x < 0, -x, x)
    # As NumPy does it, so that no square overflows.
    a, b = k.call("fabs", x.real), k.call("fabs", x.imag)
    infinite = (a == math.inf) | (b == math.inf)
    large, small = k.where(a < b, b, a), k.where(infinite, 0, k.where(a < b, a, b))
    ratio = small / k.where(large == 0, 1, large)
    square = k.call("fma", ratio, ratio, k.const(1, ratio.dtype))
    return k.where(infinite, math.inf, large * k.call("sqrt", square))


add = _arithmetic(
    np.add, lambda k, x, y: x | y if x.dtype == BOOL else x + y, lambda g: g, lambda g: g
)
# Adds two gradients. Unlike `add`, it promises nothing about the sign of a zero.
accumulate = Elementwise(
    name="accumulate", infer=add.infer, array=add.array, scalar=add.scalar, grads=add.grads
)
subtract = _arithmetic(np.subtract, lambda k, x, y: x - y, lambda g: g, lambda g: -g)
multiply = _arithmetic(np.multiply, lambda k, x, y: x * y, lambda g, y: g * y, lambda g, x: g * x)
divide = _arithmetic(
    np.divide, lambda k, x, y: x / y, lambda g, y: g / y, lambda g, x, y: -g * (x / y / y)
)
negative = _arithmetic(np.negative, lambda k, x: -x, lambda g: -g)
positive = _arithmetic(np.positive, lambda k, x: x, lambda g: g)
square = _arithmetic(np.square, lambda k, x: x * x, lambda g, x: g * 2 * x)
absolute = _arithmetic(np.absolute, _absolute, lambda g, x: g * sign(x))
conjugate = _declare(np.conjugate, lambda k, x: k.complex(x.real, -x.imag), lambda g: g, kinds="c")
reciprocal = _declare(np.reciprocal, lambda k, x: 1 / x, lambda g, out: -g * out * out, kinds="f")
sign: Elementwise = _declare(
    np.sign,
    lambda k, x: k.where(x != x, x, k.cast(x > 0, x.dtype) - k.cast(x < 0, x.dtype)),
    None,
)

# A NaN on either side wins. On a tie the second operand is the result and gets the gradient.
maximum = _declare(
    np.maximum,
    lambda k, x, y: k.where((x > y) | (x != x), x, y),
    lambda g, x, y: where(x > y, g, 0),
    lambda g, x, y: where(x > y, 0, g),
)
minimum = _declare(
    np.minimum,
    lambda k, x, y: k.where((x < y) | (x != x), x, y),
    lambda g, x, y: where(x < y, g, 0),
    lambda g, x, y: where(x < y, 0, g),
)


def _floor_divmod(k: Emitter, x: Element, y: Element) -> tuple[Element, Element]:
    """Python's rounding, and NumPy's results where the machine's division would trap."""
    k.warn("divide", y == 0)
    signed = x.dtype.kind == "i"
    divisor = k.where((y == 0) | (y == -1) if signed else y == 0, k.const(1, x.dtype), y)
    quotient = x / divisor
    rest = x - quotient * divisor
    if signed:
        overshot = (rest != 0) & ((rest < 0) != (y < 0))
        quotient = k.where(y == -1, -x, quotient - k.cast(overshot, x.dtype))
        rest = k.where(overshot, rest + y, rest)
    return k.where(y == 0, y, quotient), rest


def _remainder(k: Emitter, x: Element, y: Element) -> Element:
    if not _is_float(x):
        return _floor_divmod(k, x, y)[1]
    rest = k.call("fmod", x, y)
    shifted = rest + k.where((rest != 0) & ((rest < 0) != (y < 0)), y, 0)
    return k.where(rest == 0, k.call("copysign", rest, y), shifted)


def _floor_divide(k: Emitter, x: Element, y: Element) -> Element:
    if _is_float(x):
        divisor = k.where(y == 0, 1, y)
        rest = k.call("fmod", k.where(y == 0, 0, x), divisor)
        overshot = (rest != 0) & ((rest < 0) != (y < 0))
        rough = (x - rest) / y - k.cast(overshot, x.dtype)
        # That is an integer but for rounding. A zero takes the sign of the true quotient.
        return k.where(rough == 0, k.call("copysign", rough, x / y), k.call("rint", rough))
    if x.dtype.kind == "i":
        k.warn("over", (x == np.iinfo(x.dtype).min) & (y == -1))
    return _floor_divmod(k, x, y)[0]


floor_divide = _declare(np.floor_divide, _floor_divide, None, None, kinds="iuf")
remainder = _declare(
    np.remainder,
    _remainder,
    lambda g: g,
    lambda g, x, y: -g * (x // y),
    kinds="iuf",
)


def _on_scalars(ufunc: np.ufunc, function: Any, wrapped: Callable[..., Element]) -> Elementwise:
    """Integer arithmetic between NumPy scalars, which warns where arrays wrap in silence."""
    plain: Any = BY_UFUNC[ufunc]

    def scalar(k: Emitter, *operands: Element) -> Element:
        out: Element = plain.scalar(k, *operands)
        k.warn("over", wrapped(k, out, *operands))
        return out

    return Elementwise(
        name=f"scalar_{plain.name}",
        infer=plain.infer,
        array=lambda xp, *arrays: xp.asarray(function(*(x[()] for x in arrays))),
        scalar=scalar,
        kinds="iu",
    )


def _product_wrapped(k: Emitter, out: Element, x: Element, y: Element) -> Element:
    """Wrapping moves a product by a multiple of 2 ** bits; rounding moves it far less."""
    real_out, real_x, real_y = (k.cast(each, np.dtype(np.float64)) for each in (out, x, y))
    return k.call("fabs", real_x * real_y - real_out) > 2.0 ** (8 * x.dtype.itemsize - 1)


ON_SCALARS: dict[np.ufunc, Elementwise] = {
    ufunc: _on_scalars(ufunc, function, wrapped)
    for ufunc, function, wrapped in (
        (np.add, operator.add, lambda k, out, x, y: (out < x) ^ (y < 0)),
        (np.subtract, operator.sub, lambda k, out, x, y: (out > x) ^ (y < 0)),
        (np.multiply, operator.mul, _product_wrapped),
        (np.negative, operator.neg, lambda k, out, x: (x != 0) & ((out < 0) == (x < 0))),
        (np.absolute, operator.abs, lambda k, out, x: out < 0),
    )
}

# Rounding

floor, ceil, trunc, rint = (
    _math(ufunc, ufunc.__name__, None) for ufunc in (np.floor, np.ceil, np.trunc, np.rint)
)

# Powers, logarithms and trigonometry


def _power_base_grad(g: Value, x: Value, y: Value) -> Value:
    return g * y * power(x, where(y == 0, 1, y) - 1)  # x ** 0 is flat, even at x = 0


power = _math(
    np.power, "pow", _power_base_grad, lambda g, out, x: g * out * log(where(x == 0, 1, x))
)
# For signed integers, where a negative exponent is an error.
checked_power = Elementwise(
    name="checked_power", infer=power.infer, array=power.array, may_fail=True
)
sqrt = _math(np.sqrt, "sqrt", lambda g, out: g / (2 * out))


def _exp(k: Emitter, x: Element) -> Element:
    if _is_float(x):
        return k.call("exp", x)
    wild = ~(k.call("fabs", x.imag) < math.inf)
    angle = k.where(wild & (x.real == -math.inf), 0, x.imag)
    root = k.call("exp", x.real * 0.5)  # the whole factor may overflow where the result does not
    factor = k.where(angle == 0, 1, root)
    real = k.where(wild & (x.real == math.inf), math.inf, k.call("cos", angle) * root * root)
    return k.complex(real, k.call("sin", angle) * factor * factor)


exp = _declare(np.exp, _exp, lambda g, out: g * out, kinds="fc", function="exp")
exp2 = _math(np.exp2, "exp2", lambda g, out: g * out * math.log(2))
expm1 = _math(np.expm1, "expm1", lambda g, out: g * (out + 1))
log: Elementwise = _math(np.log, "log", lambda g, x: g / x)
log2 = _math(np.log2, "log2", lambda g, x: g / (x * math.log(2)))
log10 = _math(np.log10, "log10", lambda g, x: g / (x * math.log(10)))
log1p = _math(np.log1p, "log1p", lambda g, x: g / (x + 1))
sin = _math(np.sin, "sin", lambda g, x: g * cos(x))
cos: Elementwise = _math(np.cos, "cos", lambda g, x: -g * sin(x))
tan = _math(np.tan, "tan", lambda g, out: g * (1 + out * out))
sinh = _math(np.sinh, "sinh", lambda g, x: g * cosh(x))
cosh: Elementwise = _math(np.cosh, "cosh", lambda g, x: g * sinh(x))
tanh = _math(np.tanh, "tanh", lambda g, out: g * (1 - out * out))
arcsin = _math(np.arcsin, "asin", lambda g, x: g / sqrt(1 - x * x))
arccos = _math(np.arccos, "acos", lambda g, x: -g / sqrt(1 - x * x))
arctan = _math(np.arctan, "atan", lambda g, x: g / (1 + x * x))
arcsinh = _math(np.arcsinh, "asinh", lambda g, x: g / hypot(x, 1))
arccosh = _math(np.arccosh, "acosh", lambda g, x: g / (sqrt(x - 1) * sqrt(x + 1)))
arctanh = _math(np.arctanh, "atanh", lambda g, x: g / (1 - x * x))
arctan2 = _math(
    np.arctan2,
    "atan2",
    lambda g, x, y: g * y / (x * x + y * y),
    lambda g, x, y: -g * x / (x * x + y * y),
)
hypot: Elementwise = _math(
    np.hypot, "hypot", lambda g, out, x: g * (x / out), lambda g, out, y: g * (y / out)
)
fabs = _math(np.fabs, "fabs", lambda g, x: g * sign(x))
copysign = _math(np.copysign, "copysign", lambda g, out, x: g * sign(x) * sign(out), None)
nextafter = _declare(np.nextafter, None, lambda g: g, None)


@functools.cache
def _logaddexp_warns_of_nan() -> bool:
    """It depends on NumPy's version."""
    faults: list[str] = []
    with np.errstate(invalid="call", call=lambda fault, _: faults.append(fault)):
        np.logaddexp(np.nan, 0)
    return bool(faults)


def _logaddexp(k: Emitter, x: Element, y: Element) -> Element:
    if _logaddexp_warns_of_nan():
        k.warn("invalid", (x != x) | (y != y))
    gap = k.where(x == y, 0, x) - k.where(x == y, 0, y)  # equal infinities are no distance apart
    return k.where(gap > 0, x, y) + k.call("log1p", k.call("exp", -k.call("fabs", gap)))


# From the difference of the operands, since `x - out` loses its digits where they are large.
logaddexp: Elementwise = _declare(
    np.logaddexp,
    _logaddexp,
    lambda g, x, y: g * exp(-logaddexp(y - x, 0)),
    lambda g, x, y: g * exp(-logaddexp(x - y, 0)),
    kinds="f",
)

# Comparisons and logic


def _is_finite(k: Emitter, x: Element) -> Element:
    if _is_float(x):
        return k.call("fabs", x) < math.inf
    return _is_finite(k, x.real) & _is_finite(k, x.imag)


less = _declare(np.less, lambda k, x, y: x < y)
less_equal = _declare(np.less_equal, lambda k, x, y: x <= y)
greater = _declare(np.greater, lambda k, x, y: x > y)
greater_equal = _declare(np.greater_equal, lambda k, x, y: x >= y)
equal = _arithmetic(np.equal, lambda k, x, y: x == y)
not_equal = _arithmetic(np.not_equal, lambda k, x, y: x != y)
isnan = _arithmetic(np.isnan, lambda k, x: x != x)
isinf = _declare(np.isinf, lambda k, x: k.call("fabs", x) == math.inf, kinds="f")
isfinite = _declare(np.isfinite, _is_finite, kinds="fc")
signbit = _declare(np.signbit, lambda k, x: k.call("copysign", k.const(1, x.dtype), x) < 0)
logical_and = _declare(np.logical_and, lambda k, x, y: (x != 0) & (y != 0))
logical_or = _declare(np.logical_or, lambda k, x, y: (x != 0) | (y != 0))
logical_xor = _declare(np.logical_xor, lambda k, x, y: (x != 0) ^ (y != 0))
logical_not = _declare(np.logical_not, lambda k, x: x == 0)

# Bits


def _shift(k: Emitter, x: Element, by: Element, shifted: Callable[..., Any], far: Any) -> Element:
    """NumPy shifts every bit out where the count is too large; the machine wraps the count."""
    near = (by >= 0) & (by < 8 * x.dtype.itemsize)
    return k.where(near, shifted(x, k.where(near, by, k.const(0, x.dtype))), far)


bitwise_and = _declare(np.bitwise_and, lambda k, x, y: x & y)
bitwise_or = _declare(np.bitwise_or, lambda k, x, y: x | y)
bitwise_xor = _declare(np.bitwise_xor, lambda k, x, y: x ^ y)
invert = _declare(np.invert, lambda k, x: ~x)
left_shift = _declare(
    np.left_shift, lambda k, x, y: _shift(k, x, y, lambda a, b: a << b, k.const(0, x.dtype))
)
right_shift = _declare(
    np.right_shift, lambda k, x, y: _shift(k, x, y, lambda a, b: a >> b, -k.cast(x < 0, x.dtype))
)

# NumPy's other elementwise functions have no scalar form, and run as calls into NumPy.
for _ufunc in vars(np).values():
    _plain = isinstance(_ufunc, np.ufunc) and _ufunc.nout == 1 and not _ufunc.signature
    if _plain and _ufunc not in BY_UFUNC:
        _declare(_ufunc)
