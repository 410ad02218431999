"""Linear systems and norms."""

from typing import Any

import numpy as np

from stillframe.ir.op import Op
from stillframe.ir.ops import linalg as ops
from stillframe.ir.ops.reductions import accumulator
from stillframe.runtime.functions import reductions, shapes
from stillframe.runtime.functions.elementwise import call, power, select
from stillframe.runtime.functions.library import composes, is_tensor, is_tracked
from stillframe.runtime.functions.table import as_axes
from stillframe.runtime.promotion import as_array, copy_of, leader, result_dtype


def _in_floats(op: Op, *operands: Any) -> Any:
    like = leader(operands)
    arrays = [as_array(each, like) for each in operands]
    dtype = result_dtype(like, [*arrays, 0.0])
    return as_array(op(*(as_array(x, like, accumulator(dtype)) for x in arrays)), like, dtype)


@composes(np.linalg.solve, plain=False)
def solve(a: Any, b: Any) -> Any:
    b = as_array(b, leader(a, b))
    if b.ndim != 1:
        return _in_floats(ops.solve, a, b)
    return shapes.squeeze(_in_floats(ops.solve, a, shapes.expand_dims(b, 1)), -1)


@composes(np.linalg.inv, plain=False)
def inv(a: Any) -> Any:
    return _in_floats(ops.inv, a)


@composes(np.linalg.cholesky, plain=False)
def cholesky(a: Any, /, *, upper: bool = False) -> Any:
    return copy_of(_in_floats(ops.cholesky, a.mT).mT) if upper else _in_floats(ops.cholesky, a)


def _root(total: Any, order: float) -> Any:
    if not is_tracked(total):
        return power(total, 1 / order)
    # The root is infinitely steep at zero, where the norm is given no gradient, as `abs` is.
    return select(total == 0, total * 0, power(select(total == 0, 1, total), 1 / order))


def _vector_norm(x: Any, order: Any, axes: tuple[int, ...]) -> Any:
    if order == 0:
        return reductions.sum_(x != 0, axes, x.dtype, keepdims=True)
    sizes = x if order == 2 else call(np.absolute, x)
    if abs(order) == np.inf:
        return _extreme(sizes, order, axes)
    if order == 1:
        return reductions.sum_(sizes, axes, keepdims=True)
    return _root(reductions.sum_(power(sizes, order), axes, keepdims=True), order)


def _extreme(sizes: Any, order: Any, axes: Any) -> Any:
    return (reductions.max_ if order > 0 else reductions.min_)(sizes, axes, keepdims=True)


def _norm(x: Any, order: Any, axis: Any, keepdims: bool, of_matrix: bool) -> Any:
    """Declines the norms that need singular values."""
    order = order.item() if isinstance(order, np.generic) else order
    if of_matrix and order == "fro":
        order, of_matrix = 2, False
    if type(order) not in (int, float) or (of_matrix and abs(order) not in (1, np.inf)):
        return NotImplemented
    is_extreme = of_matrix or abs(order) == np.inf  # which NumPy defines for no elements too
    if (is_extreme and 0 in x.shape) or not (is_tensor(x) or x.dtype.char in "fd"):
        return NotImplemented
    axes = as_axes(range(x.ndim) if axis is None else axis, x.ndim)
    x = reductions.floating(call(np.absolute, x) if x.dtype.kind == "c" else x)
    wide = as_array(x, x, accumulator(x.dtype))
    if of_matrix:
        summed, compared = axes if abs(order) == 1 else axes[::-1]
        found = _extreme(_vector_norm(wide, 1, (summed,)), order, compared)
    else:
        found = _vector_norm(wide, order, axes)
    found = as_array(found, x, x.dtype)
    return (found if keepdims else shapes.squeeze(found, axes))._as_result()


@composes(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = as_array(x)
    rank = x.ndim if axis is None else len(as_axes(axis, x.ndim))
    if isinstance(axis, list) or (rank not in (1, 2) and (ord is not None or axis is not None)):
        return NotImplemented
    return _norm(x, 2 if ord is None else ord, axis, keepdims, rank == 2 and ord is not None)


@composes(np.linalg.vector_norm, plain=False)
def vector_norm(x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    return _norm(x, ord, axis, keepdims, of_matrix=False)


@composes(np.linalg.matrix_norm)
def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    return norm(x, ord, (-2, -1), keepdims)
