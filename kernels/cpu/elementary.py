"""Exponentials, logarithms, powers, sines and cosines as straight-line vector arithmetic.

Each is within 4 ULP, with or without fused multiply-add. Each raises divide, overflow or invalid
only where the C library would, even in the lanes that it leaves to the C library.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from stillframe.ir.types import DType
from stillframe.kernels.cpu.builder import INT, Function, Operand, Value


class Estimate(NamedTuple):
    value: Value
    unusual: Value | None = None  # the lanes in which the value is wrong


def _split(digits: str, bits: int, count: int) -> tuple[float, ...]:
    """Terms that sum to a constant. All but the last are short, so their multiples are exact."""
    rest, terms = Fraction(digits), []
    for _ in range(count - 1):
        unit = Fraction(2) ** (math.frexp(rest)[1] - bits)
        term = round(rest / unit) * unit
        terms.append(float(term))
        rest -= term
    return (*terms, float(rest))


_LN_2 = "0.693147180559945309417232121458176568"
_LOG10_2 = "0.301029995663981195213738894724493027"
_HALF_PI = "1.5707963267948966192313216916397514420985846996875529105"
_LARGEST_ANGLE = 2.0**20  # quarter turns then fit in the 20 bits that `half_pi` leaves free
_SATURATED = 40.0  # exp(-x) is lost beside 1 from here on
_DOUBLE: DType = np.dtype(np.float64)


class _Format(NamedTuple):
    """The polynomials interpolate at Chebyshev nodes, and start with the constant term."""

    integer: DType
    fraction_bits: int
    bias: int
    ln_2: Sequence[float]
    log10_2: Sequence[float]
    half_pi: Sequence[float]  # in float64, for both formats
    exp: Sequence[float]  # (exp(r) - 1 - r) / r**2 in r, for |r| <= ln(2) / 2
    log: Sequence[float]  # 2 * (atanh(s) - s) / s**3 in s**2, for |s| <= 3 - 2 * sqrt(2)
    sin: Sequence[float]  # (sin(r) - r) / r**3 in r**2, for |r| <= pi / 4
    cos: Sequence[float]  # (cos(r) - 1) / r**2, likewise

    @property
    def rounder(self) -> float:
        """Adding this rounds a small number to an integer, and leaves that in the low bits."""
        return 1.5 * 2.0**self.fraction_bits


_FORMATS: dict[DType, _Format] = {
    np.dtype(np.float32): _Format(
        integer=np.dtype(np.int32),
        fraction_bits=23,
        bias=127,
        ln_2=_split(_LN_2, 16, 2),
        log10_2=_split(_LOG10_2, 16, 2),
        half_pi=_split(_HALF_PI, 33, 2),
        exp=(0.5, 0.16666576, 0.041666552, 0.008363233, 0.001392625),
        log=(0.66666687, 0.39988777, 0.29580054),
        sin=(-0.16666664, 0.008332748, -0.00019587841),
        cos=(-0.5, 0.04166665, -0.0013887589, 2.4463721e-05),
    ),
    _DOUBLE: _Format(
        integer=np.dtype(np.int64),
        fraction_bits=52,
        bias=1023,
        ln_2=_split(_LN_2, 42, 2),
        log10_2=_split(_LOG10_2, 42, 2),
        half_pi=_split(_HALF_PI, 33, 4),
        exp=(
            0.5,
            0.1666666666666667,
            0.04166666666666667,
            0.008333333333326084,
            0.0013888888888883711,
            0.0001984126987500228,
            2.480158732567746e-05,
            2.755725517000089e-06,
            2.755727347871858e-07,
            2.5105312729622103e-08,
            2.09147553258932e-09,
        ),
        log=(
            0.666666666666667,
            0.39999999999899444,
            0.2857142862600327,
            0.22222211130259878,
            0.18182889455674947,
            0.15331710618210773,
            0.14616585424888623,
        ),
        sin=(
            -0.16666666666666666,
            0.008333333333330946,
            -0.0001984126983675497,
            2.755731610068303e-06,
            -2.5051131455427946e-08,
            1.591810123027412e-10,
        ),
        cos=(
            -0.5,
            0.04166666666666664,
            -0.0013888888888880767,
            2.480158729368715e-05,
            -2.755731556415141e-07,
            2.0875886390883725e-09,
            -1.1367978191553177e-11,
        ),
    ),
}


# Shared pieces


def _fma(a: Value, b: Operand, c: Operand) -> Value:
    return a.code.intrinsic("fmuladd", a, b, c)


def _bits(x: Value) -> Value:
    return x.code.convert("bitcast", x, _FORMATS[x.dtype].integer)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.code.const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = _fma(x, total, coefficient)
    return total


def _reduce(x: Value, period: Sequence[float]) -> tuple[Value, Value]:
    """`x = n * period + r`. Only n's low bits count: a true conversion would flag NaN."""
    rounder = _FORMATS[x.dtype].rounder
    shifted = _fma(x, 1 / sum(period), rounder)
    n = shifted - rounder
    for term in period:
        x = _fma(n, -term, x)
    return _bits(shifted), x


# Exponentials


def _power_of_two(n: Value, dtype: DType) -> Value:
    form = _FORMATS[dtype]
    return n.code.convert("bitcast", (n + form.bias) << form.fraction_bits, dtype)


def _expm1_near_zero(r: Value) -> Value:
    return _fma(r * r, _polynomial(r, _FORMATS[r.dtype].exp), r)


def _exponential(code: Function, x: Value, doubling: Sequence[float]) -> Estimate:
    """The function that is 1 at 0, and doubles whenever x grows by the sum of `doubling`."""
    form, step = _FORMATS[x.dtype], sum(doubling)
    limit = (form.bias + form.fraction_bits + 2) * step  # every result beyond is 0 or overflows
    vanishes = x < -limit
    n, r = _reduce(code.where(vanishes, -limit, code.smaller(limit, x)), doubling)
    if step == 1:
        r = r * math.log(2)
    near_one = _fma(r, _polynomial(r, (1, *form.exp)), 1)
    # 2**n may be out of range. In halves, the last product overflows or goes subnormal properly.
    half = n >> 1
    first, second = (_power_of_two(each, x.dtype) for each in (half, n - half))
    # Infinity must not count as an overflow, and underflowing to 0 is slow on some processors.
    second = code.where(vanishes, 0, code.where(x == math.inf, x, second))
    return Estimate(near_one * first * second)


def _exp(code: Function, x: Value) -> Estimate:
    return _exponential(code, x, _FORMATS[x.dtype].ln_2)


def _exp2(code: Function, x: Value) -> Estimate:
    return _exponential(code, x, (1.0,))


def _expm1_in_range(x: Value) -> Value:
    n, r = _reduce(x, _FORMATS[x.dtype].ln_2)
    scale = _power_of_two(n, x.dtype)
    return _fma(scale, _expm1_near_zero(r), scale - 1)


def _expm1(code: Function, x: Value) -> Estimate:
    unusual = x > _FORMATS[x.dtype].bias * math.log(2)
    y = _expm1_in_range(code.where(unusual | (x < -_SATURATED), -_SATURATED, x))
    return Estimate(code.intrinsic("copysign", y, x), unusual)


def _tanh(code: Function, x: Value) -> Estimate:
    t = _expm1_in_range(code.smaller(_SATURATED / 2, code.intrinsic("fabs", x)) * -2)
    return Estimate(code.intrinsic("copysign", t / (t + 2), x))


# Logarithms


def _split_exponent(code: Function, x: Value) -> tuple[Value, Value]:
    """n and m - 1, where `x = 2**n * m` and m is near 1. Any bits at all give finite results."""
    form = _FORMATS[x.dtype]
    least = int(np.array(math.sqrt(0.5), x.dtype).view(form.integer))
    n = (_bits(x) - least) >> form.fraction_bits
    f = code.convert("bitcast", _bits(x) - (n << form.fraction_bits), x.dtype) - 1
    return code.convert("sitofp", _narrow(n, INT), x.dtype), f


def _log_parts(code: Function, x: Value) -> tuple[Value, Value]:
    """n and log(m)."""
    form, (n, f) = _FORMATS[x.dtype], _split_exponent(code, x)
    # log(1 + f) = 2 * atanh(s). Writing 2 * s as f - s * f keeps the leading term exact.
    s = f / (f + 2)
    square = s * s
    log_m = _fma(s, _fma(square, _polynomial(square, form.log), -f), f)
    return n, log_m


def _narrow(n: Value, dtype: DType) -> Value:
    return n if n.dtype == dtype else n.code.convert("trunc", n, dtype)


def _add_multiple(n: Value, terms: Sequence[float], total: Value) -> Value:
    for term in reversed(terms):
        total = _fma(n, term, total)
    return total


def _outside(x: Value, low: float) -> Value:
    """Where x is not a finite number of at least `low`."""
    outside: Value = ~((x >= low) & (x < math.inf))
    return outside


def _not_normal(x: Value) -> Value:
    return _outside(x, float(np.finfo(x.dtype).smallest_normal))


def _log(code: Function, x: Value) -> Estimate:
    n, log_m = _log_parts(code, x)
    return Estimate(_add_multiple(n, _FORMATS[x.dtype].ln_2, log_m), _not_normal(x))


def _log2(code: Function, x: Value) -> Estimate:
    n, log_m = _log_parts(code, x)
    return Estimate(_fma(log_m, math.log2(math.e), n), _not_normal(x))


def _log10(code: Function, x: Value) -> Estimate:
    n, log_m = _log_parts(code, x)
    y = _add_multiple(n, _FORMATS[x.dtype].log10_2, log_m * math.log10(math.e))
    return Estimate(y, _not_normal(x) | _nearly_whole(y))


def _nearly_whole(y: Value) -> Value:
    """Where the true result may be an integer, which a program may rely on."""
    code = y.code
    miss = code.intrinsic("fabs", y - code.intrinsic("rint", y))
    near: Value = (miss != 0) & (
        miss <= code.intrinsic("fabs", y) * (4 * float(np.finfo(y.dtype).eps))
    )
    return near


def _log1p(code: Function, x: Value) -> Estimate:
    unusual = _outside(x, float(np.finfo(x.dtype).epsneg) - 1)
    safe = code.where(unusual, 1, x)
    rounded = safe + 1
    lost = (safe - (rounded - 1)) / rounded  # what rounding the sum took from its logarithm
    n, log_m = _log_parts(code, rounded)
    y = _add_multiple(n, _FORMATS[x.dtype].ln_2, log_m + lost)
    return Estimate(code.intrinsic("copysign", y, x), unusual)


# Powers


def _pow(code: Function, x: Value, y: Value) -> Estimate:
    is_whole, vanishes = code.intrinsic("rint", y) == y, (x == 0) & (y > 0)
    base = code.intrinsic("fabs", x)
    unusual = (_not_normal(base) & ~vanishes) | ((x < 0) & ~is_whole)
    unusual |= ~(code.intrinsic("fabs", y) < _LARGEST_ANGLE)
    base, y = code.where(unusual | vanishes, 1, base), code.where(unusual, 1, y)
    if x.dtype == _DOUBLE:
        size, is_rough = _double_power(code, base, y)
        unusual |= is_rough | _nearly_whole(size) | (is_whole & (code.intrinsic("rint", x) == x))
    else:
        base, exponent = (code.convert("fpext", each, _DOUBLE) for each in (base, y))
        size = _exp(code, exponent * _log(code, base).value).value
        size = code.convert("fptrunc", size, x.dtype)
    size = code.where(vanishes, 0, size)
    is_odd = is_whole & (code.intrinsic("rint", y * 0.5) != y * 0.5)
    return Estimate(code.where(is_odd, code.intrinsic("copysign", size, x), size), unusual)


def _double_power(code: Function, x: Value, y: Value) -> tuple[Value, Value]:
    """The logarithm is a sum of two doubles, which serves while `y` does not magnify its error."""

    def exact(a: Value, b: Operand, c: Operand) -> Value:
        return code.intrinsic("fma", a, b, c)

    n, f = _split_exponent(code, x)
    below = f + 2
    s = f / below
    s_rest = (exact(-s, below, f) - s * (f - (below - 2))) / below
    series = s * s * s * _polynomial(s * s, [2 / (2 * k + 3) for k in range(11)])
    ln_2, ln_2_rest = _FORMATS[_DOUBLE].ln_2
    head = n * ln_2 + 2 * s
    rest = (n * ln_2 - head + 2 * s) + (n * ln_2_rest + 2 * s_rest * (1 + s * s))
    high = head + series
    low = (head - high + series) + rest
    product = y * high
    is_rough = code.intrinsic("fabs", product) > _SATURATED
    size = _exp(code, code.where(is_rough, 0, product)).value
    return exact(size, exact(y, high, -product) + y * low, size), is_rough


# Sine and cosine


def _wave(code: Function, x: Value, odd: bool) -> Estimate:
    form, angle = _FORMATS[x.dtype], code.intrinsic("fabs", x)
    unusual = angle > _LARGEST_ANGLE
    angle = code.where(unusual, 0, angle)
    if x.dtype == _DOUBLE:
        quarters, r = _reduce(angle, form.half_pi)
    else:  # float32 has too few bits for exact multiples of a useful part of pi
        quarters, r = _reduce(code.convert("fpext", angle, _DOUBLE), form.half_pi)
        quarters, r = _narrow(quarters, form.integer), code.convert("fptrunc", r, x.dtype)
    quarters = quarters if odd else quarters + 1
    square = r * r
    sine = _fma(r * square, _polynomial(square, form.sin), r)
    cosine = _polynomial(square, (1, *form.cos))
    y = code.where((quarters & 1) == 0, sine, cosine)
    top = 8 * x.dtype.itemsize - 1
    sign = quarters << (top - 1)  # the second half of each turn is negative
    sign = sign ^ _bits(x) if odd else sign
    return Estimate(code.convert("bitcast", _bits(y) ^ (sign & (-1 << top)), x.dtype), unusual)


FORMS: dict[str, Callable[..., Estimate]] = {
    "pow": _pow,
    "exp": _exp,
    "exp2": _exp2,
    "expm1": _expm1,
    "tanh": _tanh,
    "log": _log,
    "log2": _log2,
    "log10": _log10,
    "log1p": _log1p,
    "sin": lambda code, x: _wave(code, x, odd=True),
    "cos": lambda code, x: _wave(code, x, odd=False),
}
