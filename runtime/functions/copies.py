"""Arrays made of another's elements: repeated, padded, or cut to a triangle or a diagonal."""

from typing import Any

import numpy as np

from stillframe.ir.ops import views
from stillframe.ir.ops.sources import iota
from stillframe.ir.sizes import Shape, Size, at_least, larger, settle, smaller
from stillframe.ir.types import INDEX
from stillframe.runtime.functions import creation, elementwise, indexing, scans, shapes
from stillframe.runtime.functions.library import composes, is_tensor
from stillframe.runtime.functions.table import as_axes, as_axis, as_shape, as_size
from stillframe.runtime.modes import open_recording
from stillframe.runtime.promotion import as_array, copy_of, leader


def _stretched(a: Any, before: Shape, after: Shape) -> Any:
    """A copy in which each axis is repeated `before` times whole, and `after` times by element."""
    triples = list(zip(before, a.shape, after))
    spaced = views.reshape(a, to=tuple(n for size in a.shape for n in (1, size, 1)))
    spread = copy_of(views.broadcast(spaced, to=tuple(n for each in triples for n in each)))
    return views.reshape(spread, to=tuple(p * n * q for p, n, q in triples))


@composes(np.tile)
def tile(A: Any, reps: Any) -> Any:
    counts = as_shape(list(reps) if shapes.is_sequence(reps) else reps)
    a = shapes.at_least_rank(len(counts), A)
    if all(count == 1 for count in counts):
        return elementwise.copy(a)
    return _stretched(a, (1,) * (a.ndim - len(counts)) + counts, (1,) * a.ndim)


@composes(np.repeat)
def repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    like = leader(a, repeats)
    a = as_array(a, like)
    a = shapes.reshape(a, -1) if axis is None or not a.ndim else a
    axis = as_axis(axis or 0, a.ndim)
    if isinstance(repeats, list | tuple) and all(type(each) is int for each in repeats):
        sources = like._literal(np.repeat(np.arange(int(a.shape[axis])), repeats))
    elif shapes.is_sequence(repeats):
        sources = _sources(shapes.broadcast_to(as_array(repeats, like), a.shape[axis]))
    else:
        counts = as_shape([repeats if at == axis else 1 for at in range(a.ndim)])
        return _stretched(a, (1,) * a.ndim, counts)
    return indexing.take(a, sources, axis)


def _sources(counts: Any) -> Any:
    """Each position of `counts`, as often as it says."""
    if not np.can_cast(counts.dtype, INDEX):
        raise TypeError(f"repeats must be integers, not {counts.dtype}")
    counts = as_array(counts, counts, INDEX)
    if counts._traced:
        open_recording().expect((counts >= 0).all()._value())
    elif (counts < 0).any():
        raise ValueError("repeats may not contain negative values")
    (total,) = as_shape(counts.sum())
    steps = creation.full(counts, total + 1, 0, INDEX)
    indexing.setitem(steps, scans.cumsum(counts), 1, add=True)
    return shapes.sliced(scans.cumsum(steps), {0: slice(total)})


def _reflected(at: Any, size: Size, overlap: int) -> Any:
    """Positions bounce between the ends, which are met twice if `overlap` is 1."""
    period = larger(2 * (size - 1 + overlap), 1)
    return elementwise.call(np.minimum, at % period, -(at % period) + (period - overlap))


# Which element a position outside an axis of some size shows.
_BORDERS = {
    "edge": lambda at, size: elementwise.clip(at, 0, size - 1),
    "wrap": lambda at, size: at % size,
    "reflect": lambda at, size: _reflected(at, size, 0),
    "symmetric": lambda at, size: _reflected(at, size, 1),
}


def _widths(value: Any) -> Any:
    if shapes.is_sequence(value):
        return [_widths(each) for each in value]
    width = as_size(value)
    if not at_least(width, 0):
        raise ValueError("index can't contain negative values")
    return settle(width)


@composes(np.pad)
def pad(array: Any, pad_width: Any, mode: Any = "constant", *, constant_values: Any = None) -> Any:
    if mode != "constant" and (mode not in _BORDERS or constant_values is not None):
        return NotImplemented
    a = as_array(array, leader(array, constant_values))
    if isinstance(pad_width, dict):
        given = dict(zip(as_axes(list(pad_width), a.ndim), pad_width.values()))
        pad_width = [given.get(axis, 0) for axis in range(a.ndim)]
        pad_width = [each if isinstance(each, tuple) else (each, each) for each in pad_width]
    widths = np.broadcast_to(np.array(_widths(pad_width), object), (a.ndim, 2)).tolist()
    if mode != "constant" and any(any(w) and not at_least(n, 1) for n, w in zip(a.shape, widths)):
        raise ValueError(f"can't extend an empty axis using the mode {mode!r}")
    out = creation.full(a, [n + sum(w) for n, w in zip(a.shape, widths)], 0, a.dtype)
    if not is_tensor(a) and shapes.is_row_major(a.T) and not shapes.is_row_major(a):
        out = elementwise.in_order(out, "F")
    inner = {at: slice(w[0], w[0] + n) for at, (n, w) in enumerate(zip(a.shape, widths))}
    shapes.sliced(out, inner)._write(a)
    if mode == "constant" and constant_values is None:
        return out
    # Later axes are filled over the borders of earlier ones, so they decide the corners.
    for axis, (size, (before, after)) in enumerate(zip(a.shape, widths)):
        for side, (start, count) in enumerate([(-before, before), (size, after)]):
            if count == 0:
                continue
            if mode == "constant":
                values = as_array(constant_values, a, a.dtype)
                border = views.broadcast(values, to=(a.ndim, 2))[axis, side]
            else:
                sources = _BORDERS[mode](iota.like(a, count=count) + start, size)
                border = indexing.take(out, sources + before, axis)
            shapes.sliced(out, {axis: slice(before + start, before + start + count)})._write(border)
    return out


def _triangle(compare: np.ufunc, m: Any, k: Any) -> Any:
    m = as_array(m)
    if not m.ndim:
        raise ValueError("a triangle needs at least one dimension")
    kept = elementwise.call(compare, creation.offsets(m, *(m.shape * 2)[-2:]), as_size(k))
    return elementwise.select(kept, m, as_array(0, m, m.dtype))


@composes(np.tril)
def tril(m: Any, k: Any = 0) -> Any:
    return _triangle(np.less_equal, m, k)


@composes(np.triu)
def triu(m: Any, k: Any = 0) -> Any:
    return _triangle(np.greater_equal, m, k)


def take_diagonal(a: Any, offset: Any, axis1: Any, axis2: Any) -> Any:
    """A copy, with the diagonal as its first axis."""
    a, offset = shapes.moveaxis(a, (axis1, axis2), (0, 1)), as_size(offset)
    row, column = larger(-offset, 0), larger(offset, 0)
    count = settle(larger(smaller(a.shape[0] - row, a.shape[1] - column), 0))
    steps = iota.like(a, count=count)
    return indexing.getitem(a, (steps + row, steps + column))


@composes(np.diagonal, plain=False)  # which for a plain array is a view
def diagonal(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Any:
    return shapes.moveaxis(take_diagonal(a, offset, axis1, axis2), 0, -1)


@composes(np.diag, plain=False)
def diag(v: Any, k: Any = 0) -> Any:
    if v.ndim != 1:
        return diagonal(v, k) if v.ndim == 2 else NotImplemented
    k = as_size(k)
    row = pad(v, (larger(k, 0), larger(-k, 0)))
    on_diagonal = creation.offsets(v, row.size, row.size) == k
    return elementwise.select(on_diagonal, row, as_array(0, v, v.dtype))


@composes(np.trace, plain=False)
def trace(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1, dtype: Any = None) -> Any:
    return take_diagonal(a, offset, axis1, axis2).sum(0, dtype)


@composes(np.meshgrid)
def meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> Any:
    like = leader(xi)
    if indexing not in ("xy", "ij") or not (copy or is_tensor(like)):
        return NotImplemented
    axes = creation.open_mesh([shapes.reshape(as_array(each, like), -1) for each in xi])
    if indexing == "xy" and len(axes) > 1:
        axes = tuple(shapes.swapaxes(each, 0, 1) for each in axes)
    axes = axes if sparse else shapes.broadcast_arrays(*axes)
    return tuple(map(copy_of, axes)) if copy else axes
