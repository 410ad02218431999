"""Matrix, dot and outer products."""

from typing import Any

import numpy as np

from stillframe.ir.ops import reductions, views
from stillframe.ir.sizes import product
from stillframe.ir.types import same_shape
from stillframe.runtime.array import Array
from stillframe.runtime.functions import elementwise, library, shapes
from stillframe.runtime.functions.table import implements
from stillframe.runtime.promotion import as_array, copy_of, leader, result_dtype


def matmul(x: Any, y: Any, /, out: Any = None) -> Any:
    like = leader(x, y)
    if isinstance(out, tuple):
        (out,) = out
    x, y = elementwise.spare([as_array(x, like), as_array(y, like)], out)
    if x.ndim == 0 or y.ndim == 0:
        raise ValueError("matmul: an operand does not have enough dimensions")
    dtype = result_dtype(like, [x, y])
    left = as_array(x if x.ndim > 1 else shapes.expand_dims(x, 0), like, dtype)
    right = as_array(y if y.ndim > 1 else shapes.expand_dims(y, 1), like, dtype)
    if left.ndim > 2 and right.ndim == 2:
        # One tall product beats a batch of short ones, and so does its gradient.
        rows = views.reshape(left, to=(product(left.shape[:-1]), left.shape[-1]))
        result = views.reshape(reductions.matmul(rows, right), to=left.shape[:-1] + right.shape[1:])
    else:
        result = reductions.matmul(left, right)
    result = shapes.squeeze(result, (-2,) * (x.ndim == 1) + (-1,) * (y.ndim == 1))._as_result()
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
        by_blas = scaled.ndim == 2 and scaled.dtype.char in "fdFD"  # whose results are row-major
        return copy_of(scaled) if by_blas and not shapes.is_row_major(scaled) else scaled
    if b.ndim <= 2:
        return matmul(a, b)
    inner = shapes.moveaxis(b, -2, 0)
    flat = matmul(a, shapes.reshape(inner, (inner.shape[0], product(inner.shape[1:]))))
    return shapes.reshape(flat, a.shape[:-1] + inner.shape[1:])


@implements(np.outer)
def outer(a: Any, b: Any, out: Any = None) -> Any:
    like = leader(a, b)
    column, row = shapes.reshape(as_array(a, like), (-1, 1)), shapes.reshape(as_array(b, like), -1)
    return elementwise.call(np.multiply, column, row, out=out)
