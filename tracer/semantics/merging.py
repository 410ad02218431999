"""Making one value of the values that two arms of a branch give."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from stillframe.runtime.array import Array
from stillframe.runtime.branching import Fork, mismatch
from stillframe.runtime.forms import Form
from stillframe.tracer.code.instructions import NULL
from stillframe.tracer.interpreter import Tracer
from stillframe.tracer.kinds import is_a
from stillframe.tracer.values import MISSING, Ref, is_self_contained, same_constant

DEAD: Any = object()  # a variable that this path never reads again, so that any value will do


def is_same(t: Tracer, a: Any, b: Any) -> bool:
    if a is b:
        return True
    a, b = t.use(a), t.use(b)
    if type(a) is Ref and type(b) is Ref:
        return a.expr == b.expr
    return a is b or (is_self_contained(a) and same_constant(a, b))


def parts_of(t: Tracer, value: Any, since: int) -> dict[Any, Any] | None:
    """The items of a tuple, or of a list or dict made after the clock showed `since`."""
    birth = t.born.get(id(value))
    is_new = type(value) in (list, dict) and birth is not None and birth.clock > since
    is_tuple = is_a(value, tuple) and (type(value) is tuple or t.entry(value) is None)
    if not (is_new or is_tuple):
        return None
    return dict(value.items() if type(value) is dict else enumerate(value))


def made_of(t: Tracer, kind: Any, parts: dict[Any, Any]) -> Any:
    if issubclass(kind, tuple):
        return tuple.__new__(kind, parts.values())
    return t.note(parts if kind is dict else list(parts.values()))


def describe(t: Tracer, value: Any) -> str:
    if value is MISSING or value is NULL:
        return "nothing"
    form = Form.of(t.inputs.operand(value))
    if form is not None:
        return str(form)
    return repr(value) if is_self_contained(value) else f"a {type(value).__name__}"


def merge(t: Tracer, fork: Fork, since: int, a: Any, b: Any) -> Any:
    """The arms of `fork` began when the clock showed `since`."""
    merger = _Merger(t, fork, since)
    merger.merge(a, b)
    merger.joined, merger.done = iter(fork.join(merger.pairs)), {}
    return merger.merge(a, b)


class _Merger:
    """Walks two values side by side: first to find the pairs of arrays, then to replace them."""

    def __init__(self, t: Tracer, fork: Fork, since: int) -> None:
        self.t, self.fork, self.since = t, fork, since
        self.pairs: list[tuple[Array, Array]] = []
        self.joined: Iterator[Array] | None = None
        self.done: dict[tuple[int, int], Any] = {}

    def merge(self, a: Any, b: Any) -> Any:
        if a is DEAD or b is DEAD:
            live = b if a is DEAD else a
            if self._is_older(live):
                return live
        elif is_same(self.t, a, b):
            return a
        a, b = self.t.use(a), self.t.use(b)
        if (id(a), id(b)) not in self.done:
            self.done[id(a), id(b)] = self._combine([a, b])
        return self.done[id(a), id(b)]

    def _is_older(self, value: Any) -> bool:
        if is_a(value, Array):
            is_whole = not value._path and value._storage.predates(self.fork.start)
            return is_whole or any(value is each for each in self.t.frames[-1].locals.values())
        birth = self.t.born.get(id(value))
        return not is_a(value, tuple) and (birth is None or birth.clock <= self.since)

    def _combine(self, values: Sequence[Any]) -> Any:
        t, live = self.t, [value for value in values if value is not DEAD]
        parts: list[Any] = [parts_of(t, value, self.since) for value in live]
        if None not in parts and type(live[0]) is type(live[-1]):
            if list(parts[0]) != list(parts[-1]):
                raise mismatch(f"the arms give {type(live[0]).__name__}s of different layouts")
            merged = {
                key: self.merge(*(x if x is DEAD else x[key] for x in values)) for key in parts[0]
            }
            return made_of(t, type(live[0]), merged)
        first, last = (Form.of(t.inputs.operand(value)) for value in (live[0], live[-1]))
        form = first and last and first.common(last)
        if form is None:
            a, b = (describe(t, value) for value in (live[0], live[-1]))
            raise mismatch(f"one arm gives {a} and the other {b}")
        if self.joined is not None:
            return form.assemble(self.joined)
        sides = []
        for arm, value in enumerate(values):
            with self.fork.reopen(arm):
                sides.append(form.split(None if value is DEAD else t.inputs.operand(value)))
        self.pairs += zip(*sides)
        return None
