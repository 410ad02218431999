"""stillframe: compile eager NumPy and Tensor code with one decorator."""

# Every name that this file imports is public.
# mypy: implicit-reexport
# ruff: noqa: F401

# Array ops are NumPy's own functions, which hand Tensors to the runtime.
from numpy import (  # noqa: I001
    # Dtypes
    bool, complex64, complex128, float16, float32, float64, int8, int16, int32, int64, uint8,
    uint16, uint32, uint64,
    # Arithmetic
    abs, absolute, add, ceil, clip, conj, conjugate, copysign, divide, floor, floor_divide, imag,
    maximum, minimum, multiply, negative, nextafter, positive, real, reciprocal, remainder, round,
    sign, subtract, trunc,
    # Powers and logarithms
    exp, exp2, expm1, hypot, log, log1p, log2, log10, logaddexp, pow, power, sqrt, square,
    # Trigonometry
    acos, acosh, arccos, arccosh, arcsin, arcsinh, arctan, arctan2, arctanh, asin, asinh, atan,
    atan2, atanh, cos, cosh, sin, sinh, tan, tanh,
    # Comparisons, logic and bits
    bitwise_and, bitwise_invert, bitwise_left_shift, bitwise_or, bitwise_right_shift, bitwise_xor,
    equal, greater, greater_equal, isfinite, isinf, isnan, less, less_equal, logical_and,
    logical_not, logical_or, logical_xor, not_equal, signbit,
    # Reductions and scans
    all, any, count_nonzero, cumprod, cumsum, cumulative_prod, cumulative_sum, diff, max, mean,
    min, prod, std, sum, var,
    # Shapes
    array_split, broadcast_arrays, broadcast_to, concat, concatenate, expand_dims, flip, fliplr,
    flipud, hstack, matrix_transpose, moveaxis, permute_dims, ravel, reshape, split, squeeze,
    stack, swapaxes, transpose, unstack, vstack,
    # Copies
    astype, copy, diag, diagonal, empty_like, full_like, meshgrid, ones_like, pad, repeat, roll,
    tile, tril, triu, zeros_like,
    # Indexing, searching and sorting
    argmax, argmin, argsort, isin, nonzero, searchsorted, sort, take, take_along_axis, unique_all,
    unique_counts, unique_inverse, unique_values, where,
    # Linear algebra
    dot, einsum, linalg, matmul, outer, tensordot, trace, vecdot,
)  # fmt: skip

from stillframe import distributed, nn, optim, testing
from stillframe.autograd import custom_vjp, grad, no_grad, recompute, value_and_grad
from stillframe.compiling import to_static
from stillframe.explaining import explain
from stillframe.files import load, save
from stillframe.onnx_export import export_onnx
from stillframe.programs import load_program, save_program
from stillframe.random import get_rng_state, rand, randn, seed, set_rng_state
from stillframe.runtime.factories import (
    arange,
    empty,
    eye,
    from_dlpack,
    from_numpy,
    full,
    linspace,
    ones,
    to_tensor,
    zeros,
)
from stillframe.runtime.modes import is_grad_enabled
from stillframe.runtime.tensor import Tensor
from stillframe.tracer.cache import enable_to_static, translation_cache
from stillframe.tracer.markers import capture_control_flow, not_to_static
from stillframe.tracer.reports import GraphBreakError, InternalFaultWarning, TranslationLimitWarning
from stillframe.tracer.specs import InputSpec

# Importing a submodule binds its name here too, and those are left out.
__all__ = [
    name
    for name, value in globals().items()
    if not name.startswith("_")
    and (type(value) is not type(nn) or value in (distributed, linalg, nn, optim, testing))
]
