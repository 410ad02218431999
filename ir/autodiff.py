"""Reverse-mode differentiation over a tape of steps.

The values on the tape are Tensors. They hold arrays in eager mode and nodes in a trace, so the
same walk either computes gradients or adds them to a graph.
"""

from __future__ import annotations

import functools
import heapq
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, TypeAlias

from stillframe.ir.graph import next_serial
from stillframe.ir.op import Op, Rule, Value
from stillframe.ir.ops.elementwise import accumulate, cast, where
from stillframe.ir.ops.reductions import reduce_sum
from stillframe.ir.ops.views import reshape
from stillframe.ir.sizes import Shape
from stillframe.ir.types import DType


class Step:
    """One entry of the tape: it turns gradients of its results into gradients of its inputs."""

    recompute = False  # the flag of its results
    twice = False  # whether `backward` puts its own work on the tape
    takes_maybe = False  # whether `backward` follows each `Maybe` by itself

    def __init__(self, edges: Sequence[Edge | None]) -> None:
        self.edges = edges  # None for an input that needs no gradient
        self.serial = next_serial()

    @property
    def inputs(self) -> list[Edge]:
        return [edge for edge in self.edges if edge is not None]

    def backward(self, grads: Mapping[int, Value], walk: Walk) -> Sequence[Value | Maybe | None]:
        """`grads` has an entry for each result that the loss depends on."""
        raise NotImplementedError

    def release(self) -> None:
        """Free what the backward pass that just ended has read."""


class Identity(Step):
    twice = True

    def backward(self, grads: Mapping[int, Value], walk: Walk) -> list[Value]:
        return [grads[0]]


class Result(NamedTuple):
    step: Step
    position: int

    @property
    def recompute(self) -> bool:
        return self.step.recompute


Edge: TypeAlias = Result | Value  # where a gradient goes: to a step's result, or to a leaf Tensor


class Maybe(NamedTuple):
    """A gradient that exists only if a captured branch went one way. It is zero otherwise."""

    grad: Value
    present: Value


class Saved(Protocol):
    def restore(self, walk: Walk) -> Value: ...


class Walk:
    """One backward pass. If it `is_taped`, the gradients can be differentiated in turn."""

    # Supplied by the runtime: runs `backward` off the tape, with results that refuse a gradient.
    opaquely: ClassVar[Callable[[Step, Mapping[int, Value], Walk], Sequence[Any]]]

    def __init__(self, is_taped: bool = False) -> None:
        self.is_taped = is_taped
        self.used: list[Step] = []  # the steps that read saved values
        self.unshared: list[Value] = []  # gradients that a leaf may keep without a copy
        self.recomputed: dict[Any, Value] = {}
        self._newest: list[tuple[int, Any]] = []  # a heap of the keys of that

    def keep(self, recipe: Any, value: Value) -> None:
        """Hold a value that was computed again, until the walk is past its making."""
        self.recomputed[recipe] = value
        heapq.heappush(self._newest, (-recipe.serial, recipe))

    def finish(self) -> None:
        for step in self.used:
            step.release()

    def run(
        self, seeds: Iterable[tuple[Edge, Value]], since: int = -1
    ) -> list[tuple[Edge, Value | Maybe]]:
        """Push gradients back until they reach leaves, or steps older than the serial `since`."""
        waiting: dict[Step, dict[int, Any]] = {}
        order: list[tuple[int, int, Step]] = []
        arrived: dict[object, tuple[Edge, Any]] = {}

        def send(edge: Edge, grad: Any) -> None:
            if isinstance(edge, Result) and edge.step.serial > since:
                if edge.step not in waiting:
                    waiting[edge.step] = {}
                    heapq.heappush(order, (-edge.step.serial, id(edge.step), edge.step))
                grads = waiting[edge.step]
                grads[edge.position] = _accumulate(grads.get(edge.position), grad)
            else:
                key = edge_key(edge)
                arrived[key] = edge, _accumulate(arrived[key][1] if key in arrived else None, grad)

        for edge, grad in seeds:
            send(edge, grad)
        while order:
            *_, step = heapq.heappop(order)
            while self._newest and -self._newest[0][0] > step.serial:
                del self.recomputed[heapq.heappop(self._newest)[1]]
            for edge, grad in zip(step.edges, self._through(step, waiting.pop(step))):
                if edge is not None and grad is not None:
                    send(edge, grad)
        return list(arrived.values())

    def _through(self, step: Step, grads: dict[int, Any]) -> Sequence[Any]:
        flags = [grad.present for grad in grads.values() if isinstance(grad, Maybe)]
        backward = Walk.opaquely if self.is_taped and not step.twice else type(step).backward
        if not flags or (step.takes_maybe and not self.is_taped):
            return backward(step, grads, self)
        results = backward(step, {at: grad_of(grad) for at, grad in grads.items()}, self)
        if len(flags) < len(grads):
            return results
        present = functools.reduce(lambda a, b: a | b, flags)
        linear = isinstance(step, OpStep) and not step.saved
        return [None if grad is None else _only_if(present, grad, linear) for grad in results]


def edges_leaving(edges: Iterable[Edge | None], since: int) -> list[Edge]:
    """The leaves, and the results of steps older than the serial `since`, that these reach."""
    outer: dict[object, Edge] = {}
    pending, seen = [edge for edge in edges if edge is not None], set()
    while pending:
        edge = pending.pop()
        if not isinstance(edge, Result) or edge.step.serial < since:
            outer[edge_key(edge)] = edge
        elif edge.step not in seen:
            seen.add(edge.step)
            pending += edge.step.inputs
    return list(outer.values())


def edge_key(edge: Edge) -> object:
    """A dict key for an edge; Tensors themselves compare element by element."""
    return edge if isinstance(edge, Result) else id(edge)


def grad_of(grad: Value | Maybe) -> Value:
    return grad.grad if isinstance(grad, Maybe) else grad


def _only_if(present: Value, grad: Value | Maybe, linear: bool) -> Maybe:
    # A rule that reads values may turn the zero that stands for "no gradient" into NaN.
    zeroed = grad_of(grad) if linear else where(present, grad_of(grad), 0)
    return Maybe(zeroed, present & grad.present if isinstance(grad, Maybe) else present)


def _accumulate(total: Value | Maybe | None, grad: Value | Maybe) -> Value | Maybe:
    if total is None:
        return grad
    both = accumulate(grad_of(total), grad_of(grad))
    if isinstance(total, Maybe) and isinstance(grad, Maybe):
        return Maybe(both, total.present | grad.present)
    return both


def spent_error() -> RuntimeError:
    return RuntimeError(
        "backward() already ran through this computation and freed the values that it saved; "
        "pass retain_graph=True to the first call, or compute the result again"
    )


_OPERAND_NAMES = {"x": 0, "y": 1, "z": 2}


class OpStep(Step):
    """The application of one op. It keeps only what the rules that will run ask for."""

    twice = True

    def __init__(
        self,
        op: Op,
        edges: Sequence[Edge | None],
        operands: Sequence[Value],
        attrs: Mapping[str, Any],
        out: Value,
        save: Callable[[Value], Saved],
    ) -> None:
        self.edges, self.serial, self.op, self.attrs = edges, next_serial(), op, attrs
        self.types = [(each.dtype, each.shape) for each in operands]
        self.rules, names = _plan(op, tuple([edge is not None for edge in edges]))
        saved: dict[str, Any] = {}
        for name in names:
            if name == "indices":
                saved[name] = [save(index) for index in operands[len(op.grads) :]]
            else:
                saved[name] = save(out if name == "out" else operands[_OPERAND_NAMES[name]])
        self.saved: dict[str, Any] | None = saved

    def backward(self, grads: Mapping[int, Value], walk: Walk) -> list[Value | None]:
        if self.saved is None:
            raise spent_error()
        if not self.op.grads:
            name = self.attrs.get("function", self.op.name)
            raise NotImplementedError(f"{name} has no gradient; detach() its operands")
        known = {**self.attrs, "g": grads[0], "shapes": [shape for _, shape in self.types]}
        for name, held in self.saved.items():
            is_list = name == "indices"
            known[name] = [each.restore(walk) for each in held] if is_list else held.restore(walk)
            if walk.is_taped and not is_list:
                edge = Result(self, 0) if name == "out" else self.edges[_OPERAND_NAMES[name]]
                known[name]._edge = None if edge is None else Result(Identity([edge]), 0)
        if self.saved:
            walk.used.append(self)
        results: list[Value | None] = [None] * len(self.edges)
        for position, rule, parameters in self.rules:
            dtype, shape = self.types[position]
            known["position"], known["shape"] = position, shape
            results[position] = _fit(rule(*[known[name] for name in parameters]), dtype, shape)
        return results

    def release(self) -> None:
        self.saved = None

    def __repr__(self) -> str:
        return f"<gradient of {self.op}>"


@functools.cache
def _plan(op: Op, wanted: tuple[bool, ...]) -> tuple[list[Any], list[str]]:
    """Each rule that will run, with its position and parameters; and the values that they name."""
    rules = [(at, rule_for(op, at)) for at, is_wanted in enumerate(wanted) if is_wanted]
    # Backwards, so that the rules of a write read from `g` before they overwrite part of it.
    calls = [(at, rule, _parameters(rule)) for at, rule in reversed(rules) if rule]
    names = dict.fromkeys(name for _, _, parameters in calls for name in parameters)
    return calls, [name for name in names if name in (*_OPERAND_NAMES, "out", "indices")]


def rule_for(op: Op, position: int) -> Rule | None:
    if position < len(op.grads):
        return op.grads[position]
    return op.grads[-1] if op.variadic else None


def saves_operands(op: Op) -> bool:
    return any(name in _OPERAND_NAMES for rule in op.grads for name in _parameters(rule))


@functools.cache
def _parameters(rule: Rule | None) -> tuple[str, ...]:
    return tuple(inspect.signature(rule).parameters) if rule else ()


def _fit(grad: Value, dtype: DType, shape: Shape) -> Value:
    """Undo the broadcasting and the cast that an operand went through."""
    if grad.shape != shape:
        padded = (1,) * (len(grad.shape) - len(shape)) + shape
        axes = tuple(a for a, size in enumerate(padded) if size == 1 and grad.shape[a] != 1)
        grad = reshape(reduce_sum(grad, axes=axes) if axes else grad, to=shape)
    return grad if grad.dtype == dtype else cast(grad, dtype=dtype)
