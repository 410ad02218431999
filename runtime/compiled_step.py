"""What is still live of the tape when a trace ends, as one step with a compiled backward."""

from __future__ import annotations

import contextvars
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from stillframe.ir.autodiff import Edge, Maybe, Result, Step, Walk, edge_key, grad_of, spent_error
from stillframe.ir.graph import Graph, Node, extract, next_serial, parameter, reachable
from stillframe.ir.op import View
from stillframe.ir.sizes import Symbol
from stillframe.runtime import backends, devices
from stillframe.runtime.modes import Recording, Untraceable, grad_mode, recording
from stillframe.runtime.saving import SavedValue
from stillframe.runtime.tensor import Tensor


class BeforeTrace(Step):
    """Stands, in a trace, for the steps that computed one of its inputs."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__([])
        self.serial, self.tensor = 0, tensor

    def backward(self, grads: Mapping[int, Any], walk: Walk) -> Any:
        raise Untraceable(
            "outer-tape",
            "backward() continues into operations from before this graph",
            "compute everything that the loss depends on inside the function, with no break",
        )


class FailingStep(Step):
    """Raises what the eager backward pass would have raised."""

    def __init__(self, error: Exception) -> None:
        super().__init__([])
        self.kind, self.args = type(error), error.args

    def backward(self, grads: Mapping[int, Any], walk: Walk) -> Any:
        raise self.kind(*self.args)


class _Derivative(NamedTuple):
    seeds: list[Node]
    ends: list[tuple[Edge, Any]]
    used: frozenset[Step]
    restored: set[Any]

    @property
    def results(self) -> list[Node]:
        flags = [grad.present._value() for _, grad in self.ends if isinstance(grad, Maybe)]
        return [grad_of(grad)._value() for _, grad in self.ends] + flags


class Backward:
    """Differentiates a trace's live outputs; once for each set of them that gets gradients."""

    def __init__(self, outputs: Sequence[Tensor], backend: str, device: str) -> None:
        self.outputs = [(tensor._tape_edge(), tensor._value().type) for tensor in outputs]
        self.backend, self.device, self.end = backend, device, next_serial()
        self.failures: dict[int, FailingStep] = {}
        everything = range(len(outputs))
        try:
            whole = self._derive(everything)
        except (RuntimeError, NotImplementedError):
            for position in everything:
                try:
                    self._derive([position])
                except (RuntimeError, NotImplementedError) as error:
                    self.failures[position] = FailingStep(error)
            whole = self._derive([at for at in everything if at not in self.failures])
        self.ends = [edge for edge, _ in whole.ends]
        self.saved = [node for node in self._boundary(whole) if node not in whole.seeds]
        self.restored, self.used = whole.restored, whole.used
        self.symbols: tuple[Symbol, ...] = self._graph(whole).symbols
        self.plans: dict[tuple[int, ...], Any] = {}

    def _derive(self, positions: Sequence[int]) -> _Derivative:
        def walk_back() -> _Derivative:
            trace, walk = Recording(), Walk()
            trace.device = self.device
            recording.set(trace)
            grad_mode.set(False)
            seeds = [Node(parameter, type=self.outputs[at][1]) for at in positions]
            edges = [self.outputs[at][0] for at in positions]
            ends = walk.run(zip(edges, map(Tensor, seeds)), since=0)
            return _Derivative(seeds, ends, frozenset(walk.used), trace.restored)

        return contextvars.copy_context().run(walk_back)

    def _boundary(self, derivative: _Derivative) -> list[Node]:
        return reachable(derivative.results, self._is_computed_in_backward)[1]

    def _is_computed_in_backward(self, node: Node) -> bool:
        free = isinstance(node.op, View) or not node.inputs  # cheaper to make again than to save
        return node.op is not parameter and (node.serial > self.end or free)

    def _graph(self, derivative: _Derivative) -> Graph:
        return extract(derivative.results, [*self.saved, *derivative.seeds])

    def plan(self, positions: tuple[int, ...]) -> Any:
        if positions not in self.plans:
            derivative = self._derive(positions)
            graph = backends.prepare(self._graph(derivative))
            slots = {edge_key(edge): at for at, edge in enumerate(self.ends)}
            targets = [(slots[edge_key(e)], isinstance(g, Maybe)) for e, g in derivative.ends]
            sizes = [self.symbols.index(symbol) for symbol in graph.symbols]
            self.plans[positions] = (
                backends.build(graph, self.backend, self.device),
                sizes,
                targets,
                derivative.used,
            )
        return self.plans[positions]


class CompiledStep(Step):
    def __init__(
        self, backward: Backward, edges: Sequence[Edge], saved: Sequence[Any], sizes: Sequence[int]
    ) -> None:
        super().__init__(edges)
        self.plan, self.saved, self.sizes = backward, saved, sizes
        self.spent = self.reading = frozenset[Step]()
        self.is_native = backward.backend == "native"

    def backward(self, grads: Mapping[int, Any], walk: Walk) -> list[Any]:
        positions = tuple(sorted(grads))
        run, sizes, targets, self.reading = self.plan.plan(positions)
        if not self.spent.isdisjoint(self.reading):
            raise spent_error()
        walk.used.append(self)
        saved = [each.restore()._data if type(each) is SavedValue else each for each in self.saved]
        row_major = devices.namespace(self.plan.device).asarray
        given = (*saved, *(grads[at]._data for at in positions))
        with devices.using(self.plan.device):
            arrays = [row_major(a, order="C") for a in given]
        results = run(*arrays, *(self.sizes[at] for at in sizes))
        flags = iter(results[len(targets) :])
        found: list[Any] = [None] * len(self.edges)
        for (slot, conditional), result in zip(targets, results):
            if not conditional or next(flags):
                found[slot] = grad = Tensor(result)
                grad._is_native_gradient = self.is_native
                if type(self.edges[slot]) is not Result:
                    walk.unshared.append(grad)
        return found

    def release(self) -> None:
        self.spent |= self.reading
        if self.spent == self.plan.used:
            # Steps that saved nothing may run again, and read at most a branch's predicate.
            self.saved = [0 if node.shape else x for node, x in zip(self.plan.saved, self.saved)]

    def __repr__(self) -> str:
        return "<gradient of a compiled function>"
