"""Views, and `update`, which writes through a chain of them to make a new version of an array."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from stillframe.ir.op import Component, Op, Value, View
from stillframe.ir.ops.sources import scalar
from stillframe.ir.sizes import Shape, Size, equal, product
from stillframe.ir.types import ArrayType, check_broadcasts_to, restride, same_shape


class Span(NamedTuple):
    """A slice whose bounds are already resolved against its axis."""

    start: Size
    length: Size
    step: Size

    def as_slice(self) -> slice:
        if not self.length:
            return slice(0, 0)
        stop = self.start + self.length * self.step
        return slice(self.start, stop if stop >= 0 else None, self.step)

    def __repr__(self) -> str:
        stop = self.start + self.length * self.step
        return f"{self.start}:{stop}" + (f":{self.step}" if self.step != 1 else "")


class Hop(NamedTuple):
    """One view op and its only attribute."""

    op: View
    to: Any

    def __repr__(self) -> str:
        return f"{self.op}{self.to}"


Key: TypeAlias = tuple[Size | Span | None, ...]  # an entry per axis, and None for each new axis
Path: TypeAlias = tuple[Hop, ...]


def zeros(like: Value, shape: Shape) -> Value:
    return broadcast(scalar(like, 0, like.dtype), to=shape)


def follow(path: Path, x: Any, apply: Callable[..., Any] = Op.__call__) -> Any:
    """Take each view in turn. `apply(op, x, to=...)` says what taking one means."""
    for op, to in path:
        x = apply(op, x, to=to)
    return x


def follow_array(path: Path, xp: Any, x: Any) -> Any:
    return follow(path, x, lambda op, x, to: op.array(xp, x, to))


def broadcast_index(index: Sequence[Any], shape: Shape) -> tuple[Any, ...]:
    """Where an operand of this shape is read for the element at `index` of a broadcast result."""
    return tuple(0 if size == 1 else i for i, size in zip(index[len(index) - len(shape) :], shape))


def follow_strides(
    path: Path, shape: Shape, strides: Shape, offset: Size = 0
) -> tuple[Shape, Shape, Size] | None:
    """The shape, strides and offset of a view of strided memory; None if it takes a copy."""
    for op, to in path:
        new_shape = op.infer(ArrayType(np.dtype(complex), shape), to).shape
        if op is reshape:
            new_strides = restride(shape, strides, new_shape)
            if new_strides is None:
                return None
        else:
            units = [
                [int(a == b) for a in range(len(new_shape))] for b in range(-1, len(new_shape))
            ]
            origin, *steps = (
                sum(i * stride for i, stride in zip(op.index(unit, shape, to) or (), strides))
                for unit in units
            )
            offset, new_strides = offset + origin, tuple(step - origin for step in steps)
        shape, strides = new_shape, new_strides
    return shape, strides, offset


def _select_type(x: ArrayType, to: Key) -> ArrayType:
    if sum(entry is not None for entry in to) != len(x.shape):
        raise IndexError(f"the key {to} does not fit {x}")
    kept = (entry for entry in to if entry is None or isinstance(entry, Span))
    return ArrayType(x.dtype, tuple(1 if entry is None else entry.length for entry in kept))


def _select_index(index: Sequence[Any], shape: Shape, to: Key) -> tuple[Any, ...]:
    remaining, found = iter(index), []
    for entry in to:
        if entry is None:
            next(remaining)
        elif isinstance(entry, Span):
            found.append(next(remaining) * entry.step + entry.start)
        else:
            found.append(entry)
    return tuple(found)


select: View = View(
    name="select",
    infer=_select_type,
    # The ellipsis keeps a single element a view.
    array=lambda xp, x, to: x[(*(e.as_slice() if isinstance(e, Span) else e for e in to), ...)],
    index=_select_index,
    grads=(lambda g, shape, to: update(zeros(g, shape), g, path=(Hop(select, to),)),),
)


def inverse(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


def _permute_type(x: ArrayType, to: tuple[int, ...]) -> ArrayType:
    if sorted(to) != list(range(len(x.shape))):
        raise ValueError(f"axes {to} don't match an array of {len(x.shape)} dimensions")
    return ArrayType(x.dtype, tuple(x.shape[axis] for axis in to))


permute: View = View(
    name="permute",
    infer=_permute_type,
    array=lambda xp, x, to: x.transpose(to),
    index=lambda index, shape, to: tuple(index[axis] for axis in inverse(to)),
    grads=(lambda g, to: permute(g, to=inverse(to)),),
)


def _broadcast_type(x: ArrayType, to: Shape) -> ArrayType:
    check_broadcasts_to(x.shape, to)
    return ArrayType(x.dtype, to)


broadcast = View(
    name="broadcast",
    infer=_broadcast_type,
    array=lambda xp, x, to: xp.broadcast_to(x, to),
    index=lambda index, shape, to: broadcast_index(index, shape),
    grads=(lambda g: g,),
)


def _reshape_type(x: ArrayType, to: Shape) -> ArrayType:
    if not equal(product(x.shape), product(to)):
        raise ValueError(f"cannot reshape array of size {product(x.shape)} into shape {to}")
    return ArrayType(x.dtype, to)


def _reshape_index(index: Sequence[Any], shape: Shape, to: Shape) -> tuple[Any, ...] | None:
    """Splitting an axis is affine. Merging two would take a division."""
    pieces, found = list(zip(index, to)), []
    for size in shape:
        position: Any = 0
        covered: Size = 1
        while covered != size:
            if not pieces:
                return None
            i, extent = pieces.pop(0)
            position, covered = position * extent + i, covered * extent
        found.append(position)
    return tuple(found)


reshape: View = View(
    name="reshape",
    infer=_reshape_type,
    array=lambda xp, x, to: x.reshape(to),
    index=_reshape_index,
    grads=(lambda g, shape: reshape(g, to=shape),),
)


# The same elements, for work that must not be merged with earlier work, or moved up to it.
afresh = View(
    name="afresh",
    infer=lambda x, to: x,
    array=lambda xp, x, to: x,
    index=lambda index, shape, to: tuple(index),
)

# `to` is "real" or "imag".
part = Component(
    name="part",
    infer=lambda x, to: ArrayType(np.finfo(x.dtype).dtype, x.shape),
    array=lambda xp, x, to: getattr(x, to),
    index=lambda index, shape, to: tuple(index),
    scalar=lambda k, x, to: getattr(x, to),
    kinds="c",
)


def _update_type(x: ArrayType, y: ArrayType, path: Path) -> ArrayType:
    if x.dtype != y.dtype:
        raise TypeError(f"cannot write {y} into {x}")
    check_broadcasts_to(y.shape, follow(path, x, lambda op, x, to: op.infer(x, to)).shape)
    return x


def _update_array(xp: Any, x: Any, y: Any, path: Path, in_place: bool = False) -> Any:
    out = x if in_place else x.copy()
    follow_array(path, xp, out)[...] = y
    return out


# Every hop of `path` must be a view, not a copy, of row-major memory.
update: Op = Op(
    name="update",
    infer=_update_type,
    array=_update_array,
    grads=(
        lambda g, path: update(g, zeros(g, ()), path=path),
        lambda g, path: follow(path, g),
    ),
)


def piece(shapes: Sequence[Shape], position: int, axis: int) -> Key:
    """Where one operand of `concatenate` lies in the result."""
    start = sum(shape[axis] for shape in shapes[:position])
    return tuple(Span(start if a == axis else 0, n, 1) for a, n in enumerate(shapes[position]))


def _concatenate_type(*types: ArrayType, axis: int) -> ArrayType:
    dtype, shape = types[0]
    before, after = shape[:axis], shape[axis + 1 :]
    for other in types:
        rest = other.shape[:axis] + other.shape[axis + 1 :]
        if len(other.shape) != len(shape) or not same_shape(rest, before + after):
            raise ValueError(f"cannot concatenate {shape} and {other.shape} along axis {axis}")
        if other.dtype != dtype:
            raise TypeError(f"cannot concatenate {dtype} and {other.dtype}")
    return ArrayType(dtype, (*before, sum(other.shape[axis] for other in types), *after))


concatenate = Op(
    name="concatenate",
    infer=_concatenate_type,
    array=lambda xp, *arrays, axis: xp.concatenate(arrays, axis),
    grads=(lambda g, shapes, position, axis: select(g, to=piece(shapes, position, axis)),),
    variadic=True,
)
