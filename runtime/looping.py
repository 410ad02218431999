"""The array side of a rolled loop: one pass is traced on placeholders, then becomes a `loop`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from stillframe.ir.autodiff import Edge, Result, Step
from stillframe.ir.graph import Node, next_serial, parameter
from stillframe.ir.ops.control import repeat, results_of
from stillframe.ir.sizes import Size, always, at_least, local
from stillframe.runtime.array import Array, TracedStorage
from stillframe.runtime.branching import State, mismatch
from stillframe.runtime.loop_gradient import LoopStep, Taped, worth_stacking
from stillframe.runtime.loop_sharing import Sharing
from stillframe.runtime.modes import open_recording
from stillframe.runtime.plain import PlainScalar
from stillframe.runtime.tensor import Tensor


class _Slot(NamedTuple):
    initial: Any
    inside: Any
    placeholder: Node


class Pass:
    """Call `carry` for each value that changes, trace within `open`, and then `close`."""

    def __init__(self, count: Size | None, step: int) -> None:
        self.count, self.step, self.trace = count, step, open_recording()
        self.is_sure = count is None or always(count - 1)  # to run at least once
        self.index = local(0, None if count is None else count - 1)
        self.passes = local(int(self.is_sure), count if self.is_sure else None)
        self.entry = Step([])  # where the gradients of what is carried arrive
        self.start = next_serial()
        self.slots: list[_Slot] = []
        self.checks: list[Node] = []
        # While the pass is traced, each older storage that it uses holds a placeholder.
        self.entered: dict[TracedStorage, tuple[Array, Node]] = {}
        self.taped: list[tuple[Tensor, Edge | None]] = []  # each with the edge that it starts from
        self.before, self.after = State({}, {}), State({}, {})

    def carry(self, initial: Any, tracked: bool = False) -> Any:
        """What stands for a variable at the start of any pass."""
        placeholder = Node(parameter, type=initial._value().type)
        inside = (Tensor if isinstance(initial, Tensor) else type(initial))(placeholder)
        inside._storage.began_as = initial
        self.slots.append(_Slot(initial, inside, placeholder))
        if tracked or getattr(initial, "requires_grad", False):
            self._track(inside, initial._tape_edge())
        return inside

    def _track(self, tensor: Tensor, edge: Edge | None) -> None:
        tensor._edge = Result(self.entry, len(self.taped))
        self.taped.append((tensor, edge))

    @contextlib.contextmanager
    def open(self, tracked: Sequence[Tensor]) -> Iterator[None]:
        """`tracked` are the older Tensors whose gradients are known to flow through writes."""
        with self.reopen():
            for root in tracked:
                root._value()
                self.before.edges[root] = root._edge
                self._track(root, root._edge)
                root._storage.version = next_serial()  # so that its views take the new edge
            yield

    @contextlib.contextmanager
    def reopen(self) -> Iterator[None]:
        """Go on from where the pass has got to."""
        self.trace.forks.append(self)
        self.trace.loops.append(self)
        self.after.install()
        try:
            with self.trace.region(self.checks):
                yield
        finally:
            self.trace.forks.pop()
            self.trace.loops.pop()
            self.after = self.before.snapshot()
            self.before.install()

    def before_read(self, array: Array) -> None:
        storage = array._storage
        is_new = storage not in self.entered and not isinstance(array, PlainScalar)
        if is_new and storage.predates(self.start):
            self.before.storages[storage] = storage.data, storage.version
            storage.data = Node(parameter, type=storage.data.type)
            self.entered[storage] = array, storage.data

    def before_write(self, array: Array) -> None:
        if (
            self.trace.is_innermost(self)
            and isinstance(array, Tensor)
            and (array._storage in self.entered)
        ):
            root = array if array._base is None else array._base
            self.before.edges.setdefault(root, root._edge)

    @property
    def written(self) -> dict[TracedStorage, Node]:
        states = self.after.storages.items()
        return {each: data for each, (data, _) in states if data is not self.entered[each][1]}

    @property
    def writes_what_it_carries(self) -> bool:
        return any(slot.inside._storage.data is not slot.placeholder for slot in self.slots)

    @property
    def retaped(self) -> list[Tensor]:
        """What `open` should have been given."""
        return [root for root, edge in self.after.edges.items() if edge is not root._edge]

    def close(self, again: Node, finals: Sequence[Any]) -> list[Any]:
        """The value after the loop of each thing carried. The arguments are from its pass's end."""
        with self.reopen():
            values = [x._value() for x in finals]
            edges = [x._tape_edge() if isinstance(x, Tensor) else None for x in finals]
        written = self.written
        if None in written.values():
            raise mismatch("an array is written, and whether another shares it depends on the data")
        sharing = Sharing(self, finals)
        outer = {placeholder: storage.data for storage, (_, placeholder) in self.entered.items()}
        given = {slot.placeholder: slot.initial._value() for slot in self.slots}
        given |= {self.entered[storage][1]: storage.data for storage in written} | sharing.given
        carried, outputs = list(given), [*values, *written.values(), *sharing.following]
        given |= outer
        roots = [*outputs, *self.checks]
        stacked = worth_stacking(carried, roots, self.contains) if self.taped else []
        sizes = {"count": self.count, "index": self.index, "passes": self.passes}
        outputs = [again, *outputs, *stacked]
        node = repeat(given, outputs, self.checks, self.contains, len(carried), **sizes)
        results = results_of(self.trace.check(node))
        arrays = [type(slot.inside)(value) for slot, value in zip(self.slots, results)]
        for storage, value in zip(written, results[len(arrays) :]):
            self._announce_write(self.entered[storage][0])
            storage.data, storage.version = value, next_serial()
        sharing.entangle(arrays, results[len(carried) - len(sharing.given) : len(carried)])
        self._join_tapes(arrays, edges, given, dict(zip(stacked, results[len(carried) :])))
        return arrays

    def _announce_write(self, array: Array) -> None:
        for fork in self.trace.forks:
            fork.before_write(array)

    def contains(self, node: Node) -> bool:
        return node.serial > self.start and node.op is not parameter

    def _join_tapes(
        self,
        arrays: list[Any],
        edges: Sequence[Any],
        given: dict[Node, Node],
        stacks: dict[Node, Node],
    ) -> None:
        after = {id(slot.inside): each for slot, *each in zip(self.slots, arrays, edges)}
        after |= {id(root): [root, edge] for root, edge in self.after.edges.items()}
        ends = [after[id(tensor)] for tensor, _ in self.taped]
        taped = [
            Taped(tensor._data.type, initial, final)
            for (tensor, initial), (_, final) in zip(self.taped, ends)
        ]
        if any((each.initial is None) != (each.final is None) for each in taped):
            at_least(self.passes, 1)
        if any(each.final is not None for each in taped):
            self.trace.has_taped_loop = True
            step = LoopStep(self, taped, given, stacks)
        for position, (tensor, final) in enumerate(ends):
            self._announce_write(tensor)
            tensor._edge = None if final is None else Result(step, position)
