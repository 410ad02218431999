"""Special functions that NumPy lacks."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from stillframe.ir.op import Elementwise
from stillframe.ir.ops.elementwise import exp
from stillframe.ir.scalar import Element
from stillframe.ir.types import ArrayType


class _Fit(NamedTuple):
    """The polynomials interpolate at Chebyshev nodes, and start with the constant term."""

    top: float  # erf rounds to 1 from here on
    near: Sequence[float]  # erf(x) / x - 1 in x**2, for |x| <= 1
    far: Sequence[float]  # erfc(x) * exp(x**2) in 1 / (x + 2) - 1 / 4, for 1 <= x <= top


_SINGLE = _Fit(
    top=4.0,
    near=(
        0.12837917,
        -0.37612627,
        0.11283595,
        -0.026854212,
        0.0051890874,
        -0.00080168643,
        7.8758751e-05,
    ),
    far=(0.25539568, 1.708744, 3.8665312, 5.0539716, 0.95548717, -6.9746075, -3.4323474),
)
_DOUBLE = _Fit(
    top=6.0,
    near=(
        0.12837916709551256,
        -0.37612638903183543,
        0.11283791670945006,
        -0.02686617064323777,
        0.0052239776071164225,
        -0.0008548325975389692,
        0.00012055294904839707,
        -1.492473690741966e-05,
        1.6447424703317362e-06,
        -1.6208483801871705e-07,
        1.3720064546777686e-08,
        -7.795898827002142e-10,
    ),
    far=(
        0.25539567631050575,
        1.7087433896558315,
        3.866531107879518,
        5.054629185014562,
        0.9556204552940134,
        -7.165400829699659,
        -3.4698985393194697,
        16.088716424201866,
        2.8543682119405336,
        -45.70925559433623,
        28.881063180413665,
        115.96120381135542,
        -236.01403460406522,
        -122.14774219921223,
        1051.4775993545124,
    ),
)
_LINEAR = 1e-9  # below this the square does not matter, and might underflow


def _polynomial(x: Element, coefficients: Sequence[float]) -> Element:
    total = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = x * total + coefficient
    return total


def _erf(k: Any, x: Element) -> Element:
    """Within 4 ULP. Each half sees only arguments from its own range, so it raises no flag."""
    fit, size = _DOUBLE if x.dtype.itemsize > 4 else _SINGLE, k.call("fabs", x)
    is_far = size >= 1  # NaN is near
    small = k.where(is_far, 0, x)
    root = k.where((size > _LINEAR) & ~is_far, x, 0)
    near = small + small * _polynomial(root * root, fit.near)
    large = k.where(size > fit.top, fit.top, k.where(is_far, size, 1))
    rest = k.call("exp", -large * large) * _polynomial(1 / (large + 2) - 0.25, fit.far)
    return k.where(is_far, k.call("copysign", 1 - rest, x), near)


class _OnArrays:
    """As much of an Emitter as `_erf` needs, with whole arrays for elements."""

    def __init__(self, xp: Any) -> None:
        self.xp, self.where = xp, xp.where

    def call(self, function: str, *args: Any) -> Any:
        return getattr(self.xp, function)(*args)


def _erf_array(xp: Any, x: Any) -> Any:
    wide = x.astype(np.float32) if x.dtype == np.float16 else x
    return _erf(_OnArrays(xp), wide).astype(x.dtype, copy=False)


def _erf_type(x: ArrayType) -> ArrayType:
    if x.dtype.kind != "f":
        raise TypeError(f"erf has no loop for {x.dtype}")
    return x


erf = Elementwise(
    name="erf",
    infer=_erf_type,
    array=_erf_array,
    scalar=_erf,
    grads=(lambda g, x: g * (2 / math.sqrt(math.pi)) * exp(-x * x),),
    kinds="f",
    function="exp",
)
