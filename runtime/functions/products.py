"""Matrix, dot and outer products."""

from typing import Any

import numpy as np

from stillframe.ir.ops import reductions, views
from stillframe.ir.sizes import equal, product
from stillframe.ir.types import same_shape
from stillframe.runtime.array import Array
from stillframe.runtime.functions import elementwise, library, shapes
from stillframe.runtime.functions.table import NUMPY, as_axes, as_size, implements
from stillframe.runtime.promotion import as_array, leader, result_dtype


def matmul(x: Any, y: Any, /, out: Any = None) -> Any:
    like = leader(x, y)
    if isinstance(out, tuple):
        (out,) = out
    x, y = as_array(x, like), as_array(y, like)
    if out is not None:
        x, y = elementwise.spare([x, y], out)
    if x.ndim == 0 or y.ndim == 0:
        raise ValueError("matmul: an operand does not have enough dimensions")
    dtype = x.dtype if x.dtype == y.dtype else result_dtype(like, [x, y])
    left = as_array(x if x.ndim > 1 else views.reshape(x, to=(1, *x.shape)), like, dtype)
    right = as_array(y if y.ndim > 1 else views.reshape(y, to=(*y.shape, 1)), like, dtype)
    if left.ndim > 2 and right.ndim == 2:
        # One tall product beats a batch of short ones, and so does its gradient.
        rows = views.reshape(left, to=(product(left.shape[:-1]), left.shape[-1]))
        result = views.reshape(reductions.matmul(rows, right), to=left.shape[:-1] + right.shape[1:])
    else:
        result = reductions.matmul(left, right)
    if x.ndim == 1 or y.ndim == 1:
        *batch, height, width = result.shape
        kept = (*batch, *[height] * (x.ndim > 1), *[width] * (y.ndim > 1))
        result = views.reshape(result, to=kept)._as_result()
    if out is not None and not same_shape(out.shape, result.shape):
        raise ValueError(f"matmul: out has shape {out.shape}, not {result.shape}")
    return result if out is None else elementwise.deliver(result, out)


@implements(np.dot)
def dot(a: Any, b: Any, out: Any = None) -> Any:
    if out is not None:
        if not isinstance(out, Array) or not shapes.is_row_major(out):
            raise ValueError("dot: out must be a row-major array")
        return library.overwrite(out, dot(*elementwise.spare([a, b], out)))._as_result()
    like = leader(a, b)
    a, b = as_array(a, like), as_array(b, like)
    if a.ndim == 0 or b.ndim == 0:
        scaled = elementwise.call(np.multiply, a, b)
        by_blas = scaled.ndim in (1, 2) and scaled.dtype.char in "fdFD"
        if by_blas and not library.is_tensor(like):  # for which zero times NaN is zero
            return library.call_giving(scaled._data.type, "dot", a, b)
        return scaled
    if b.ndim <= 2:
        return matmul(a, b)
    if a.ndim > 1 and not library.is_tensor(like):
        raise ValueError("dot of stacks of matrices is left to NumPy, which may warn of it")
    inner = shapes.moveaxis(b, -2, 0)
    flat = matmul(a, shapes.reshape(inner, (inner.shape[0], product(inner.shape[1:]))))
    return shapes.reshape(flat, a.shape[:-1] + inner.shape[1:])


@implements(np.outer)
def outer(a: Any, b: Any, out: Any = None) -> Any:
    like = leader(a, b)
    column, row = shapes.reshape(as_array(a, like), (-1, 1)), shapes.reshape(as_array(b, like), -1)
    return elementwise.call(np.multiply, column, row, out=out)


@library.composes(np.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    like = leader(a, b)
    a, b = as_array(a, like), as_array(b, like)
    if not isinstance(axes, list | tuple):
        axes = range(-int(as_size(axes)), 0), range(int(as_size(axes)))
    left, right = (as_axes(each, x.ndim) for each, x in zip(axes, (a, b), strict=True))
    a = shapes.moveaxis(a, left, range(-len(left), 0))
    b = shapes.moveaxis(b, right, range(len(right)))
    rows, inner = a.shape[: a.ndim - len(left)], a.shape[a.ndim - len(left) :]
    columns = b.shape[len(right) :]
    if not same_shape(inner, b.shape[: len(right)]):
        raise ValueError(f"tensordot: cannot sum {inner} against {b.shape[: len(right)]}")
    flat = matmul(
        views.reshape(a, to=(product(rows), product(inner))),
        views.reshape(b, to=(product(inner), product(columns))),
    )
    return views.reshape(flat, to=rows + columns)


def vecdot(x1: Any, x2: Any, /, *, axis: Any = -1) -> Any:
    like = leader(x1, x2)
    x, y = (shapes.moveaxis(as_array(each, like), as_size(axis), -1) for each in (x1, x2))
    if not equal(x.shape[-1], y.shape[-1]):
        raise ValueError(f"vecdot: the vectors have the sizes {x.shape[-1]} and {y.shape[-1]}")
    dtype = result_dtype(like, [x, y])
    x, y = (as_array(each, like, reductions.accumulator(dtype)) for each in (x, y))
    x = elementwise.call(np.conjugate, x) if dtype.kind == "c" else x
    return as_array((x * y).sum(-1, x.dtype), like, dtype)._as_result()


# The array API's second names for these.
NUMPY[np.linalg.matmul] = lambda x1, x2, /: matmul(x1, x2)
NUMPY[np.linalg.tensordot] = lambda x1, x2, /, *, axes=2: tensordot(x1, x2, axes)
NUMPY[np.linalg.vecdot] = vecdot
