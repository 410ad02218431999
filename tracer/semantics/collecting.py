"""A list that a rolled loop appends to, once in each pass. The items become the rows of an array.

Such a list can then be stacked, or returned if it holds scalars. If it is used in any other way,
the trace starts again and leaves the loop unrolled.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stillframe.ir.sizes import is_local
from stillframe.runtime.array import Array
from stillframe.runtime.branching import mismatch
from stillframe.runtime.forms import Form
from stillframe.runtime.functions import NUMPY, creation, indexing, shapes
from stillframe.runtime.functions.table import as_axis
from stillframe.runtime.looping import Pass
from stillframe.runtime.modes import Untraceable, is_grad_enabled
from stillframe.runtime.numbers import Number
from stillframe.runtime.plain import PlainArray, PlainScalar
from stillframe.runtime.promotion import copy_of
from stillframe.runtime.tensor import Tensor
from stillframe.tracer.interpreter import DECLINED, NO_LISTS, Tracer, refines
from stillframe.tracer.kinds import is_a
from stillframe.tracer.semantics.arrays import leaf, lift
from stillframe.tracer.values import Rows

_MOST_GIVEN_UP = 4


class Collector:
    """The lists of one loop. Its first trace finds them, and the next writes their rows."""

    def __init__(self, t: Tracer, site: Any) -> None:
        self.t, self.site = t, ("list", site)
        # Each one that is given up costs a whole trace.
        given_up = [each for each in t.must_roll if each[0] == "list"]
        self.is_allowed = not {self.site, NO_LISTS} & t.must_roll and len(given_up) < _MOST_GIVEN_UP
        self.lists: dict[int, list[Any]] = {}
        self.forms: dict[int, Form] = {}
        self.arrays: dict[int, Any] = {}
        self._appended: dict[int, tuple[Any, int]] = {}  # in this pass, with its version

    def prepare(self, count: Any) -> None:
        self._appended = {}
        for key, (kind, dtype, shape, _) in self.forms.items():
            if key not in self.arrays:
                like = self.t.inputs.blank()
                like = Tensor(like._value()) if kind is Tensor else like
                self.arrays[key] = creation.filled(like, (count, *shape), 0, dtype)

    def append(self, loop: Pass, items: list[Any], value: Any) -> Any:
        t, key, value = self.t, id(items), self.t.use(value)
        form = Form.of(value) if is_a(value, PlainArray | Tensor) else None
        is_regular = loop.count is not None and loop.is_sure and key not in self._appended
        if form is None or not is_regular or not self.is_allowed or key in t.looked_into:
            return DECLINED
        is_cut_off = is_a(value, Tensor) and value.requires_grad and not is_grad_enabled()
        if form.weak_kinds or is_local(form.shape) or is_cut_off or not _is_row_major(value):
            return DECLINED
        self.lists[key], self._appended[key] = items, (value, value._storage.version)
        if self.forms.get(key) != form:
            self.forms[key] = form
            self.arrays.pop(key, None)
        else:
            leaf(t, indexing.setitem, self.arrays[key], lift(t, loop.index), value)
        return None

    def check(self, loop: Pass, is_straight: bool) -> None:
        """A row is a copy, where the list would hold the array itself. So none may be written."""
        if not self.lists:
            return
        own = {array._storage for array in self.arrays.values()}
        is_safe = is_straight and self._appended.keys() == self.lists.keys()
        is_safe &= self.t.looked_into.isdisjoint(self.lists)
        for value, version in self._appended.values():
            storage = value._storage
            if is_a(value, Number):  # which Python could have kept as constants
                carries_arrays = any(not is_a(slot.inside, Number) for slot in loop.slots)
                is_safe &= carries_arrays or bool(loop.entered.keys() - own)
            elif not is_a(value, PlainScalar):
                is_safe &= storage.version == version and storage not in loop.written
                is_safe &= not storage.twins and not loop.writes_what_it_carries
        if not is_safe:
            raise mismatch("a pass changes a list, and the items may differ from their copies")

    def finish(self, loop: Pass, results: Sequence[Array]) -> None:
        give_up = functools.partial(self.t.start_again_rolling, self.site)
        for key, items in self.lists.items():
            value, _ = self._appended[key]
            older = [value] if value._storage.predates(loop.start) else []
            aliases = [*older, *results, *(slot.initial for slot in loop.slots)]
            aliases = [] if is_a(value, PlainScalar) else aliases
            rows = Rows(self.arrays[key], type(value), aliases, _state(self.t, aliases), give_up)
            items.append(rows)
            self.t.collected[key] = give_up


def _state(t: Tracer, arrays: Sequence[Array]) -> list[Any]:
    """A further loop counts as a change, since the rest of its pass may yet write to them."""
    depth = len(t.inputs.loops)
    return [(depth, x._storage.version, is_a(x, Tensor) and x.requires_grad) for x in arrays]


def _is_row_major(value: Any) -> bool:
    """NumPy stacks column-major arrays in another order."""
    return is_a(value, Tensor) or value.ndim < 2 or shapes.is_row_major(value)


@refines(list.append)
def _append(t: Tracer, items: Any, value: Any, /) -> Any:
    if type(items) is not list or t.entry(items) is not None:
        return DECLINED
    if not t.arms or not t.predates_arm(items):
        return items.append(value)
    collect = t.arms[-1].on_append
    # What holds the loop, such as a branch, could not undo the rows.
    birth = t.born.get(id(items))
    is_own = birth is not None and all(birth.clock > arm.clock for arm in t.arms[:-1])
    return collect(items, value) if collect and is_own else DECLINED


def _register(function: Any, use: Callable[..., Any], takes_tensors: bool = False) -> None:
    """`use` gets all the items as one new array."""

    @refines(function)
    def consume(t: Tracer, items: Any, /, *args: Any, **kwargs: Any) -> Any:
        if id(items) not in t.collected:
            return DECLINED
        rows = [each for each in items if type(each) is Rows]
        others = [t.use(each) for each in items if type(each) is not Rows]
        is_tensor = any(is_a(each, Tensor) for each in (*others, *(x.array for x in rows)))
        is_regular = all(_is_row_major(x) for x in others if is_a(x, Array))
        is_current = all(_state(t, x.aliases) == x.state for x in rows)
        if (is_tensor and not takes_tensors) or not is_regular or not is_current:
            return DECLINED
        t.looked_into.add(id(items))
        blocks = [x.array if type(x) is Rows else [x] for x in items]

        def apply(blocks: list[Any], /, *args: Any, **kwargs: Any) -> Any:
            return use(shapes.concatenate(blocks), *args, **kwargs)

        try:
            return leaf(t, apply, blocks, *args, **kwargs)
        except Untraceable:
            return DECLINED


def _stack(whole: Any, axis: Any = 0) -> Any:
    return copy_of(shapes.moveaxis(whole, 0, axis))


def _concatenate(whole: Any, /, axis: Any = 0) -> Any:
    count, *shape = whole.shape
    axis = as_axis(axis, len(shape))
    return _stack(whole, axis).reshape((*shape[:axis], count * shape[axis], *shape[axis + 1 :]))


def _array(whole: Any, /, dtype: Any = None) -> Any:
    if dtype is not None and (np.dtype(dtype).kind != "f" or whole.dtype.kind == "c"):
        raise TypeError("NumPy checks that each item fits")
    return creation.asarray(whole, dtype)


_register(np.array, _array)
_register(np.asarray, _array)
_register(np.stack, _stack, takes_tensors=True)
_register(np.concatenate, _concatenate, takes_tensors=True)
for _function in (np.sum, np.mean, np.max, np.min, np.std):
    _register(_function, NUMPY[_function])
