"""Reductions and the matrix product."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from stillframe.ir.op import Elementwise, Op, Reduction, Rule, Value
from stillframe.ir.ops.elementwise import add, maximum, minimum, multiply, where
from stillframe.ir.ops.sources import iota
from stillframe.ir.ops.views import broadcast, permute, reshape
from stillframe.ir.sizes import equal, product
from stillframe.ir.types import ArrayType, DType, broadcast_shapes


def accumulator(dtype: DType) -> DType:
    """What sums of `dtype` are kept in: half precision would lose most of a long one."""
    return np.dtype(np.float32) if dtype == np.float16 else dtype


def _declare(
    name: str, combine: Elementwise, start: Callable[[DType], Any], grad: Rule
) -> Reduction:
    def infer(x: ArrayType, axes: tuple[int, ...]) -> ArrayType:
        assert combine.ufunc is not None
        if combine.ufunc.identity is None and not all(x.shape[axis] for axis in axes):
            raise ValueError(
                f"zero-size array to reduction operation {combine} which has no identity"
            )
        return ArrayType(x.dtype, tuple(1 if a in axes else n for a, n in enumerate(x.shape)))

    def array(xp: Any, x: Any, axes: tuple[int, ...]) -> Any:
        if xp is np and combine in (maximum, minimum) and _is_many_short(x, axes):
            slabs = np.moveaxis(x, axes, range(len(axes)))
            parts = (slabs[at] for at in np.ndindex(slabs.shape[: len(axes)]))
            return np.expand_dims(functools.reduce(getattr(np, combine.name), parts), axes)
        wide = {"dtype": accumulator(x.dtype)} if combine in (add, multiply) else {}
        return getattr(x, name)(axis=axes, keepdims=True, **wide).astype(x.dtype, copy=False)

    return Reduction(
        name=name, infer=infer, array=array, combine=combine, start=start, grads=(grad,)
    )


def _is_many_short(x: Any, axes: tuple[int, ...]) -> bool:
    """As in pooling. NumPy would start its inner loop afresh for every few elements."""
    count = math.prod(x.shape[axis] for axis in axes)
    return bool(1 < count <= 16 and x.size > 256 * count)


def _limits(dtype: DType) -> tuple[Any, Any]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-math.inf, math.inf)


def _extreme_grad(g: Value, out: Value, x: Value, axes: tuple[int, ...]) -> Value:
    """On a tie the first extreme element gets the gradient."""
    folded = tuple(size if axis in axes else 1 for axis, size in enumerate(x.shape))
    order = reshape(iota.like(g, count=product(folded)), to=folded)
    first = reduce_min(where((x == out) | (x != x), order, product(folded)), axes=axes)
    return where(order == first, g, 0)


def _prod_grad(g: Value, x: Value, axes: tuple[int, ...]) -> Value:
    """The product of the other elements, without dividing by a zero."""
    is_zero = where(x == 0, 1, 0)
    nonzero = where(x == 0, 1, x)
    other_zeros = reduce_sum(is_zero, axes=axes) - is_zero
    # Where there is one other zero, it is a factor, which a second derivative must find.
    zeros = where(x == 0, x, 0)
    factor = where(other_zeros == 0, 1, reduce_sum(zeros, axes=axes) - zeros)
    return g * factor * where(other_zeros > 1, 0, reduce_prod(nonzero, axes=axes) / nonzero)


reduce_sum = _declare("sum", add, lambda dtype: 0, lambda g, shape: broadcast(g, to=shape))
reduce_prod = _declare("prod", multiply, lambda dtype: 1, _prod_grad)
reduce_max = _declare("max", maximum, lambda dtype: _limits(dtype)[0], _extreme_grad)
reduce_min = _declare("min", minimum, lambda dtype: _limits(dtype)[1], _extreme_grad)


def _matmul_type(x: ArrayType, y: ArrayType) -> ArrayType:
    if x.dtype != y.dtype:
        raise TypeError(f"cannot multiply {x} by {y}")
    if not equal(x.shape[-1], y.shape[-2]):
        raise ValueError(f"matmul: the inner sizes of {x.shape} and {y.shape} differ")
    batch = broadcast_shapes(x.shape[:-2], y.shape[:-2])
    return ArrayType(x.dtype, (*batch, x.shape[-2], y.shape[-1]))


def transposed(rank: int) -> tuple[int, ...]:
    return (*range(rank - 2), rank - 1, rank - 2)


# Both operands have at least two axes.
matmul: Op = Op(
    name="matmul",
    infer=_matmul_type,
    array=lambda xp, x, y: xp.matmul(x, y),
    grads=(
        lambda g, y: matmul(g, permute(y, to=transposed(len(y.shape)))),
        lambda g, x: matmul(permute(x, to=transposed(len(x.shape))), g),
    ),
)
