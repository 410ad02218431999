"""The gradient of a loop is a loop over its passes in reverse.

Each computes again what its pass saved, from a few values that the forward loop has stacked.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from stillframe.ir.autodiff import (
    Edge,
    Maybe,
    Result,
    Step,
    Walk,
    edge_key,
    edges_leaving,
    grad_of,
)
from stillframe.ir.graph import Node, copy_into, next_serial, parameter, reachable
from stillframe.ir.ops.control import bind, repeat, results_of
from stillframe.ir.ops.indexing import gather
from stillframe.ir.ops.reductions import matmul
from stillframe.ir.ops.sources import constant, literal, size_value
from stillframe.ir.ops.views import Span, broadcast, select
from stillframe.ir.sizes import is_local, local
from stillframe.ir.types import BOOL, ArrayType
from stillframe.runtime.branching import bindings
from stillframe.runtime.modes import open_recording
from stillframe.runtime.tensor import Tensor


class Taped(NamedTuple):
    """A carried Tensor: where its gradient goes from before the loop, and from a pass's end."""

    type: ArrayType
    initial: Edge | None
    final: Edge | None


def worth_stacking(
    carried: Sequence[Node], roots: Sequence[Node], inside: Callable[[Node], bool]
) -> list[Node]:
    """What a pass starts from; parts read from that, to spare stacking it whole; and products."""
    changing, found = set(carried), list(carried)
    for node in reachable(roots, inside)[0]:
        if not changing.isdisjoint(node.inputs):
            changing.add(node)
            if node.op in (select, gather, matmul) and not is_local(node.shape):
                found.append(node)
    return found


class LoopStep(Step):
    takes_maybe = True

    def __init__(
        self, loop: Any, taped: list[Taped], given: dict[Node, Node], stacks: dict[Node, Node]
    ) -> None:
        self.index, self.passes, self.is_sure = loop.index, loop.passes, loop.is_sure
        self.entry, self.start, self.bindings = loop.entry, loop.start, bindings(loop.checks)
        self.taped, self.given, self.stacks = taped, given, stacks
        leaving = edges_leaving((each.final for each in taped), self.start)
        outer = [edge for edge in leaving if getattr(edge, "step", None) is not self.entry]
        super().__init__([*(each.initial for each in taped), *outer])
        # Inside a pass, the gradient for each of those edges arrives at these.
        self.ends = [*(Result(self.entry, at) for at in range(len(taped))), *outer]

    def backward(self, grads: Mapping[int, Any], walk: Walk) -> list[Any]:
        trace = open_recording()
        certain, types = self._reach(grads, walk)
        begun = next_serial()
        carried = {at: _placeholder(types[at], certain.get(at, False)) for at in sorted(types)}
        with trace.region() as checks:
            arrived = self._through_pass(carried, walk)
        given, outputs = {}, []
        for at, grad in carried.items():
            nodes = (_nodes(each, types[at]) for each in (grad, grads.get(at), arrived.get(at)))
            for placeholder, initial, final in list(zip(*nodes))[: 1 + isinstance(grad, Maybe)]:
                given[placeholder] = initial
                outputs.append(final)
        results = iter(self._reverse_loop(given, outputs, bindings(checks), begun))
        found: list[Any] = [None] * len(self.edges)
        for at, grad in carried.items():
            found[at] = Tensor(next(results))
            if isinstance(grad, Maybe):
                present = Tensor(next(results))
                if not (self.is_sure and isinstance(arrived.get(at), Tensor)):
                    found[at] = Maybe(found[at], present)
        return found

    def _reach(
        self, grads: Mapping[int, Any], walk: Walk
    ) -> tuple[dict[int, bool], dict[int, ArrayType]]:
        """Which carried values get a gradient (in every pass, if True), and the types of all."""
        certain = {at: not isinstance(grad, Maybe) for at, grad in grads.items()}
        while True:
            trial = {at: _placeholder(self.taped[at].type, sure) for at, sure in certain.items()}
            with open_recording().region():
                arrived = self._through_pass(trial, walk)
            reached = [at for at in range(len(self.taped)) if at in certain or at in arrived]
            widened = {
                at: certain.get(at, False) and type(arrived.get(at)) is Tensor for at in reached
            }
            if widened == certain:
                return certain, {at: grad_of(g)._data.type for at, g in (arrived | trial).items()}
            certain = widened

    def _through_pass(self, grads: Mapping[int, Any], walk: Walk) -> dict[int, Any]:
        """The totals for outer edges go in first, so that each part is added to them in place."""
        sources = [*(each.final for each in self.taped), *self.ends[len(self.taped) :]]
        seeds = [(sources[at], grads[at]) for at in sorted(grads, reverse=True)]
        ends = walk.run([seed for seed in seeds if seed[0] is not None], since=self.start)
        position = {edge_key(edge): at for at, edge in enumerate(self.ends)}
        return {position[edge_key(edge)]: grad for edge, grad in ends}

    def _reverse_loop(
        self, given: dict[Node, Node], outputs: list[Node], checks: list[Node], begun: int
    ) -> list[Node]:
        def inside(node: Node) -> bool:
            within = node.serial > begun or self.start < node.serial < self.serial
            return within and node.op is not parameter

        mark, step = next_serial(), local(0, self.passes - 1)
        back = Node(bind, Node(size_value, size=self.passes - 1 - step), symbol=self.index)
        copies = self.given | {
            node: Node(select, stack, to=(self.index, *(Span(0, n, 1) for n in node.shape)))
            for node, stack in self.stacks.items()
        }
        checks = [*self.bindings, *checks]
        copy_into(copies, [*outputs, *checks], inside)
        node = repeat(
            given,
            [_constant(True), *(copies.get(each, each) for each in outputs)],
            [back, *(copies[each] for each in checks)],
            lambda node: node.serial > mark,
            len(given),
            count=self.passes,
            index=step,
            passes=local(),
        )
        return results_of(open_recording().check(node))


def _constant(value: Any, dtype: Any = BOOL) -> Node:
    return Node(constant, **literal(np.array(value, dtype)))


def _placeholder(type: ArrayType, certain: bool) -> Any:
    grad, present = (Tensor(Node(parameter, type=each)) for each in (type, ArrayType(BOOL, ())))
    return grad if certain else Maybe(grad, present)


def _nodes(grad: Any, type: ArrayType) -> tuple[Node, Node]:
    """A gradient, which may be None, and whether it is there."""
    if grad is None:
        return Node(broadcast, _constant(0, type.dtype), to=type.shape), _constant(False)
    present = grad.present._value() if isinstance(grad, Maybe) else _constant(True)
    return grad_of(grad)._value(), present
