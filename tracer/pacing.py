"""Finds the loops that break so often, with so little between the breaks, that Python is faster."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from stillframe.ir.graph import Graph
from stillframe.ir.op import View
from stillframe.ir.sizes import example, product
from stillframe.tracer.code.frames import Position

# In nanoseconds: what a translation costs to enter and leave, and what it saves over NumPy.
_BREAK, _OP, _SCALAR_OP, _ELEMENT = 1500, 600, 60, 0.3


class _Segment(NamedTuple):
    end: Hashable
    saving: float


class Pacing:
    """Follows one function's translations from break to break."""

    def __init__(self) -> None:
        self._segments: dict[Hashable, list[_Segment]] = {}
        self._loops: dict[Hashable, set[tuple[int, int]]] = {}
        self._slow: set[tuple[int, int]] = set()
        # Of loops that cannot be rolled: why some break on every pass, and the lengths seen.
        self.stepwise: dict[Hashable, tuple[str, str]] = {}
        self.lengths: defaultdict[Hashable, set[int]] = defaultdict(set)

    def is_slow(self, positions: Sequence[Position]) -> bool:
        return not self._slow.isdisjoint(_loops_around(positions))

    def add(self, start: Sequence[Position], end: Sequence[Position], graph: Graph | None) -> bool:
        """Note a translation. True if it completes a pass, and that pass is not worth it."""
        first, last = (tuple(position.key for position in each) for each in (start, end))
        saving = _saving(graph) - _BREAK
        self._segments.setdefault(first, []).append(_Segment(last, saving))
        self._loops[first] = set(_loops_around(start))
        rest = self._best_path(last, first) if self._loops[first] else None
        if rest is None or saving + rest[0] >= 0:
            return False
        shared = [
            loop
            for loop in _loops_around(start)
            if all(loop in self._loops[key] for key in rest[1])
        ]
        self._slow.update(shared[:1])
        return bool(shared)

    def _best_path(self, start: Hashable, goal: Hashable) -> tuple[float, list[Hashable]] | None:
        """The saving along a way from one break to another, and the breaks on it."""
        pending: list[tuple[Hashable, float, list[Hashable]]] = [(start, 0, [])]
        seen = set()
        while pending:
            here, saving, path = pending.pop()
            if here == goal:
                return saving, path
            if here not in seen:
                seen.add(here)
                onward = sorted(self._segments.get(here, ()), key=lambda each: each.saving)
                pending += ((end, saving + more, [*path, here]) for end, more in onward)
        return None


def _loops_around(positions: Sequence[Position]) -> list[tuple[int, int]]:
    """The innermost first."""
    return [
        (id(position.program.code), cycle.header)
        for position in reversed(positions)
        for cycle in position.program.flow.loops_around(position.pc)
    ]


def _saving(graph: Graph | None) -> float:
    total = 0.0
    for node in graph.nodes if graph else ():
        total += sum(map(_saving, node.regions)) * example(node.attrs.get("count") or 1)
        if node.inputs and node.has_one_result:
            size = max(
                example(product(x.types[0].shape)) if x.types else 1 for x in (node, *node.inputs)
            )
            work = 0 if isinstance(node.op, View) else size * _ELEMENT
            total += _OP + work if node.shape or work > 1 else _SCALAR_OP
    return total
