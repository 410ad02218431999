"""`x[key]` and `x[key] = value`, in every form that NumPy has."""

from typing import Any, NamedTuple

import numpy as np

from stillframe.ir.graph import Node
from stillframe.ir.ops import views
from stillframe.ir.ops.control import results_of
from stillframe.ir.ops.indexing import check_index, gather, positions, scatter
from stillframe.ir.ops.sources import iota
from stillframe.ir.ops.views import Span
from stillframe.ir.sizes import Size, Symbolic, at_least, wrapped
from stillframe.ir.types import BOOL, INDEX, broadcast_shapes, same_shape
from stillframe.runtime import devices
from stillframe.runtime.array import Array
from stillframe.runtime.functions import elementwise, shapes
from stillframe.runtime.functions.table import (
    LARGEST_SIZE,
    PLAIN,
    as_axis,
    implements,
    known_integer,
    without_enum,
)
from stillframe.runtime.modes import open_recording
from stillframe.runtime.promotion import (
    PYTHON_KINDS,
    as_array,
    copy_of,
    fitted,
    leader,
    result_dtype,
)


class _Place(NamedTuple):
    """A key, split into a view and the index arrays that address its leading axes."""

    view: Any
    indices: list[Any]
    position: int  # where NumPy puts the axes that those arrays select

    def reorder(self) -> tuple[int, ...]:
        """The permutation from `gather`'s result to NumPy's."""
        picked = len(broadcast_shapes(*(index.shape for index in self.indices)))
        rest = list(range(picked, picked + self.view.ndim - len(self.indices)))
        return (*rest[: self.position], *range(picked), *rest[self.position :])


def getitem(x: Any, key: Any) -> Any:
    like = leader(x, key)
    entries = _entries(key, like)
    place = _locate(*_flattened(as_array(x, like), entries))
    if place.indices:
        result = gather(place.view, *place.indices)
        result = views.permute(result, to=place.reorder()) if place.position else result
    else:
        result = place.view
    if result.ndim or _has_ellipsis(entries) or result._elements_are_views:
        return result
    return copy_of(result)._as_result()  # one element is a value, not a view


def setitem(x: Any, key: Any, value: Any, add: bool = False) -> None:
    entries, value = _entries(key, x), without_enum(value)
    if isinstance(value, np.generic) and x.dtype.kind in "iu":
        value = value.item()  # NumPy checks that a scalar fits, but lets an array wrap
    elif isinstance(value, Array) and value._as_array() is not value:
        value = fitted(value._as_array(), x.dtype) if value.dtype.kind != "c" else value
    value = as_array(value, x, x.dtype)
    if _is_one_mask(entries) and value.ndim == 0 and not add:
        _check_mask(entries[0], x.shape[: entries[0].ndim])
        mask = shapes.reshape(entries[0], entries[0].shape + (1,) * (x.ndim - entries[0].ndim))
        x._write(elementwise.select(mask, value, x))
        return
    place = _locate(*_flattened(x, entries))
    rank = len(place.reorder())
    if value.ndim > rank and (rank == 0 or _is_one_mask(entries)) and not _has_ellipsis(entries):
        raise ValueError("setting an array element with a sequence")
    if value.ndim > rank and all(size == 1 for size in value.shape[: value.ndim - rank]):
        value = views.reshape(value, to=value.shape[value.ndim - rank :])
    if place.position:
        padded = views.reshape(value, to=(1,) * (rank - value.ndim) + value.shape)
        value = views.permute(padded, to=views.inverse(place.reorder()))
    if place.indices:
        value = scatter(place.view, value, *place.indices, add=add)
    elif add:
        value = elementwise.call(np.add, place.view, value)
    place.view._write(value)


def _entries(key: Any, like: Array) -> list[Any]:
    def convert(entry: Any) -> Any:
        if isinstance(entry, Array) and entry._as_array() is not entry:  # a scalar, not an array
            entry = known_integer(entry)
        if entry is None or entry is ... or type(entry) in (slice, int, Symbolic):
            return entry
        if isinstance(without_enum(entry), np.integer):
            return int(entry)
        listed = isinstance(entry, list | tuple | range)
        if not (listed or isinstance(entry, Array | bool | np.bool_) or hasattr(entry, "shape")):
            raise IndexError(f"{type(entry).__name__} is not a valid index")
        if type(entry) is np.ndarray and not like._traced:  # as CuPy's arrays take them
            entry = devices.move(entry, like.device)
        array = as_array(entry, like)
        if array.dtype.kind not in "biu" and not (listed and array.size == 0):
            raise IndexError("arrays used as indices must be of integer (or boolean) type")
        return array if array.dtype == BOOL else as_array(array, like, INDEX)

    return [convert(entry) for entry in (key if isinstance(key, tuple) else (key,))]


def _has_ellipsis(entries: list[Any]) -> bool:
    return any(entry is ... for entry in entries)


def _is_mask(entry: Any) -> bool:
    return isinstance(entry, Array) and entry.dtype == BOOL


def _is_one_mask(entries: list[Any]) -> bool:
    return len(entries) == 1 and _is_mask(entries[0])


def _check_mask(mask: Array, shape: Any) -> None:
    if not same_shape(mask.shape, shape):
        raise IndexError(f"boolean index of shape {mask.shape} did not match axes of shape {shape}")


def _locate(x: Any, entries: list[Any]) -> _Place:
    taken = sum(e.ndim if _is_mask(e) else e is not None and e is not ... for e in entries)
    ellipses = sum(entry is ... for entry in entries)
    if taken > x.ndim:
        raise IndexError(
            f"too many indices for array: array is {x.ndim}-dimensional, but {taken} were indexed"
        )
    if ellipses > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")

    key: list[Any] = []
    indices: dict[int, Any] = {}  # by axis of the view
    axis = rank = 0  # of `x`, and of the view

    def keep(entry: slice = slice(None)) -> None:
        nonlocal axis, rank
        if type(entry.step) is int and abs(entry.step) > LARGEST_SIZE:  # one element either way
            entry = slice(entry.start, entry.stop, LARGEST_SIZE * (1 if entry.step > 0 else -1))
        key.append(shapes.span(entry, x.shape[axis]))
        axis, rank = axis + 1, rank + 1

    def pick(index: Any, checked: bool = False) -> None:
        indices[rank] = index if checked else check_index(index, size=x.shape[axis], axis=axis)
        keep()

    for entry in entries if ellipses else [*entries, ...]:
        if entry is ...:
            for _ in range(x.ndim - taken):
                keep()
        elif isinstance(entry, slice):
            keep(entry)
        elif entry is None or (_is_mask(entry) and entry.ndim == 0):
            if entry is not None:
                (index,) = nonzero(shapes.reshape(entry, 1))
                indices[rank] = index
            key.append(None)
            rank += 1
        elif _is_mask(entry):
            _check_mask(entry, x.shape[axis : axis + entry.ndim])
            for index in nonzero(entry):
                pick(index, checked=entry.ndim == 1)
        elif isinstance(entry, Array):
            pick(entry)
        else:
            size = x.shape[axis]
            position = wrapped(entry, size)
            if not (at_least(position, 0) and at_least(size - 1, position)):
                raise IndexError(f"index {entry} is out of bounds for axis {axis} with size {size}")
            key.append(position)
            axis += 1

    whole = all(isinstance(e, Span) and e == (0, n, 1) for e, n in zip(key, x.shape))
    view = x if indices and whole and len(key) == x.ndim else views.select(x, to=tuple(key))
    if not indices:
        return _Place(view, [], 0)
    try:
        broadcast_shapes(*(index.shape for index in indices.values()))
    except ValueError as error:
        raise IndexError(f"shape mismatch among the indexing arrays: {error}") from None
    # Beside an index array, integers count as arrays too. If something stands between two of
    # them, the selected axes go first.
    fancy = [at for at, e in enumerate(entries) if isinstance(e, Array | int | Symbolic)]
    together = fancy[-1] - fancy[0] == len(fancy) - 1
    order = (*indices, *(at for at in range(rank) if at not in indices))
    view = view if order == tuple(range(rank)) else views.permute(view, to=order)
    return _Place(view, list(indices.values()), min(indices) if together else 0)


@implements(np.nonzero)
def nonzero(a: Any) -> tuple[Any, ...]:
    a = as_array(a)
    if not a._traced:
        with devices.using(a.device):
            return tuple(a._new(index) for index in a._data.nonzero())
    if not a.ndim:
        raise ValueError("nonzero needs at least one dimension")
    rest, found = flatnonzero(a), []
    for size in reversed(a.shape[1:]):
        found.append(rest % size)
        rest = rest // size
    return rest, *reversed(found)


@implements(np.flatnonzero)
def flatnonzero(a: Any) -> Any:
    a = as_array(a)
    if not a._traced:
        return nonzero(shapes.reshape(a, -1))[0]
    trace, key = open_recording(), (a._value(), positions)
    if key not in trace.known:
        mask = views.reshape(as_array(a, a, BOOL), to=(a.size,))
        found, count = results_of(Node(positions, mask._value()))
        trace.known[key] = Node(views.select, found, to=(Span(0, trace.bind(count, 0, a.size), 1),))
    return a._new(trace.known[key])


@implements(np.where)
def _where(condition: Any, /, *choices: Any) -> Any:
    return elementwise.select(condition, *choices) if choices else nonzero(condition)


@implements(np.argwhere)
def argwhere(a: Any) -> Any:
    return shapes.transpose(shapes.stack(nonzero(a)))


def _flattened(x: Any, entries: list[Any]) -> tuple[Any, list[Any]]:
    """A mask over several axes of row-major memory needs only one list of positions."""
    if not (_is_one_mask(entries) and entries[0].ndim > 1 and shapes.is_row_major(x)):
        return x, entries
    (mask,) = entries
    _check_mask(mask, x.shape[: mask.ndim])
    flat = views.reshape(mask, to=(mask.size,))
    if mask._traced:
        open_recording().known[flat._value(), positions] = flatnonzero(mask)._value()
    return views.reshape(x, to=(mask.size, *x.shape[mask.ndim :])), [flat]


@implements(np.take)
def take(a: Any, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Any:
    like = leader(a, indices)
    a, indices = as_array(a, like), as_array(indices, like)
    if indices.dtype == BOOL:
        indices = as_array(indices, like, INDEX)
    indices = confined(indices, a.size if axis is None else a.shape[as_axis(axis, a.ndim)], mode)
    if axis is None:
        return getitem(shapes.reshape(a, -1), indices)
    taken = getitem(a, (*[slice(None)] * as_axis(axis, a.ndim), indices))
    return copy_of(taken) if taken._path else taken


def confined(indices: Any, size: Size, mode: str) -> Any:
    """Indices as the `mode` of `take` and `put` reads them."""
    if mode == "raise":
        return indices
    if mode not in ("wrap", "clip"):
        raise ValueError(f"mode must be 'clip', 'raise' or 'wrap', not {mode!r}")
    if not np.can_cast(indices.dtype, INDEX) or not at_least(size, 1):
        raise IndexError(f"cannot {mode} indices of dtype {indices.dtype} to {size} elements")
    indices = as_array(indices, indices, INDEX)
    return indices % size if mode == "wrap" else elementwise.clip(indices, 0, size - 1)


@implements(np.compress, table=PLAIN)
def compress(condition: Any, a: Any, axis: Any = None) -> Any:
    if as_array(condition).ndim != 1:
        raise ValueError("condition must be a 1-d array")
    return take(a, flatnonzero(condition), axis)


PLAIN[np.extract] = lambda condition, arr: take(arr, flatnonzero(condition))


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: int = -1) -> Any:
    arr = as_array(arr, leader(arr, indices))
    return getitem(arr, _along_axis(arr, indices, axis))


@implements(np.put_along_axis, table=PLAIN)
def _put_along_axis(arr: Any, indices: Any, values: Any, axis: int) -> None:
    if not (isinstance(arr, Array) and isinstance(indices, Array)):
        raise TypeError("`arr` and `indices` must be arrays")
    setitem(arr, _along_axis(arr, indices, axis), values)


def _along_axis(arr: Any, indices: Any, axis: int) -> tuple[Any, ...]:
    indices = as_array(indices, arr)
    if indices.dtype.kind not in "iu":
        raise IndexError("`indices` must be an integer array")
    if indices.ndim != arr.ndim:
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    key = [
        views.reshape(iota.like(arr, count=size), to=(size,) + (1,) * (arr.ndim - at - 1))
        for at, size in enumerate(arr.shape)
    ]
    key[as_axis(axis, arr.ndim)] = indices
    return tuple(key)


@implements(np.copyto)
def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    if not isinstance(dst, Array):
        raise TypeError(f"cannot write a Tensor into {type(dst).__name__}; use its numpy()")
    is_number = type(src) in PYTHON_KINDS  # which must fit
    src = as_array(src, dst, result_dtype(dst, [dst, src]) if is_number else None)
    if not np.can_cast(src.dtype, dst.dtype, casting):
        raise TypeError(f"cannot cast from {src.dtype} to {dst.dtype} with the rule {casting!r}")
    mask = None if where is True else elementwise.as_mask(where, dst)
    if mask is not None:  # what is left out is not cast, so it must not warn
        src = elementwise.select(mask, src, as_array(0, dst, src.dtype))
    src = as_array(src, dst, None if src.dtype.kind == "c" else dst.dtype)
    elementwise.deliver(src if mask is None else elementwise.select(mask, src, dst), dst)
