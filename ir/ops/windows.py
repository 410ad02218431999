"""Sliding windows, from which convolution and pooling are composed."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from stillframe.ir.op import Value, View
from stillframe.ir.ops.elementwise import accumulate
from stillframe.ir.ops.views import Hop, Key, Span, select, update, zeros
from stillframe.ir.sizes import Shape, Size, at_least, settle
from stillframe.ir.types import ArrayType


class Window(NamedTuple):
    axis: int
    size: int
    stride: int
    dilation: int

    def shape_from(self, shape: Sequence[Size]) -> Shape:
        reach = (self.size - 1) * self.dilation + 1
        if min(self[1:]) < 1 or not at_least(shape[self.axis], reach):
            raise ValueError(f"{self} does not fit an array of shape {shape}")
        count = settle((shape[self.axis] - reach) // self.stride + 1)
        return (*shape[: self.axis], self.size, count, *shape[self.axis + 1 :])


def _array(xp: Any, x: Any, to: tuple[int, ...]) -> Any:
    axis, _, stride, dilation = window = Window(*to)
    step = x.strides[axis]
    strides = (*x.strides[:axis], step * dilation, step * stride, *x.strides[axis + 1 :])
    view = xp.lib.stride_tricks.as_strided(x, window.shape_from(x.shape), strides)
    # Windows overlap, so NumPy must refuse writes. CuPy's arrays have no such flag.
    return xp.broadcast_to(view, view.shape)


def _index(index: Sequence[Any], shape: Shape, to: tuple[int, ...]) -> tuple[Any, ...]:
    axis, _, stride, dilation = to
    return (*index[:axis], index[axis] * dilation + index[axis + 1] * stride, *index[axis + 2 :])


def _along(shape: Shape, axis: int, entry: Size | Span) -> Key:
    return tuple(entry if at == axis else Span(0, size, 1) for at, size in enumerate(shape))


def _grad(g: Value, shape: Shape, to: tuple[int, ...]) -> Value:
    """At one offset within the window no two windows overlap, so each offset is one write."""
    axis, size, stride, dilation = to

    def term(offset: int) -> Value:
        place = _along(shape, axis, Span(offset * dilation, g.shape[axis + 1], stride))
        part = select(g, to=_along(g.shape, axis, offset))
        return update(zeros(g, shape), part, path=(Hop(select, place),))

    return functools.reduce(accumulate, map(term, range(size)))


# `to` has the fields of a Window. Its axis becomes two: the offset within a window, and then which
# window. In that order the last axis stays long, and loops over it vectorise.
windows = View(
    name="windows",
    infer=lambda x, to: ArrayType(x.dtype, Window(*to).shape_from(x.shape)),
    array=_array,
    index=_index,
    grads=(_grad,),
)
