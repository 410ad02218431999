"""Reading and writing at positions that are data. Index arrays address the leading axes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stillframe.ir.op import Elementwise, Op, Value
from stillframe.ir.ops.elementwise import cast, where
from stillframe.ir.ops.reductions import accumulator
from stillframe.ir.ops.sources import iota, scalar
from stillframe.ir.ops.views import broadcast, reshape, zeros
from stillframe.ir.scalar import Element, Emitter
from stillframe.ir.sizes import Shape, Size, product
from stillframe.ir.types import INDEX, ArrayType, broadcast_shapes, check_broadcasts_to


def _check_array(xp: Any, index: Any, size: int, axis: int) -> Any:
    outside = (index < -size) | (index >= size)
    if outside.any():
        culprit = index[outside].flat[0]
        raise IndexError(f"index {culprit} is out of bounds for axis {axis} with size {size}")
    return xp.where(index < 0, index + size, index)


def _check_scalar(k: Emitter, index: Element, size: Size, axis: int) -> Element:
    wrapped = k.where(index < 0, index + k.size(size), index)
    k.fail((wrapped < 0) | (wrapped >= k.size(size)))
    return wrapped


# `gather` and `scatter` trust their indices, so each one passes through this first.
check_index = Elementwise(
    name="check_index",
    infer=lambda index, size, axis: index,
    array=_check_array,
    scalar=_check_scalar,
    may_fail=True,
)


def _gather_type(x: ArrayType, *indices: ArrayType) -> ArrayType:
    if len(indices) > len(x.shape) or any(index.dtype != INDEX for index in indices):
        raise IndexError(f"cannot index {x} with {', '.join(map(str, indices))}")
    picked = broadcast_shapes(*(index.shape for index in indices))
    return ArrayType(x.dtype, picked + x.shape[len(indices) :])


def _gather_grad(g: Value, shape: Shape, indices: Sequence[Value]) -> Value:
    wide = g if accumulator(g.dtype) == g.dtype else cast(g, dtype=accumulator(g.dtype))
    return scatter(zeros(wide, shape), wide, *indices, add=True)


gather: Op = Op(
    name="gather",
    infer=_gather_type,
    # NumPy takes 0-d indices for integers, and would give a view.
    array=lambda xp, x, *indices: x[indices] if any(i.ndim for i in indices) else x[indices].copy(),
    grads=(_gather_grad,),
)


def _scatter_type(x: ArrayType, y: ArrayType, *indices: ArrayType, add: bool) -> ArrayType:
    if x.dtype != y.dtype:
        raise TypeError(f"cannot write {y} into {x}")
    check_broadcasts_to(y.shape, _gather_type(x, *indices).shape)
    return x


def _scatter_array(
    xp: Any, x: Any, y: Any, *indices: Any, add: bool, in_place: bool = False
) -> Any:
    out = x if in_place else x.copy()
    if add:
        _add_at(xp, out, indices, y)
    else:
        out[indices] = y if xp is np else _last_writes(xp, x.shape, y, indices)
    return out


def _add_at(xp: Any, x: Any, indices: Sequence[Any], y: Any) -> None:
    """CuPy adds only to real numbers, and to integers of 32 bits or more."""
    if xp is np or x.dtype.kind == "f" or (x.dtype.kind in "iu" and x.itemsize >= 4):
        xp.add.at(x, indices, y)
    elif x.dtype.kind == "c":
        xp.add.at(x.real, indices, y.real)
        xp.add.at(x.imag, indices, y.imag)
    else:
        wide = x.astype(np.int32)
        xp.add.at(wide, indices, y.astype(np.int32))
        x[...] = wide.astype(x.dtype)


def _last_writes(xp: Any, shape: Any, y: Any, indices: Sequence[Any]) -> Any:
    """CuPy keeps any of the writes to one position, so each is given the value of the last."""
    rows: Any = 0
    for size, index in zip(shape, indices):
        rows = rows * size + index
    if rows.size < 2 or y.size <= 1:
        return y
    rest, flat = shape[len(indices) :], rows.ravel()
    order = flat.argsort(kind="stable")
    lasts = order[xp.searchsorted(flat[order], flat, "right") - 1]
    values = xp.broadcast_to(y, rows.shape + rest).reshape(flat.size, *rest)
    return values[lasts].reshape(rows.shape + rest)


def _survivors(g: Value, indices: Sequence[Value]) -> Value:
    """Which writes were not overwritten by a later one to the same position."""
    picked: Shape = broadcast_shapes(*(index.shape for index in indices))
    order = reshape(iota.like(g, count=product(picked)), to=picked)
    nobody = broadcast(scalar(g, -1, INDEX), to=g.shape[: len(indices)])
    last = gather(scatter(nobody, order, *indices, add=False), *indices)
    return reshape(last == order, to=picked + (1,) * (len(g.shape) - len(indices)))


# Where positions repeat, the last write stays; with `add`, all of them accumulate.
scatter: Op = Op(
    name="scatter",
    infer=_scatter_type,
    array=_scatter_array,
    grads=(
        lambda g, indices, add: g if add else scatter(g, zeros(g, ()), *indices, add=False),
        lambda g, indices, add: (
            gather(g, *indices) if add else where(_survivors(g, indices), gather(g, *indices), 0)
        ),
    ),
)


def _positions_array(xp: Any, mask: Any) -> tuple[Any, Any]:
    (found,) = mask.nonzero()
    padded = xp.zeros(len(mask), INDEX)
    padded[: len(found)] = found
    return padded, xp.array(len(found), INDEX)


# Where a vector of bools is true, and how often. What follows that many positions is undefined.
positions = Op(
    name="positions",
    infer=lambda mask: (ArrayType(INDEX, mask.shape), ArrayType(INDEX, ())),
    array=_positions_array,
)
