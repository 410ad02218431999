"""The array side of a captured branch: both arms are traced, then joined by a `cond`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from stillframe.ir.autodiff import Edge, Maybe, Result, Step, Walk, edge_key, edges_leaving, grad_of
from stillframe.ir.graph import Node, next_serial, parameter
from stillframe.ir.ops.control import branch
from stillframe.ir.ops.elementwise import bitwise_and, bitwise_or
from stillframe.ir.ops.views import zeros
from stillframe.runtime.array import Array, TracedStorage
from stillframe.runtime.modes import Untraceable, open_recording
from stillframe.runtime.plain import PlainScalar
from stillframe.runtime.tensor import Tensor


class State(NamedTuple):
    """What some of the arrays from before a branch or a loop hold."""

    storages: dict[TracedStorage, tuple[Node, int]]
    edges: dict[Tensor, Result | None]

    def snapshot(self) -> State:
        storages = {storage: (storage.data, storage.version) for storage in self.storages}
        return State(storages, {root: root._edge for root in self.edges})

    def install(self) -> None:
        for storage, (data, version) in self.storages.items():
            storage.data, storage.version = data, version
        for root, edge in self.edges.items():
            root._edge = edge


class Fork:
    def __init__(self, predicate: Array, step: int) -> None:
        self.predicate, self.step = predicate._value(), step
        self.flags = [predicate._literal(np.array(truth))._value() for truth in (False, True)]
        self.start = next_serial()
        self.before = State({}, {})
        self.after: list[State] = []
        self.checks: list[list[Node]] = []
        self._found_aliases: dict[TracedStorage, list[tuple[Node, Array]]] = {}
        self.trace = open_recording()
        if self.trace.first_branch is None:
            self.trace.first_branch = step

    @contextlib.contextmanager
    def arm(self) -> Iterator[None]:
        """The one for a true predicate comes first."""
        self.trace.forks.append(self)
        try:
            with self.trace.region() as checks:
                yield
        finally:
            self.trace.forks.pop()
            self.checks.append(checks)
            self.after.append(self.before.snapshot())
            self.before.install()

    def reopen(self, arm: int) -> AbstractContextManager[object]:
        """For the last few ops of an arm, which read only scalars."""
        return self.trace.region(self.checks[arm])

    def before_write(self, array: Array) -> None:
        storage = array._storage
        if self._predates(storage) and self.trace.is_innermost(self):
            self.before.storages.setdefault(storage, (storage.data, storage.version))
            if isinstance(array, Tensor):
                root = array if array._base is None else array._base
                self.before.edges.setdefault(root, root._edge)

    def _predates(self, storage: TracedStorage) -> bool:
        return storage.predates(self.start)

    def join(self, pairs: Sequence[tuple[Array, Array]]) -> list[Array]:
        """One array for each pair of like results. The arms' writes become conditional."""
        storages, roots = list(self.before.storages), list(self.before.edges)
        nodes: list[list[Node]] = []
        edges: list[list[Edge | None]] = []
        for arm, state in enumerate(self.after):
            given = [pair[arm] for pair in pairs]
            self._check_unshared(given)
            state.install()
            try:
                for storage in (storage for storage in storages if storage.data is None):
                    raise storage.unresolved()
                nodes.append([x._value() for x in given] + [storage.data for storage in storages])
                edges.append(
                    [x._tape_edge() if isinstance(x, Tensor) else None for x in given + roots]
                )
            finally:
                self.before.install()
        # In a loop, what has a gradient after some passes is taken to have one after all.
        if not self.trace.loops and any((a is None) != (b is None) for a, b in zip(*edges)):
            raise mismatch("a result requires a gradient after one arm only")
        aliases = [
            (position, arm, flag, other)
            for position, pair in enumerate(pairs)
            for arm, x in enumerate(pair)
            for flag, other in self._aliases(x)
        ]
        for _, arm, flag, _ in aliases:
            nodes[arm].append(flag)
            nodes[1 - arm].append(self.flags[False])

        def inside(node: Node) -> bool:
            return node.serial > self.start and node.op is not parameter

        node, results = branch(self.predicate, nodes, self.checks, inside)
        self.trace.check(node)
        kinds = [Tensor if isinstance(a, Tensor) else type(a) for a, _ in pairs]  # never Parameter
        merged = [kind(value) for kind, value in zip(kinds, results)]
        for storage, value in zip(storages, results[len(pairs) :]):
            storage.data, storage.version, storage.branch = value, next_serial(), self.step
        for (position, _, _, other), value in zip(aliases, results[len(pairs) + len(storages) :]):
            merged[position]._storage.may_be(other, PlainScalar(value), self.step)
        self._join_tapes([*merged, *roots], edges)
        return merged

    def _check_unshared(self, results: Sequence[Array]) -> None:
        seen: set[TracedStorage] = set()
        leaving = {x._storage for x in results}
        for x in results:
            fresh = self._fresh_memory(x)
            for storage in fresh:
                storage.check_leaving(lambda twin: twin in leaving or self._predates(twin))
            if not isinstance(x, PlainScalar) and not seen.isdisjoint(fresh):
                raise mismatch("two results share memory in one arm only")
            seen |= fresh

    def _fresh_memory(self, x: Array) -> set[TracedStorage]:
        """The storages made in an arm that `x` may show."""
        found, pending = set(), [x._storage]
        while pending:
            storage = pending.pop()
            if storage not in found and not self._predates(storage):
                found.add(storage)
                pending += (other._storage for _, other in storage.same_as)
        return found

    def _aliases(self, x: Array) -> list[tuple[Node, Array]]:
        """The arrays from before the branch that `x` may be, each with its condition."""
        if isinstance(x, PlainScalar):
            return []
        if self._predates(x._storage):
            return [(self.flags[True], x)]
        if x._path and any(map(self._predates, x._storage.twins)):
            raise x._storage.unresolved()
        if x._storage not in self._found_aliases:
            found: dict[int, tuple[Node, Array]] = {}
            for flag, other in x._storage.same_as:
                for further, older in self._aliases(other):
                    condition = Node(bitwise_and, flag._value(), further)
                    if id(older) in found:
                        condition = Node(bitwise_or, found[id(older)][0], condition)
                    found[id(older)] = condition, older
            self._found_aliases[x._storage] = list(found.values())
        return self._found_aliases[x._storage]

    def _join_tapes(self, tensors: Sequence[Any], edges: list[list[Edge | None]]) -> None:
        changed = [at for at, (a, b) in enumerate(zip(*edges)) if a is not b]
        changed += [at for at, x in enumerate(tensors) if _is_new_result(x, edges[0][at])]
        if changed:
            step = _BranchStep(self, edges)
            for position in changed:
                tensors[position]._edge = Result(step, position)


def _is_new_result(x: Any, edge: Edge | None) -> bool:
    return edge is not None and x._tape_edge() is None


class _BranchStep(Step):
    """The gradient of a branch is a branch, which computes again what its arm saved."""

    takes_maybe = True

    def __init__(self, fork: Fork, arms: list[list[Edge | None]]) -> None:
        self.predicate, self.flags, self.start = fork.predicate, fork.flags, fork.start
        self.arms, self.bindings = arms, [bindings(checks) for checks in fork.checks]
        super().__init__(edges_leaving((edge for arm in arms for edge in arm), self.start))

    def backward(self, grads: Mapping[int, Any], walk: Walk) -> list[Any]:
        trace, begun = open_recording(), next_serial()
        arrived, bound = [], []
        for arm, earlier in zip(self.arms, self.bindings):
            seeds = [(arm[at], grad) for at, grad in grads.items() if arm[at] is not None]
            with trace.region() as checks:
                ends = walk.run(seeds, since=self.start)
            arrived.append({edge_key(edge): grad for edge, grad in ends})
            bound.append([*earlier, *bindings(checks)])
        keys = [key for key in map(edge_key, self.edges) if any(key in each for each in arrived)]
        nodes: list[list[Node]] = [[], []]
        for key in keys:
            sample = grad_of(next(each[key] for each in arrived if key in each))
            for outputs, each in zip(nodes, arrived):
                grad = each.get(key)
                flag = grad.present._value() if isinstance(grad, Maybe) else self.flags[key in each]
                value = zeros(sample, sample.shape) if grad is None else grad_of(grad)
                outputs += [value._value(), flag]

        def inside(node: Node) -> bool:
            within = node.serial > begun or self.start < node.serial < self.serial
            return within and node.op is not parameter

        node, results = branch(self.predicate, nodes, bound, inside)
        trace.check(node)
        found: dict[object, Any] = {}
        for key, grad, flag in zip(keys, results[::2], results[1::2]):
            certain = all(isinstance(each.get(key), Tensor) for each in arrived)
            found[key] = Tensor(grad) if certain else Maybe(Tensor(grad), Tensor(flag))
        return [found.get(edge_key(edge)) for edge in self.edges]


def bindings(checks: Sequence[Node]) -> list[Node]:
    """What a backward pass must run again. The other checks have already passed."""
    return [node for node in checks if node.op.binds]


def mismatch(cause: str) -> Untraceable:
    return Untraceable("branch-mismatch", cause, "give the same kind of result on every path")
