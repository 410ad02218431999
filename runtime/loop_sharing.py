"""Which of the arrays that a loop carries may be one and the same, or one from before it.

A pass is traced as if they were all different. That is right unless one is written, which is then
refused. Where it matters to the caller, the loop also carries a tag for each array's identity.
Arrays that only swap names are written back to, each from the result that has its tag.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from stillframe.ir.graph import Node, parameter
from stillframe.ir.ops.elementwise import equal, where
from stillframe.ir.ops.sources import size_value
from stillframe.ir.types import INDEX, ArrayType
from stillframe.runtime.array import Array, TracedStorage
from stillframe.runtime.branching import mismatch
from stillframe.runtime.plain import PlainArray, PlainScalar

_MOST_FRESH = 1 << 16  # arrays with a tag in one pass


class Sharing:
    def __init__(self, loop: Any, finals: Sequence[Array]) -> None:
        self.loop = loop
        self.finals = {at: x for at, x in enumerate(finals) if not isinstance(x, PlainScalar)}
        self.slot_of = {loop.slots[at].inside._storage: at for at in self.finals}
        self.older: dict[int, Array] = {}  # by id: those that the carried ones may be
        self._follow()
        self._refuse_writes()
        self.is_tagged = bool(self.pairs) or any(self.origins.values())
        self.tags = {at: Node(parameter, type=ArrayType(INDEX, ())) for at in self.finals}
        self.fresh: dict[TracedStorage, int] = {}
        tagged = self.finals if self.is_tagged else {}
        self.given = {self.tags[at]: self._tag(loop.slots[at].initial) for at in tagged}
        self.following = [self._tag(x) for x in tagged.values()]

    def _may_be(self, x: Array) -> list[Array]:
        """`x`, and all that a branch or an inner loop may have passed on as `x`."""
        storage = x._storage
        if storage in self.slot_of or storage.predates(self.loop.start):
            return [x]
        return [x, *(each for _, other in storage.same_as for each in self._may_be(other))]

    def _follow(self) -> None:
        """Find what each array may be after a pass, and at the start of one."""
        slots, start = self.loop.slots, self.loop.start
        sources = {at: self._may_be(x) for at, x in self.finals.items()}
        for arrays in sources.values():
            if any(x._path and (x._storage in self.slot_of or x._storage.same_as) for x in arrays):
                raise mismatch("a view is carried from one pass to the next")
            if any(
                x._path and x._storage.predates(start) and self.loop.contains(x._data)
                for x in arrays
            ):
                raise mismatch("a view is carried from one pass to the next")
        storages = {at: {x._storage for x in arrays} for at, arrays in sources.items()}
        leaving = set().union(*storages.values())
        for storage in (each for each in leaving if not each.predates(start)):
            storage.check_leaving(lambda x: x in leaving or x in self.slot_of or x.predates(start))
        feeds = {
            at: [self.slot_of[s] for s in each if s in self.slot_of]
            for at, each in storages.items()
        }
        first = {at: self._remember([slots[at].initial]) for at in self.finals}
        self.origins = {
            at: self._remember([x for x in arrays if x._storage.predates(start)])
            for at, arrays in sources.items()
        }
        every = list(itertools.permutations(self.finals, 2))
        at_first = {
            (a, b) for a, b in every if _related(slots[a].initial) & _related(slots[b].initial)
        }
        self.pairs = {(a, b) for a, b in every if storages[a] & storages[b]}
        for _ in range(len(every) + 1):
            self.entering = {at: first[at] | self.origins[at] for at in self.finals}
            self.pairs_entering = at_first | self.pairs
            for at in self.finals:
                self.origins[at] = self.origins[at].union(*(self.entering[p] for p in feeds[at]))
            self.pairs |= {
                (a, b)
                for a, b in every
                if not self.pairs_entering.isdisjoint(itertools.product(feeds[a], feeds[b]))
            }
        if not self.loop.is_sure:
            self.origins, self.pairs = self.entering, self.pairs_entering

    def _remember(self, arrays: Sequence[Array]) -> set[int]:
        self.older.update((id(x), x) for x in arrays)
        return set(map(id, arrays))

    def _refuse_writes(self) -> None:
        loop = self.loop
        self.lost: set[TracedStorage] = set()
        self.rotating: dict[int, list[int]] = {}  # for a slot, those that may hold its first array
        for at in self.finals:
            older = {s for key in self.entering[at] for s in _related(self.older[key])}
            is_written = loop.slots[at].inside._storage.data is not loop.slots[at].placeholder
            ring = self._ring(at) if is_written else []
            seen = any((s.is_input and not ring) or s in loop.entered for s in older)
            shared = seen or any(a == at for a, _ in self.pairs_entering)
            if (is_written and shared) or not older.isdisjoint(loop.written):
                raise mismatch("an array is written, and in some passes another name shares it")
            self.lost |= older if is_written and not ring else set()
            for member in ring:
                loop.trace.before_write(loop.slots[member].initial)
                self.rotating[member] = ring

    def _ring(self, start: int) -> list[int]:
        """The slots that only pass their plain arrays round, as in `old, new = new, old`."""
        ring = [start]
        while True:
            initial = self.loop.slots[ring[-1]].initial
            source = self.slot_of.get(self.finals[ring[-1]]._storage)
            is_simple = type(initial) is PlainArray and not (
                initial._path or initial._storage.twins
            )
            if not is_simple or source is None or source in ring[1:]:
                return []
            if source == start:
                return ring
            ring.append(source)

    def _tag(self, x: Array) -> Node:
        storage = x._storage
        if storage in self.slot_of:
            return self.tags[self.slot_of[storage]]
        if id(x) in self.older:
            return Node(size_value, size=-1 - list(self.older).index(id(x)))
        number = self.fresh.setdefault(storage, len(self.fresh))
        tag = Node(size_value, size=self.loop.index * _MOST_FRESH + number)
        for condition, other in storage.same_as:
            tag = Node(where, condition._value(), self._tag(other), tag)
        return tag

    def entangle(self, results: Sequence[Array], tags: Sequence[Node]) -> None:
        tag_of, step = dict(zip(self.finals, tags)), self.loop.step
        for storage in self.lost:
            storage.lose()
            storage.branch = step
        for at, ring in self.rotating.items():
            initial, value = self.loop.slots[at].initial, results[at]._value()
            for member in sorted(set(ring) - {at}):
                is_there = Node(equal, tag_of[member], self._tag(initial))
                value = Node(where, is_there, results[member]._value(), value)
            initial._write(PlainArray(value))
        for at, tag in tag_of.items():
            older = (x for key, x in self.older.items() if key in self.origins[at])
            others = [(x, self._tag(x)) for x in older if x._storage not in self.lost]
            others += [(results[b], tag_of[b]) for a, b in sorted(self.pairs) if a == at > b]
            for other, its_tag in others:
                results[at]._storage.may_be(other, PlainScalar(Node(equal, tag, its_tag)), step)


def _related(x: Array) -> set[TracedStorage]:
    return {s for s in (x._storage, *x._storage.twins) if s.data is not None}
