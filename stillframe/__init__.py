"""stillframe: compile eager NumPy and Tensor code with one decorator."""

# Array ops are NumPy's own functions, which hand Tensors to the runtime.
from numpy import (
    abs, absolute, add, all, any, arccos, arcsin, arctan, arctan2, argmax, argmin, argsort, astype,
    broadcast_to, ceil, clip, concatenate, copy, cos, cosh, cumsum, divide, dot, empty_like, equal,
    exp, exp2, expand_dims, expm1, flip, float16, float32, float64, floor, floor_divide, full_like,
    greater, greater_equal, hstack, int32, int64, isfinite, isinf, isnan, less, less_equal, log,
    log1p, log2, log10, logical_and, logical_not, logical_or, logical_xor, matmul, max, maximum,
    mean, min, minimum, moveaxis, multiply, negative, not_equal, ones_like, outer, power, prod,
    ravel, reciprocal, remainder, reshape, roll, round, sign, sin, sinh, sort, split, sqrt, square,
    squeeze, stack, std, subtract, sum, swapaxes, take, take_along_axis, tan, tanh, transpose, var,
    vstack, where, zeros_like,
)  # fmt: skip

from stillframe.autograd import no_grad
from stillframe.runtime.factories import (
    arange,
    empty,
    from_numpy,
    full,
    ones,
    rand,
    randn,
    seed,
    to_tensor,
    zeros,
)
from stillframe.runtime.modes import is_grad_enabled
from stillframe.runtime.tensor import Tensor


class InternalFaultWarning(RuntimeWarning): ...
