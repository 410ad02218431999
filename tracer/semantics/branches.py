"""`capture_control_flow`: trace both arms of a branch up to where they meet, and merge them."""

from typing import Any

import numpy as np

from stillframe.ir.sizes import equal
from stillframe.runtime.array import Array
from stillframe.runtime.branching import Fork
from stillframe.runtime.modes import Untraceable, grad_mode
from stillframe.runtime.promotion import as_array
from stillframe.tracer.code.frames import Frame
from stillframe.tracer.code.instructions import NULL
from stillframe.tracer.interpreter import BRANCH, JOINED, Tracer, Yielded, handles
from stillframe.tracer.values import (
    MISSING,
    Raised,
    Ref,
    is_self_contained,
    same_constant,
    would_raise,
)
from stillframe.tracer.world import Arm


@handles(BRANCH)
def _capture_branch(t: Tracer, condition: Any) -> Any:
    """The top frame awaits the truth of `condition`. Gives its result, or JOINED to go on."""
    frame = t.frames[-1]
    site = id(frame.program.code), frame.pc
    if not equal(condition.size, 1):
        raise would_raise("the truth value of an array with other than one element is ambiguous")
    if any(arm.site == site for arm in t.arms):
        raise _unmergeable("the number of passes, or the depth of recursion, depends on the data")
    fork = Fork(as_array(condition.reshape(()), condition, np.bool_), t.step)
    join, start, mode = frame.program.join_point(frame.pc + 1), t.clock, grad_mode.get()
    ends = []
    for truth in (True, False):
        with fork:
            ends.append(_trace_arm(t, frame, truth, join, Arm(site, t.clock, {})))
        if grad_mode.get() != mode:
            raise _unmergeable("an arm leaves the gradient mode changed")
    (first, first_result, first_writes), (second, second_result, second_writes) = ends
    if (first_result is JOINED) != (second_result is JOINED):
        raise _unmergeable("only one arm returns")

    targets = {key: target for key, (target, _) in (first_writes | second_writes).items()}
    names = sorted(frame.program.live[join]) if join is not None and first_result is JOINED else []

    def state(arm: Frame, result: Any, writes: dict[Any, Any]) -> list[Any]:
        stored = [
            writes[k][1] if k in writes else _current(t, on, *k[1:]) for k, on in targets.items()
        ]
        local = [arm.locals.get(name, MISSING) for name in names]
        return [tuple(stored), tuple(local), tuple(arm.stack) if result is JOINED else result]

    merger = _Merger(t, start)
    states = list(zip(state(*ends[0]), state(*ends[1])))
    for pair in states:
        merger.merge(*pair)
    merger.joined = dict(zip(merger.pairs, fork.join(list(merger.pairs.values()))))
    stored, local, result = (merger.merge(*pair) for pair in states)
    for ((_, key, is_item), target), value in zip(targets.items(), stored):
        if value is not MISSING or _current(t, target, key, is_item) is not MISSING:
            (t.set_item if is_item else t.set_field)(target, key, value)
    t.frames[-1] = frame
    if first_result is not JOINED:
        return result
    kept = {name: value for name, value in first.locals.items() if second.locals.get(name) is value}
    frame.locals = kept | {name: value for name, value in zip(names, local) if value is not MISSING}
    frame.stack, frame.pc = list(result), first.pc
    return JOINED


def _trace_arm(t: Tracer, frame: Frame, truth: bool, join: int | None, arm: Arm) -> tuple[Any, ...]:
    depth = len(t.frames) - 1
    t.frames[depth] = copy = frame.copy()
    copy.pausable = False
    copy.complete(truth)
    t.arms.append(arm)
    try:
        result = t.run(depth, join)
    except Raised:
        t.frames[depth:] = [frame]
        raise _unmergeable("an arm raises an exception") from None
    t.arms.pop()
    t.frames[depth:] = [frame]
    if type(result) is Yielded:
        raise _unmergeable("an arm yields")
    return copy, result, arm.writes


def _current(t: Tracer, target: Any, key: Any, is_item: bool) -> Any:
    return t.item(target, key) if is_item else t.field(target, key)


class _Merger:
    """Walks two values side by side: first to find the pairs of arrays, then to replace them."""

    def __init__(self, t: Tracer, start: int) -> None:
        self.t, self.start = t, start
        self.pairs: dict[tuple[int, int], tuple[Array, Array]] = {}
        self.joined: dict[tuple[int, int], Any] = {}

    def merge(self, a: Any, b: Any) -> Any:
        if a is b:
            return a
        a, b = self.t.use(a), self.t.use(b)
        if a is b or (type(a) is Ref and type(b) is Ref and a.expr == b.expr):
            return a
        if is_self_contained(a) and same_constant(a, b):
            return a
        key = id(a), id(b)
        if isinstance(a, Array) and isinstance(b, Array):
            self.pairs[key] = a, b
        elif not (type(a) is type(b) and self._is_plain_data(a) and self._is_plain_data(b)):
            raise _unmergeable(f"one arm gives {_describe(a)} and the other {_describe(b)}")
        elif len(a) != len(b) or (type(a) is dict and list(a) != list(b)):
            raise _unmergeable(f"the arms give {type(a).__name__}s that are laid out differently")
        elif key not in self.joined:
            items = list(
                map(self.merge, *((a.values(), b.values()) if type(a) is dict else (a, b)))
            )
            merged: Any = dict(zip(a, items)) if type(a) is dict else items
            merged = tuple.__new__(type(a), items) if isinstance(a, tuple) else merged
            self.joined[key] = self.t.note(merged)
        return self.joined.get(key)

    def _is_plain_data(self, value: Any) -> bool:
        """A tuple, or a list or dict that nothing outside its arm can hold."""
        if isinstance(value, tuple):
            return type(value) is tuple or self.t.entry(value) is None
        birth = self.t.born.get(id(value))
        return type(value) in (list, dict) and birth is not None and birth.clock > self.start


def _describe(value: Any) -> str:
    if value is MISSING or value is NULL:
        return "nothing"
    if is_self_contained(value):
        return repr(value)
    return f"a {type(value.value if type(value) is Ref else value).__name__}"


def _unmergeable(cause: str) -> Untraceable:
    return Untraceable(
        "branch-mismatch", cause, "let the arms differ only in the arrays they compute"
    )
