"""The array side of a captured branch: both arms are traced, then joined by a `cond`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from stillframe.ir.autodiff import Edge, Maybe, Result, Step, Walk, edge_key, grad_of
from stillframe.ir.graph import Node, next_serial, parameter
from stillframe.ir.ops.control import branch
from stillframe.ir.ops.views import zeros
from stillframe.ir.types import same_shape
from stillframe.runtime.array import Array, TracedStorage
from stillframe.runtime.modes import Untraceable, open_recording
from stillframe.runtime.plain import PlainScalar
from stillframe.runtime.tensor import Tensor


class _State(NamedTuple):
    """The arrays from before the branch that an arm has written."""

    storages: dict[TracedStorage, tuple[Node, int]]
    edges: dict[Tensor, Result | None]

    def snapshot(self) -> _State:
        storages = {storage: (storage.data, storage.version) for storage in self.storages}
        return _State(storages, {root: root._edge for root in self.edges})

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
        self.before = _State({}, {})
        self.after: list[_State] = []
        self.checks: list[list[Node]] = []
        self.trace = open_recording()
        if self.trace.first_branch is None:
            self.trace.first_branch = step

    def __enter__(self) -> None:
        """Begin an arm: first the one for a true predicate."""
        self.trace.forks.append(self)
        self.outer_checks, self.trace.checks = self.trace.checks, []

    def __exit__(self, *error: object) -> None:
        self.trace.forks.pop()
        self.checks.append(self.trace.checks)
        self.trace.checks = self.outer_checks
        self.after.append(self.before.snapshot())
        self.before.install()

    def before_write(self, array: Array) -> None:
        storage = array._storage
        if self._predates(storage):
            self.before.storages.setdefault(storage, (storage.data, storage.version))
            if isinstance(array, Tensor):
                root = array if array._base is None else array._base
                self.before.edges.setdefault(root, root._edge)

    def _predates(self, storage: TracedStorage) -> bool:
        return storage.is_input or storage.serial < self.start

    def join(self, pairs: Sequence[tuple[Array, Array]]) -> list[Array]:
        """One array for each pair of the arms' results. The arms' writes become conditional."""
        for a, b in pairs:
            if _kind(a) != _kind(b) or not same_shape(a.shape, b.shape):
                raise _mismatch(f"one arm gives {_describe(a)} and the other {_describe(b)}")
        storages, roots = list(self.before.storages), list(self.before.edges)
        nodes: list[list[Node]] = []
        edges: list[list[Edge | None]] = []
        for arm, state in enumerate(self.after):
            state.install()
            given = [pair[arm] for pair in pairs]
            self._check_unshared(given)
            nodes.append([x._value() for x in given] + [storage.data for storage in storages])
            edges.append([x._tape_edge() if isinstance(x, Tensor) else None for x in given + roots])
            self.before.install()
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
        if node.may_fail:
            self.trace.checks.append(node)
        kinds = [Tensor if isinstance(a, Tensor) else type(a) for a, _ in pairs]  # never Parameter
        merged = [kind(value) for kind, value in zip(kinds, results)]
        for storage, value in zip(storages, results[len(pairs) :]):
            storage.data, storage.version, storage.branch = value, next_serial(), self.step
        for (position, _, _, other), value in zip(aliases, results[len(pairs) + len(storages) :]):
            self._entangle(merged[position]._storage, PlainScalar(value), other)
        self._join_tapes([*merged, *roots], edges)
        return merged

    def _check_unshared(self, results: Sequence[Array]) -> None:
        seen: set[TracedStorage] = set()
        for x in results:
            fresh = {s for s in (x._storage, *x._storage.twins) if not self._predates(s)}
            if not isinstance(x, PlainScalar) and not seen.isdisjoint(fresh):
                raise _mismatch("two results share memory in one arm only")
            seen |= fresh

    def _aliases(self, x: Array) -> list[tuple[Node, Array]]:
        """The arrays from before the branch that `x` may be, each with its condition."""
        if isinstance(x, PlainScalar):
            return []
        if self._predates(x._storage):
            return [(self.flags[True], x)]
        older = [(flag._value(), y) for flag, y in x._storage.same_as if self._predates(y._storage)]
        reached = any(map(self._predates, x._storage.twins))
        if reached and (x._path or len(older) != len(x._storage.same_as)):
            raise x._storage.unresolved()
        return older

    def _entangle(self, storage: TracedStorage, condition: Array, other: Array) -> None:
        storage.same_as = [*storage.same_as, (condition, other)]
        for twin in {other._storage, *other._storage.twins}:
            storage.twins |= {twin}
            twin.twins |= {storage}
            twin.branch = storage.branch = self.step if twin.branch is None else twin.branch

    def _join_tapes(self, tensors: Sequence[Any], edges: list[list[Edge | None]]) -> None:
        if any((a is None) != (b is None) for a, b in zip(*edges)):
            raise _mismatch("a result requires a gradient after one arm only")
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

    def __init__(self, fork: Fork, arms: list[list[Edge | None]]) -> None:
        self.predicate, self.flags, self.start, self.arms = (
            fork.predicate,
            fork.flags,
            fork.start,
            arms,
        )
        outer: dict[object, Edge] = {}
        pending, seen = [edge for arm in arms for edge in arm if edge is not None], set()
        while pending:
            edge = pending.pop()
            if not isinstance(edge, Result) or edge.step.serial < self.start:
                outer[edge_key(edge)] = edge
            elif edge.step not in seen:
                seen.add(edge.step)
                pending += edge.step.inputs
        super().__init__(list(outer.values()))

    def backward(self, grads: Mapping[int, Any], walk: Walk) -> list[Any]:
        trace, begun = open_recording(), next_serial()
        outer_checks, trace.checks = trace.checks, []
        arrived = []
        for arm in self.arms:
            ends = walk.run([(arm[at], grad) for at, grad in grads.items()], since=self.start)
            arrived.append({edge_key(edge): grad for edge, grad in ends})
        trace.checks = outer_checks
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

        node, results = branch(self.predicate, nodes, [[], []], inside)
        if node.may_fail:
            trace.checks.append(node)
        found: dict[object, Any] = {}
        for key, grad, flag in zip(keys, results[::2], results[1::2]):
            certain = all(isinstance(each.get(key), Tensor) for each in arrived)
            found[key] = Tensor(grad) if certain else Maybe(Tensor(grad), Tensor(flag))
        return [found.get(edge_key(edge)) for edge in self.edges]


def _kind(x: Array) -> tuple[Any, ...]:
    return isinstance(x, Tensor) or type(x), x.dtype


def _describe(x: Array) -> str:
    name = "Tensor" if isinstance(x, Tensor) else "scalar" if type(x) is PlainScalar else "array"
    return f"a {x._data.type} {name}"


def _mismatch(cause: str) -> Untraceable:
    return Untraceable("branch-mismatch", cause, "make both arms give the same kind of result")
