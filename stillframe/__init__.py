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
from stillframe.compiling import explain, to_static
from stillframe.tracer.cache import enable_to_static, translation_cache
from stillframe.tracer.markers import capture_control_flow, not_to_static
from stillframe.tracer.reports import GraphBreakError, InternalFaultWarning, TranslationLimitWarning
from stillframe import nn, optim

__all__ = [
    "GraphBreakError", "InternalFaultWarning", "Tensor", "TranslationLimitWarning", "abs",
    "absolute", "add", "all", "any", "arange", "arccos", "arcsin", "arctan", "arctan2", "argmax",
    "argmin", "argsort", "astype", "broadcast_to", "capture_control_flow", "ceil", "clip",
    "concatenate", "copy", "cos", "cosh", "cumsum", "divide", "dot", "empty", "empty_like",
    "enable_to_static", "equal", "exp", "exp2", "expand_dims", "explain", "expm1", "flip",
    "float16", "float32", "float64", "floor", "floor_divide", "from_numpy", "full", "full_like",
    "greater", "greater_equal", "hstack", "int32", "int64", "is_grad_enabled", "isfinite", "isinf",
    "isnan", "less", "less_equal", "log", "log10", "log1p", "log2", "logical_and", "logical_not",
    "logical_or", "logical_xor", "matmul", "max", "maximum", "mean", "min", "minimum", "moveaxis",
    "multiply", "negative", "nn", "no_grad", "not_equal", "not_to_static", "ones", "ones_like",
    "optim", "outer", "power", "prod", "rand", "randn", "ravel", "reciprocal", "remainder",
    "reshape", "roll", "round", "seed", "sign", "sin", "sinh", "sort", "split", "sqrt", "square",
    "squeeze", "stack", "std", "subtract", "sum", "swapaxes", "take", "take_along_axis", "tan",
    "tanh", "to_static", "to_tensor", "translation_cache", "transpose", "var", "vstack", "where",
    "zeros", "zeros_like",
]  # fmt: skip
