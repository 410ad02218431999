"""Reshaping, reordering, joining and splitting."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from stillframe.ir.ops import views
from stillframe.ir.ops.reductions import transposed
from stillframe.ir.ops.views import Span
from stillframe.ir.ops.windows import windows
from stillframe.ir.sizes import (
    Size,
    always,
    at_least,
    equal,
    example,
    is_local,
    larger,
    product,
    settle,
    smaller,
    wrapped,
)
from stillframe.ir.types import broadcast_shapes, dense_strides, is_dense
from stillframe.runtime.functions.table import (
    LARGEST_SIZE,
    NUMPY,
    PLAIN,
    as_axes,
    as_axis,
    as_shape,
    as_size,
    as_sizes,
    implements,
)
from stillframe.runtime.modes import open_recording
from stillframe.runtime.promotion import as_array, copy_of, leader, operands, result_dtype

NUMPY[np.shape] = lambda a: as_array(a).shape
NUMPY[np.ndim] = lambda a: as_array(a).ndim
NUMPY[np.size] = lambda a: as_array(a).size


@implements(np.reshape)
def _reshape(a: Any, /, shape: Any, order: Any = "C") -> Any:
    """As in NumPy it is the method, which for a scalar may give a scalar."""
    return as_array(a).reshape(shape, order=order)


def reshape(a: Any, /, shape: Any) -> Any:
    a, sizes = as_array(a), as_sizes(shape)
    if sum(size < 0 for size in sizes) > 1:
        raise ValueError("can only specify one unknown dimension")
    known = product(size for size in sizes if size >= 0)
    if known == 0 and any(size < 0 for size in sizes):
        raise ValueError(f"cannot reshape array of size {a.size} into shape {sizes}")
    return views.reshape(a, to=tuple(settle(a.size // known) if n < 0 else n for n in sizes))


@implements(np.ravel)
def ravel(a: Any) -> Any:
    return reshape(contiguous(as_array(a)), -1)


def is_row_major(a: Any) -> bool:
    """Whether it is sure to be, whatever its free sizes are."""
    return a.size == 0 or is_dense(a.shape, a._strides())


def contiguous(a: Any) -> Any:
    """`a` itself if it is row-major, or else a copy that is."""
    if is_row_major(a):
        return a
    axes = zip(a.shape, a._strides(), dense_strides(a.shape))
    gaps = [(size, stride - dense) for size, stride, dense in axes if size != 1 and stride != dense]
    if not is_local(tuple(gaps)):
        return copy_of(a) if any(gap for _, gap in gaps) else a
    copy = copy_of(a)
    if not any(always(n - 2) and (always(gap - 1) or always(-gap - 1)) for n, gap in gaps):
        copy._storage.may_show(a, open_recording().step)
    return copy


def flatten(a: Any) -> Any:
    return copy_of(reshape(a, -1))


@implements(np.transpose)
def transpose(a: Any, axes: Any = None) -> Any:
    a = as_array(a)
    if a._as_array() is not a and (axes is None or not as_sizes(axes)):
        return a  # a scalar
    return views.permute(
        a, to=tuple(range(a.ndim))[::-1] if axes is None else as_axes(axes, a.ndim)
    )


@implements(np.matrix_transpose, np.linalg.matrix_transpose)
def matrix_transpose(x: Any, /) -> Any:
    if x.ndim < 2:
        raise ValueError("matrix transpose with ndim < 2 is undefined")
    return views.permute(x, to=transposed(x.ndim))


@implements(np.swapaxes)
def swapaxes(a: Any, axis1: int, axis2: int) -> Any:
    first, second = as_axis(axis1, a.ndim), as_axis(axis2, a.ndim)
    return transpose(a, [{first: second, second: first}.get(axis, axis) for axis in range(a.ndim)])


@implements(np.moveaxis)
def moveaxis(a: Any, source: Any, destination: Any) -> Any:
    placed = dict(zip(as_axes(destination, a.ndim), as_axes(source, a.ndim), strict=True))
    others = (axis for axis in range(a.ndim) if axis not in placed.values())
    return transpose(a, [placed[at] if at in placed else next(others) for at in range(a.ndim)])


@implements(np.rollaxis, table=PLAIN)
def _rollaxis(a: Any, axis: Any, start: Any = 0) -> Any:
    axis = as_axis(axis, a.ndim)
    start = a.ndim if start == a.ndim else as_axis(start, a.ndim)
    return moveaxis(a, axis, start - (axis < start))


@implements(np.expand_dims)
def expand_dims(a: Any, axis: Any) -> Any:
    a = as_array(a)
    rank = a.ndim + len(as_sizes(axis))
    new, old = as_axes(axis, rank), iter(a.shape)
    return views.reshape(a, to=tuple(1 if at in new else next(old) for at in range(rank)))


@implements(np.squeeze)
def squeeze(a: Any, axis: Any = None) -> Any:
    a = as_array(a)
    if axis is None and is_local(a.shape):
        raise TypeError("whether an axis has size 1 is known only while the graph runs")
    ones = [at for at, size in enumerate(a.shape) if size == 1]
    dropped = ones if axis is None else as_axes(axis, a.ndim)
    if not set(dropped).issubset(ones):
        raise ValueError("cannot select an axis to squeeze out which has size not equal to one")
    kept = tuple(size for at, size in enumerate(a.shape) if at not in dropped)
    return views.reshape(a, to=kept) if dropped else a


@implements(np.broadcast_to)
def broadcast_to(array: Any, shape: Any) -> Any:
    return views.broadcast(as_array(array), to=as_shape(shape))


@implements(np.broadcast_arrays)
def broadcast_arrays(*args: Any) -> tuple[Any, ...]:
    like = leader(args)
    arrays = [as_array(each, like)._as_array() for each in args]
    shape = broadcast_shapes(*(each.shape for each in arrays))
    ones = [size == 1 for size in shape]  # the other sizes are now known to be equal
    return tuple(
        x if [size == 1 for size in x.shape] == ones else views.broadcast(x, to=shape)
        for x in arrays
    )


def at_least_rank(rank: int, a: Any, /) -> Any:
    a = as_array(a)
    return a if a.ndim >= rank else views.reshape(a, to=(1,) * (rank - a.ndim) + a.shape)


NUMPY[np.atleast_1d] = functools.partial(at_least_rank, 1)
NUMPY[np.atleast_2d] = functools.partial(at_least_rank, 2)


_PLAIN = frozenset({int, type(None)})


def span(entry: slice, size: Size) -> Span:
    """`slice.indices`, for sizes that may be symbolic."""
    if type(size) is int and _PLAIN.issuperset(map(type, (entry.start, entry.stop, entry.step))):
        picked = range(size)[entry]
        return Span(picked.start, len(picked), picked.step) if picked else Span(0, 0, 1)
    step = 1 if entry.step is None else as_size(entry.step)
    if not isinstance(step, int) and not open_recording().has_free_steps:
        step = int(step)
    if not step:
        raise ValueError("slice step cannot be zero")
    sign = 1 if step > 0 else -1
    stride, (low, high) = settle(step * sign), (0, size) if sign > 0 else (-1, size - 1)

    def bound(value: Any, default: Size) -> Size:
        if value is None:
            return default
        return larger(smaller(wrapped(as_size(value), size), high), low)

    start = bound(entry.start, low if sign > 0 else high)
    stop = bound(entry.stop, high if sign > 0 else low)
    if not isinstance(stride, int) and not at_least(LARGEST_SIZE, stride):
        raise OverflowError("the step of a slice is too large")
    length = settle((larger((stop - start) * sign, 0) + stride - 1) // stride)
    return Span(start, length, stride * sign) if length != 0 else Span(0, 0, 1)


def sliced(a: Any, slices: dict[int, slice]) -> Any:
    key = tuple(span(slices.get(axis, slice(None)), size) for axis, size in enumerate(a.shape))
    return views.select(a, to=key)


@implements(np.flip)
def flip(m: Any, axis: Any = None) -> Any:
    if m.ndim == 0:
        return copy_of(m)._as_result()
    axes = range(m.ndim) if axis is None else as_axes(axis, m.ndim)
    return sliced(m, dict.fromkeys(axes, slice(None, None, -1)))


NUMPY[np.flipud] = lambda m: flip(m, as_axis(0, m.ndim))
NUMPY[np.fliplr] = lambda m: flip(m, as_axis(1, m.ndim))


@implements(np.rot90, table=PLAIN)
def _rot90(m: Any, k: Any = 1, axes: Any = (0, 1)) -> Any:
    m, turns = as_array(m), int(as_size(k) % 4)
    first, second = as_axes(axes, m.ndim)
    flipped = flip(m, [(), (second,), (first, second), (first,)][turns])
    return swapaxes(flipped, first, second) if turns % 2 else flipped


@implements(np.lib.stride_tricks.sliding_window_view, table=PLAIN)
def _sliding_window_view(x: Any, window_shape: Any, axis: Any = None) -> Any:
    x = as_array(x)
    axes = [as_axis(each, x.ndim) for each in as_sizes(range(x.ndim) if axis is None else axis)]
    for at, size in zip(axes, as_sizes(window_shape), strict=True):
        x = moveaxis(windows(x, to=(at, int(size), 1, 1)), at, -1)
    return views.broadcast(x, to=x.shape)  # which makes it read-only


def _joinable(arrays: Any, weak: bool = False) -> list[Any]:
    """With `weak`, Python's numbers promote as they do in arithmetic."""
    if not isinstance(arrays, list | tuple):
        raise TypeError("the arrays to join must be a list or a tuple")
    if not arrays:
        raise ValueError("need at least one array to concatenate")
    like = leader(arrays)
    items = operands(*arrays)[1] if weak else [as_array(array, like) for array in arrays]
    dtype = result_dtype(like, items)
    return [as_array(item, like, dtype) for item in items]


@implements(np.concatenate)
def concatenate(arrays: Sequence[Any], /, axis: int | None = 0) -> Any:
    items = _joinable(arrays, weak=axis is None)
    if axis is None:
        items, axis = [reshape(item, -1) for item in items], 0
    axis = as_axis(axis, items[0].ndim)
    order = _joint_order(items)
    if order == tuple(range(len(order))):
        return views.concatenate(*items, axis=axis)
    joined = views.concatenate(*(views.permute(x, to=order) for x in items), axis=order.index(axis))
    return views.permute(joined, to=views.inverse(order))


def _joint_order(items: list[Any]) -> tuple[int, ...]:
    """The memory order of a concatenation, outermost axis first. A Tensor's is row-major."""
    rank = items[0].ndim
    if rank < 2 or hasattr(items[0], "requires_grad") or any(x.ndim != rank for x in items):
        return tuple(range(rank))
    layouts = [(x.shape, [abs(example(stride)) for stride in x._strides()]) for x in items]
    order = list(range(rank))
    for at in range(1, rank):  # NumPy's insertion sort: an axis moves out if all items agree
        axis, place = order[at], at
        for earlier in reversed(range(at)):
            other = order[earlier]
            votes = [
                strides[axis] > strides[other]
                for shape, strides in layouts
                if shape[axis] != 1 and shape[other] != 1
            ]
            if not all(votes):
                break
            place = earlier if votes else place
        order.insert(place, order.pop(at))
    return tuple(order)


@implements(np.stack)
def stack(arrays: Sequence[Any], axis: int = 0) -> Any:
    return concatenate([expand_dims(item, as_size(axis)) for item in _joinable(arrays)], axis)


@implements(np.vstack)
def vstack(tup: Sequence[Any]) -> Any:
    return concatenate([at_least_rank(2, item) for item in _joinable(tup)])


@implements(np.hstack)
def hstack(tup: Sequence[Any]) -> Any:
    items = [at_least_rank(1, item) for item in _joinable(tup)]
    return concatenate(items, 0 if items[0].ndim == 1 else 1)


def is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0


@implements(np.array_split)
def array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    axis = as_axis(axis, ary.ndim)
    if is_sequence(indices_or_sections):
        cuts = list(indices_or_sections)
    else:
        count = int(as_size(indices_or_sections))
        if count <= 0:
            raise ValueError("number sections must be larger than 0.")
        each, extra = ary.shape[axis] // count, ary.shape[axis] % count
        cuts = [each * part + smaller(part, extra) for part in range(1, count)]
    return [sliced(ary, {axis: slice(*ends)}) for ends in itertools.pairwise([0, *cuts, None])]


@implements(np.split)
def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    if not is_sequence(indices_or_sections):
        count, size = int(as_size(indices_or_sections)), ary.shape[as_axis(axis, ary.ndim)]
        if count <= 0 or not equal(size % count, 0):
            raise ValueError("array split does not result in an equal division")
        indices_or_sections = [size // count * part for part in range(1, count)]
    return array_split(ary, indices_or_sections, axis)


PLAIN[np.hsplit] = lambda ary, sections, /: split(ary, sections, min(ary.ndim - 1, 1))
PLAIN[np.vsplit] = lambda ary, sections, /: split(ary, sections, 0 if ary.ndim > 1 else ary.ndim)
PLAIN[np.dsplit] = lambda ary, sections, /: split(ary, sections, 2)


@implements(np.unstack)
def unstack(x: Any, /, *, axis: int = 0) -> tuple[Any, ...]:
    return tuple(moveaxis(x, as_size(axis), 0))


@implements(np.roll)
def roll(a: Any, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return reshape(roll(reshape(a, -1), shift, 0), a.shape)
    if is_sequence(shift) or is_sequence(axis):
        shifts, axes = (list(each) if is_sequence(each) else [each] for each in (shift, axis))
        (count,) = broadcast_shapes((len(shifts),), (len(axes),))
        for at in range(count):
            a = roll(a, shifts[at % len(shifts)], axes[at % len(axes)])
        return a if count else a._laid_out_like(copy_of(a))
    axis, cut = as_axis(axis, a.ndim), -as_size(shift)
    size = a.shape[axis]
    if is_local(cut) or not -size <= cut <= size:  # a slice takes any nearer cut as it is
        cut = cut - cut // size * size if size else 0
    return a._laid_out_like(copy_of(concatenate(split(a, [cut], axis)[::-1], axis)))
