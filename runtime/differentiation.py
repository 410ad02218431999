"""What `grad` and `custom_vjp` need of the tape."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from stillframe.ir.autodiff import Identity, Result, Step, Walk, edges_leaving, grad_of, spent_error
from stillframe.ir.graph import Node, copy_into, next_serial, parameter
from stillframe.ir.ops.views import zeros
from stillframe.ir.sizes import equal
from stillframe.ir.types import same_shape
from stillframe.runtime.functions.creation import full_like
from stillframe.runtime.modes import grad_mode, open_recording, recording
from stillframe.runtime.promotion import as_array, copy_of
from stillframe.runtime.saving import SavedValue
from stillframe.runtime.tensor import Tensor

_awaiting: weakref.WeakSet[Step] = weakref.WeakSet()  # tracked, with no gradient taken yet


def is_differentiating() -> bool:
    """Whether a function that `grad` has called is still running."""
    return bool(_awaiting)


def track(x: Tensor) -> Tensor:
    """`x`, with a place of its own on the tape for `gradients` to stop at."""
    if x.dtype.kind != "f":
        raise TypeError(f"only floating tensors have a gradient, not {x.dtype}")
    tracked = x.detach()
    tracked._edge = tracked._start = Result(Identity([x._tape_edge()]), 0)
    if not x._traced:
        _awaiting.add(tracked._start.step)
    return tracked


def gradients(value: Any, inputs: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Both stay on the tape if they depend on anything else that requires a gradient."""
    if not isinstance(value, Tensor) or not equal(value.size, 1):
        found = (
            f"has shape {value.shape}"
            if isinstance(value, Tensor)
            else f"is a {type(value).__name__}"
        )
        raise TypeError(f"a gradient needs a Tensor of one element, and the result {found}")
    starts, edge = [x._start for x in inputs], value._tape_edge()
    _awaiting.difference_update(start.step for start in starts)
    since = max((start.step.serial for start in starts), default=next_serial())
    outer = [
        x for x in edges_leaving([edge], since + 1) if not (isinstance(x, Result) and x in starts)
    ]
    is_nested = grad_mode.get() and bool(outer or any(start.step.inputs for start in starts))
    seeds = [] if edge is None else [(edge, full_like(value.detach(), 1))]
    mode = grad_mode.set(is_nested)
    try:
        ends = Walk(is_nested).run(seeds, since)
        arrived = {end: grad_of(grad) for end, grad in ends if isinstance(end, Result)}
        grads = [
            copy_of(arrived[at] if at in arrived else zeros(x, x.shape))
            for at, x in zip(starts, inputs)
        ]
    finally:
        grad_mode.reset(mode)
    return value if is_nested else value.detach(), grads


def with_rule(
    rule: Callable[[Any], Any],
    operands: Sequence[Tensor | None],
    result: Any,
    saved: Sequence[Tensor],
) -> Any:
    """`result`, where `rule(grad)` gives the gradients of the operands, and reads `saved`."""
    results = result if isinstance(result, tuple) else (result,)
    if not all(isinstance(each, Tensor) for each in results):
        raise TypeError("the result of a custom_vjp must be a Tensor, or a tuple of them")
    step = _RuleStep(rule, operands, results, isinstance(result, tuple), saved)
    outs = [each.detach() for each in results]
    for position, out in enumerate(outs):
        out._edge = Result(step, position) if out.dtype.kind == "f" else None
    return tuple(outs) if isinstance(result, tuple) else outs[0]


class _RuleStep(Step):
    def __init__(
        self,
        rule: Callable[[Any], Any],
        operands: Sequence[Tensor | None],
        results: Sequence[Tensor],
        is_tuple: bool,
        saved: Sequence[Tensor],
    ) -> None:
        super().__init__([None if x is None else x._tape_edge() for x in operands])
        self.rule: Callable[[Any], Any] | None = rule
        self.is_tuple, self.saved = is_tuple, [SavedValue(each) for each in saved]
        self.operand_types = [None if x is None else (x.dtype, x.shape) for x in operands]
        self.blanks = [zeros(each.detach(), each.shape) for each in results]
        self.template: tuple[list[Node], list[Node | None], int] | None = None

    def backward(self, grads: Mapping[int, Any], walk: Walk) -> Sequence[Any]:
        if self.rule is None:
            raise spent_error()
        for each in self.saved:
            each.restore()  # which fails if it has been overwritten
        walk.used.append(self)
        given = [grads.get(at, blank) for at, blank in enumerate(self.blanks)]
        if recording.get() is None:
            return self._apply(given)
        # The rule is the user's code, so it is traced once, while the tracer is still at hand.
        if self.template is None:
            start, holes = next_serial(), [Node(parameter, type=x._data.type) for x in given]
            found = self._apply([Tensor(hole) for hole in holes])
            self.template = holes, [x if x is None else x._value() for x in found], start
        holes, roots, start = self.template
        copies = {hole: x._value() for hole, x in zip(holes, given)}
        wanted = [root for root in roots if root is not None]
        copy_into(copies, wanted, lambda node: node.serial > start and node.op is not parameter)
        for node in copies.values():
            open_recording().check(node)
        return [None if root is None else Tensor(copies.get(root, root)) for root in roots]

    def _apply(self, grads: list[Tensor]) -> list[Tensor | None]:
        assert self.rule is not None
        found = self.rule(tuple(grads) if self.is_tuple else grads[0])
        found = (found,) if isinstance(found, Tensor) else found
        if not isinstance(found, tuple | list) or len(found) != len(self.edges):
            raise TypeError(f"a custom_vjp rule must return a tuple of {len(self.edges)} gradients")
        results: list[Tensor | None] = []
        for edge, grad, wanted in zip(self.edges, found, self.operand_types):
            if edge is None or grad is None or wanted is None:
                results.append(None)
                continue
            grad = as_array(grad, grads[0], wanted[0])
            if not same_shape(grad.shape, wanted[1]):
                raise ValueError(
                    f"a custom_vjp rule gave shape {grad.shape} for an argument of {wanted[1]}"
                )
            results.append(grad)
        return results

    def release(self) -> None:
        self.rule, self.saved = None, []
