"""Lists and deques from outside, read and changed by position with no guard on their length.

Each change is kept as a splice. Positions are sizes, so comparing them guards only on what matters.
"""

import collections
import operator
import sys
from typing import Any

import numpy as np

from stillframe.ir.sizes import Size, Symbolic, example
from stillframe.tracer.interpreter import DECLINED, Tracer
from stillframe.tracer.kinds import is_a
from stillframe.tracer.outside import Outside, Splice
from stillframe.tracer.semantics.scalars import fold, from_size
from stillframe.tracer.values import MISSING, Ref

_FURTHEST = 64  # splices to look back through, which keeps tracing time linear


def length_of(t: Tracer, entry: Outside) -> Ref:
    """As it was before the call."""
    return t.read(len(entry.ref.value), f"len({entry.ref.expr})", f"len({entry.ref.label})")


class Spliced:
    """Each method gives DECLINED, having changed nothing, if it needs all of the contents."""

    def __init__(self, t: Tracer, entry: Outside) -> None:
        self.t, self.entry, self.real = t, entry, entry.ref.value

    def call(self, descriptor: Any, *args: Any) -> Any:
        name, counts, changes = _METHODS.get(descriptor.__name__, ("", (), False))
        if len(args) not in counts or (changes and self.t.arms):
            return DECLINED
        result = getattr(self, name)(*args)
        if changes and result is not DECLINED:
            self.t.log_call(descriptor, self.real, *args)
        return result

    @property
    def _original_length(self) -> Size:
        return self.t.inputs.size_of(length_of(self.t, self.entry))

    @property
    def _length(self) -> Size:
        return self._original_length + self.entry.growth

    def _integer(self, value: Any) -> Size | None:
        value = self.t.use(value)
        if type(value) is not Ref:
            return value if type(value) is int else None
        is_integer = type(value.value) is int or is_a(value.value, np.integer)
        return self.t.inputs.size_of(value) if is_integer else None

    def _position(self, index: Any) -> Size | None:
        """None if there is no such item."""
        at = self._integer(index)
        if at is None:
            return None
        at = at + self._length if at < 0 else at
        return at if 0 <= at < self._length else None

    def _clamped(self, bound: Any, default: Size) -> Size | None:
        at = default if self.t.use(bound) is None else self._integer(bound)
        if at is None or at is default:
            return at
        return max(at + self._length, 0) if at < 0 else min(at, self._length)

    def _span(self, index: Any) -> tuple[Size, Size] | None:
        """The start and the count of the items that an index or a slice means."""
        index = self.t.use(index)
        if type(index) is not slice:
            at = self._position(index)
            return None if at is None else (at, 1)
        if type(self.real) is not list or self.t.use(index.step) is not None:
            return None
        start, stop = self._clamped(index.start, 0), self._clamped(index.stop, self._length)
        return None if start is None or stop is None else (start, max(stop - start, 0))

    def _item(self, at: Size) -> Any:
        """MISSING if it lies too many splices back."""
        for start, count, items in self.entry.splices[: -_FURTHEST - 1 : -1]:
            if at >= start + len(items):
                at += count - len(items)
            elif at >= start:
                return items[int(at - start)]
        if len(self.entry.splices) > _FURTHEST:
            return MISSING
        from_end = at - self._original_length
        return self._original(from_size(self.t, at if is_a(from_end, Symbolic) else from_end))

    def _original(self, index: Any) -> Ref:
        real, text = (index.value, index.expr) if type(index) is Ref else (index, repr(index))
        label = f"{self.entry.ref.label}[{index.label if type(index) is Ref else index}]"
        return self.t.read(self.real[real], f"{self.entry.ref.expr}[{text}]", label)

    def _splice(self, start: Size, count: Size, items: list[Any]) -> None:
        dropped = self._item(start) if type(count) is int and count == 1 else MISSING
        if type(dropped) is Ref:
            self.t.finalisers.dropping(dropped.value, dropped.expr, dropped.label)
        elif dropped is MISSING and (is_a(count, Symbolic) or count):
            self.t.finalisers.dropping_items(self.entry)
        self.entry.splices.append(Splice(start, count, items))
        self.entry.growth += len(items) - count

    def _is_overfull(self) -> bool:
        if type(self.real) is not collections.deque:
            return False
        limit = self.t.pin(self.t.use(self.t.field(self.real, "maxlen")))
        return limit is not None and self._length > limit

    def size(self) -> Any:
        if is_a(self.entry.growth, Symbolic):
            return from_size(self.t, self._length)
        return fold(self.t, operator.add, length_of(self.t, self.entry), self.entry.growth)

    def get(self, index: Any) -> Any:
        index = self.t.use(index)
        real = index.value if type(index) is Ref else index
        if type(real) is int and not self.entry.splices:  # the read is its own guard
            return self._original(index) if -len(self.real) <= real < len(self.real) else DECLINED
        span = self._span(index)
        if span is None or example(span[1]) > _FURTHEST:
            return DECLINED
        items = [self._item(span[0] + offset) for offset in range(span[1])]
        if any(item is MISSING for item in items):
            return DECLINED
        return items if type(index) is slice else items[0]

    def put(self, index: Any, value: Any) -> Any:
        is_slice = type(self.t.use(index)) is slice
        span = None if is_slice else self._span(index)
        return DECLINED if span is None else self._splice(*span, [value])

    def delete(self, index: Any) -> Any:
        span = self._span(index)
        return DECLINED if span is None else self._splice(*span, [])

    def clear(self) -> None:
        self._splice(0, self._length, [])

    def pop(self, *index: Any) -> Any:
        if index and (type(self.real) is not list or self._integer(*index) is None):
            return DECLINED
        return self._take(*index or (-1,))

    def popleft(self) -> Any:
        return self._take(0)

    def _take(self, index: Any) -> Any:
        item = self.get(index)
        return DECLINED if item is DECLINED or self.delete(index) is DECLINED else item

    def insert(self, index: Any, value: Any) -> Any:
        index = self.t.use(index)
        fits = type(self.real) is list and type(index) is int and abs(index) <= sys.maxsize
        at = self._clamped(index, self._length) if fits else None
        return DECLINED if at is None else self._splice(at, 0, [value])

    def append(self, value: Any) -> None:
        self._splice(self._length, 0, [value])
        if self._is_overfull():
            self._splice(0, 1, [])

    def appendleft(self, value: Any) -> None:
        self._splice(0, 0, [value])
        if self._is_overfull():
            self._splice(self._length - 1, 1, [])

    def extend(self, items: list[Any]) -> None:
        for item in items:
            self.append(item)


# By the real method's name: ours, the numbers of arguments that it takes, and whether it changes.
_METHODS: dict[str, tuple[str, tuple[int, ...], bool]] = {
    "__len__": ("size", (0,), False),
    "__getitem__": ("get", (1,), False),
    "__setitem__": ("put", (2,), True),
    "__delitem__": ("delete", (1,), True),
    "insert": ("insert", (2,), True),
    "pop": ("pop", (0, 1), True),
    **{name: (name, (0,), True) for name in ("clear", "popleft")},
    **{name: (name, (1,), True) for name in ("append", "appendleft", "extend")},
}
