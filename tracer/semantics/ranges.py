"""Iterators whose items follow from their position, so that a loop over one can be rolled."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from stillframe.ir.sizes import Size, Symbolic, is_local, product, smaller
from stillframe.runtime.array import Array
from stillframe.runtime.functions.table import as_size
from stillframe.runtime.plain import PlainScalar
from stillframe.tracer.interpreter import DECLINED, Tracer, refines
from stillframe.tracer.kinds import is_a
from stillframe.tracer.semantics.arrays import leaf, lift
from stillframe.tracer.semantics.iteration import Steps
from stillframe.tracer.values import MISSING, FreeRange, Ref, Remade, unknown_length

GUARDED = 4  # passes, each of which only guards that there is one more


class Counted(Steps, Remade):
    def __init__(self, count: Size, item: Callable[[Size], Any]) -> None:
        super().__init__(lambda: MISSING)
        self.count, self.item = count, item  # a negative count is none
        self._position: Size = 0
        self.range: FreeRange | None = None
        self.on_use: Callable[[], None] = lambda: None

    @property
    def position(self) -> Size:
        self.on_use()
        return self._position

    @position.setter
    def position(self, position: Size) -> None:
        self._position = position

    def __next__(self) -> Any:
        if is_local((self.count, self.position)):
            raise unknown_length()
        if self.position >= GUARDED:
            self.count, self.position = int(self.count), int(self.position)
        if self.position >= self.count:
            raise StopIteration
        return self.take()

    def take(self) -> Any:
        self.position += 1
        return self.item(self.position - 1)

    def recipe(self) -> tuple[Any, ...] | None:
        if self.range is None:
            return None
        start, stop, step = self.range.bounds
        return iter, FreeRange(start + self.position * step, stop, step)


def _over_range(t: Tracer, source: FreeRange) -> Counted:
    start, stop, step = source.bounds
    distance = stop - start if step > 0 else start - stop
    counted = Counted(
        (distance + abs(step) - 1) // abs(step), lambda at: lift(t, start + at * step)
    )
    counted.range = source
    return counted


def _counted(t: Tracer, iterable: Any) -> Counted | None:
    """A new iterator over a range, or over an array's rows."""
    source = iterable if type(iterable) is FreeRange else t.use(iterable)
    if type(source) is range:
        source = FreeRange(source.start, source.stop, source.step)
    if type(source) is FreeRange:
        return _over_range(t, source)
    if is_a(source, Array) and source.ndim:
        return Counted(source.shape[0], lambda at: leaf(t, operator.getitem, source, lift(t, at)))
    return None


def _wrapped(t: Tracer, *iterables: Any) -> list[Counted] | None:
    """What `zip` or `enumerate` takes its items from, which may be other such iterators.

    Those do not move with it. If one is used again, the trace starts over and leaves them apart.
    """
    parts = [each if type(each) is Counted else _counted(t, each) for each in iterables]
    site = "shared iterator", t.frames[-1].site(t.frames[-1].pc)
    if None in parts or site in t.must_roll:
        return None

    def rest_of(inner: Counted) -> Counted:
        t.changing(inner)
        done = inner.position
        inner.on_use = lambda: t.start_again_rolling(site)
        return Counted(inner.count - done, lambda at: inner.item(done + at))

    return [rest_of(x) if x is each else x for x, each in zip(parts, iterables) if x is not None]


def _size(t: Tracer, value: Any) -> Size | None:
    value = t.use(value)
    if is_a(value, Array):
        is_allowed = is_a(value, PlainScalar) or t.frames[-1].capturing
        return (
            as_size(value) if is_allowed and value.dtype.kind in "iu" and not value.ndim else None
        )
    real = value.value if type(value) is Ref else value
    if type(real) is not int and not is_a(real, np.integer):
        return None
    return t.inputs.size_of(value) if type(value) is Ref else int(real)


@refines(range)
def _range(t: Tracer, *bounds: Any) -> Any:
    sizes: list[Any] = [_size(t, bound) for bound in bounds]
    if not any(is_a(size, Symbolic) for size in sizes) or None in sizes or len(sizes) > 3:
        return DECLINED
    start, stop, step = (0, *sizes, 1) if len(sizes) == 1 else (*sizes, 1)[:3]
    return DECLINED if is_local(step) or not step else FreeRange(start, stop, int(step))


@refines(iter)
def _iter(t: Tracer, iterable: Any, /) -> Any:
    found = iterable if type(iterable) is Counted else _counted(t, iterable)
    return DECLINED if found is None else t.note(found)


@refines(reversed)
def _reversed(t: Tracer, sequence: Any, /) -> Any:
    forward = _counted(t, sequence)
    if forward is None:
        return DECLINED
    if forward.range is None:
        return Counted(forward.count, lambda at: forward.item(forward.count - 1 - at))
    start, _, step = forward.range.bounds
    return _over_range(t, FreeRange(start + (forward.count - 1) * step, start - step, -step))


@refines(enumerate)
def _enumerate(t: Tracer, iterable: Any, start: Any = 0) -> Any:
    first = _size(t, start)
    if first is None or not (parts := _wrapped(t, iterable)):
        return DECLINED
    (items,) = parts
    return Counted(items.count, lambda at: (lift(t, first + at), items.item(at)))


@refines(itertools.product)
def _product(t: Tracer, first: Any, /, *others: Any) -> Any:
    parts = [part for each in (first, *others) if (part := _counted(t, each)) and part.range]
    return _combinations(parts) if len(parts) > len(others) else DECLINED


@refines(np.ndindex)
def _ndindex(t: Tracer, first: Any, /, *others: Any) -> Any:
    is_shape = not others and type(t.use(first)) is tuple
    shape = t.collect(first) if is_shape else (first, *others)
    sizes: list[Any] = [_size(t, each) for each in shape]
    if any(size is None or is_local(size) or size < 0 for size in sizes):
        return DECLINED
    return _combinations([_over_range(t, FreeRange(0, size, 1)) for size in sizes])


def _combinations(parts: list[Counted]) -> Any:
    """The last part varies fastest."""
    if any(is_local(part.count) for part in parts):
        return DECLINED
    counts = [part.count for part in parts]
    if any(count <= 0 for count in counts):
        return Counted(0, lambda at: ())

    def item(at: Size) -> tuple[Any, ...]:
        strides = [product(counts[axis + 1 :]) for axis in range(len(parts))]
        places = [at // stride for stride in strides]
        outer = [0, *places]
        return tuple(
            x.item(place - up * n) for x, place, up, n in zip(parts, places, outer, counts)
        )

    return Counted(product(counts), item)


@refines(zip)
def _zip(t: Tracer, first: Any, /, *others: Any, strict: Any = False) -> Any:
    parts = _wrapped(t, first, *others)
    if parts is None:
        return DECLINED
    if t.truth(strict) and len({part.count for part in parts}) > 1:
        return DECLINED
    count = parts[0].count
    for part in parts:
        count = smaller(count, part.count)
    return Counted(count, lambda at: tuple(part.item(at) for part in parts))
