"""Rolling a loop: trace a pass, see what it changed, and trace it again with that carried."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from stillframe.ir.sizes import always, at_least, is_local, larger
from stillframe.runtime.branching import mismatch
from stillframe.runtime.forms import Either, Form
from stillframe.runtime.looping import Pass
from stillframe.runtime.modes import current_modes
from stillframe.runtime.numbers import BY_KIND, Number, to_bool
from stillframe.runtime.plain import PlainScalar
from stillframe.runtime.tensor import Tensor
from stillframe.tracer.code.flow import Cycle
from stillframe.tracer.code.frames import Frame
from stillframe.tracer.code.instructions import NULL
from stillframe.tracer.code.operations import EXHAUSTED
from stillframe.tracer.interpreter import JOINED, Tracer
from stillframe.tracer.kinds import is_a
from stillframe.tracer.semantics.branches import EXIT, Way, choose, end_pass
from stillframe.tracer.semantics.collecting import Collector
from stillframe.tracer.semantics.merging import DEAD, describe, is_same, made_of, parts_of
from stillframe.tracer.semantics.ranges import Counted
from stillframe.tracer.values import MISSING, is_self_contained
from stillframe.tracer.world import Arm

# A variable's name or a key of `Arm.writes`, then a key for each container on the way to a value.
Path: TypeAlias = tuple[Any, ...]

_MOST_ATTEMPTS = 8
_LONGEST_ROTATION = 4


class Roller:
    def __init__(self, t: Tracer, cycle: Cycle, iterator: Counted | None) -> None:
        self.t, self.frame, self.cycle, self.iterator = t, t.frames[-1], cycle, iterator
        live = self.frame.program.live
        self.before: dict[Any, Any] = {
            name: self.frame.locals.get(name, MISSING) if name in live[cycle.header] else DEAD
            for name in sorted(live[cycle.header].union(*(live[pc] for pc in cycle.exits)))
        }
        unset = [name for name, value in self.before.items() if value is MISSING]
        if unset and iterator is not None and always(iterator.count - iterator.position - 1):
            self.before |= dict.fromkeys(unset, DEAD)  # the first pass cannot read them
        self.targets: dict[Any, Any] = {}  # the older objects that a pass writes to
        self.forms: dict[Path, Form] = {}  # of what is carried
        self.opened: set[Path] = set()  # the containers of those
        self.tracked: set[Path] = set()  # Tensors that come to need a gradient
        self.roots: list[Tensor] = []  # likewise, by being written to
        self.stride = 1  # passes of the user's in one of ours
        self.collector = Collector(t, self.frame.site(cycle.header))

    def trace(self) -> None:
        if self.iterator is not None:
            self.t.changing(self.iterator)
        for _ in range(_MOST_ATTEMPTS):
            known, ops = self._findings(), self.t.inputs.op_count
            self._trace_pass()
            self.containers: set[int] = set()  # the lists and dicts that the pass leaves
            if not self._find_rotation():
                for slot, value in self.entry.items():
                    if value is not DEAD and self.after[slot] is not DEAD:
                        self._compare((slot,), value, self.after[slot])
                self.roots += [x for x in self.loop.retaped if id(x) not in map(id, self.roots)]
            if self._findings() == known:
                self.collector.check(self.loop, len(self.stacks) == self.stride == 1)
                return
            self.t.inputs.op_count = ops
        raise mismatch("what a pass changes differs from pass to pass")

    def _findings(self) -> Any:
        return (
            dict(self.forms),
            len(self.tracked),
            len(self.roots),
            self.stride,
            dict(self.collector.forms),
        )

    def _trace_pass(self) -> None:
        t, frame, cycle, iterator = self.t, self.frame, self.cycle, self.iterator
        count = None if iterator is None else (iterator.count - iterator.position) // self.stride
        self.collector.prepare(count)
        self.loop, mode = Pass(count, t.step), current_modes()
        self.order: list[Path] = []  # in which `loop` was given what it carries
        self.entry = {slot: self._map((slot,), x, self._carry) for slot, x in self.before.items()}
        writes = {key: (target, self.entry[key]) for key, target in self.targets.items()}
        on_append = functools.partial(self.collector.append, self.loop)
        t.arms.append(arm := Arm(frame.site(-1), len(t.frames), t.clock, writes, on_append))
        t.tick()
        t.frames[-1] = own = frame.copy()
        own.locals |= {
            name: x for name, x in self.entry.items() if name in own.locals and x is not DEAD
        }
        self.stacks = {cycle.header: frame.stack}
        own.pausable, own.lap = False, (cycle, self.stacks)
        own.stops = frozenset({cycle.header, *cycle.exits, *cycle.handlers})
        with self.loop.open(self.roots):
            for offset in range(self.stride):
                own.locals = {n: x for n, x in own.locals.items() if x is not DEAD and n != EXIT}
                own.entering = iterator is None
                if iterator is not None:
                    own.begin()
                    own.complete(
                        iterator.item(iterator.position + self.loop.index * self.stride + offset)
                    )
                t.run(len(t.frames) - 1)
                end_pass(own)
                if self.stride > 1 and len(self.stacks) > 1:
                    raise mismatch("a loop that swaps arrays may end early")
        t.arms.pop()
        for stack in self.stacks.values():
            for at, slot in enumerate(stack):
                if at >= len(frame.stack) and (id(slot) in t.anonymous or slot is NULL):
                    stack[at] = (
                        slot if slot is NULL else None
                    )  # an inner loop's, about to be popped
                elif at >= len(frame.stack) or slot is not frame.stack[at]:
                    raise mismatch("the loop is left from inside a `with`, or with a value pending")
        t.frames[-1], self.clock = frame, arm.clock
        if current_modes() != mode:
            raise mismatch("a pass leaves the gradient mode changed")
        for key, (target, _) in writes.items():
            if key not in self.targets:
                self.targets[key] = target
                self.before[key] = self.entry[key] = t.held(target, key)
        self.after = {slot: own.locals.get(slot, MISSING) for slot in (*self.before, EXIT)}
        self.after |= {key: value for key, (_, value) in writes.items()}

    def _map(self, path: Path, value: Any, replace: Callable[[Path, Any], Any]) -> Any:
        if path in self.forms:
            return replace(path, value)
        if path not in self.opened:
            return value
        value = self.t.use(value)
        parts = self._parts(value)
        mapped = {key: self._map((*path, key), part, replace) for key, part in parts.items()}
        return made_of(self.t, type(value), mapped)

    def _parts(self, container: Any) -> dict[Any, Any]:
        items = self.t.contents(container)
        return dict(items.items() if type(container) is dict else enumerate(items))

    def _carry(self, path: Path, value: Any) -> Any:
        form = self.forms[path]
        self.order.append(path)
        arrays = form.split(None if value is DEAD else self.t.inputs.operand(self.t.use(value)))
        return form.assemble(self.loop.carry(each, path in self.tracked) for each in arrays)

    def _compare(self, path: Path, old: Any, new: Any) -> None:
        t = self.t
        if path not in self.forms and is_same(t, old, new):
            return
        old, new = t.use(old), t.use(new)
        parts = parts_of(t, new, self.clock)
        if parts is not None and type(old) is type(new) and list(self._parts(old)) == list(parts):
            if id(new) in self.containers:
                raise mismatch(f"two names share a {type(new).__name__} that a pass makes")
            self.containers |= set() if is_a(new, tuple) else {id(new)}
            self.opened.add(path)
            for key, part in self._parts(old).items():
                self._compare((*path, key), part, parts[key])
            return
        first, last = (Form.of(t.inputs.operand(value)) for value in (old, new))
        form = first and last and first.common(last)
        if form is None:
            name = path[0] if is_a(path[0], str) else path[0][1]
            raise mismatch(
                f"{name} is {describe(t, old)} before a pass and {describe(t, new)} after"
            )
        self.forms[path] = form
        if is_a(new, Tensor) and new.requires_grad and not old.requires_grad:
            self.tracked.add(path)

    def _find_rotation(self) -> bool:
        """After `a, b = b, a` twice, each name has its own array back, and none is carried."""
        if self.forms or self.stride > 1 or not self.loop.written or len(self.stacks) > 1:
            return False
        moved = {
            id(self.t.use(old)): id(self.t.use(self.after[slot]))
            for slot, old in self.entry.items()
            if old is not self.after[slot] and old is not DEAD and _is_memory(self.t.use(old))
        }
        if self.loop.count is None or is_local(self.loop.count) or {*moved} != {*moved.values()}:
            return False
        period = math.lcm(*(_period(moved, start) for start in moved))
        self.stride = period if period <= _LONGEST_ROTATION else 1
        return self.stride > 1

    @property
    def leaves_numbers(self) -> bool:
        live = self.frame.program.live
        wanted = set(self.targets).union(*(live[pc] for pc in self.cycle.exits))
        slots = {path[0] for path, form in self.forms.items() if issubclass(form.kind, Number)}
        slots |= {slot for slot, value in self.after.items() if type(value) in BY_KIND.values()}
        return not wanted.isdisjoint(slots)

    @property
    def uses_arrays(self) -> bool:
        return bool(self.loop.entered) or any(
            not issubclass(f.kind, Number) for f in self.forms.values()
        )

    def close(self) -> Rolled:
        t, loop, header = self.t, self.loop, self.cycle.header
        for slot, value in self.after.items():  # what only the code after the loop reads
            if self.entry.get(slot, DEAD) is DEAD and value is not DEAD:
                self._hand_out((slot,), value)
        finals = {slot: self.entry[slot] if x is DEAD else x for slot, x in self.after.items()}
        arrays: dict[Path, list[Any]] = {}

        def collect(path: Path, value: Any) -> None:
            arrays[path] = self.forms[path].split(t.inputs.operand(t.use(value)))

        with loop.reopen():
            for slot, value in finals.items():
                self._map((slot,), value, collect)
            again = to_bool(t.inputs.operand(finals[EXIT]) == header)
        self.results = loop.close(again._value(), [x for path in self.order for x in arrays[path]])
        results = iter(self.results)
        values = {path: self.forms[path].assemble(results) for path in self.order}
        if self.containers:  # with no pass at all, they would still be the old ones
            at_least(loop.passes, 1)

        def settled(path: Path, value: Any) -> Any:
            """After any pass at all, it is no longer one of the kinds that it only began as."""
            final, result = Form.of(t.inputs.operand(t.use(value))), values[path]
            assert final is not None
            kept = final.kind, *final.weak_kinds
            while loop.is_sure and is_a(result, Either) and result.weak_kind not in kept:
                result = result.strong
            return result

        t.rolled_count += 1
        return Rolled(self, {slot: self._map((slot,), x, settled) for slot, x in finals.items()})

    def _hand_out(self, path: Path, value: Any) -> None:
        t, birth = self.t, self.t.born.get(id(value))
        parts, form = parts_of(t, t.use(value), self.clock), Form.of(t.inputs.operand(t.use(value)))
        if is_self_contained(value) and (path != (EXIT,) or value == self.cycle.header):
            return
        if parts is not None:
            self.opened.add(path)
            for key, part in parts.items():
                self._hand_out((*path, key), part)
        elif form is not None and not is_local(form.shape):
            self.forms[path] = form
            self.tracked |= {path} if getattr(value, "requires_grad", False) else set()
            self._carry(path, self.cycle.header if path == (EXIT,) else DEAD)
        elif form is not None or (birth is not None and birth.clock > self.clock):
            raise mismatch(f"{describe(t, value)} is taken out of the loop by a break or a return")


def _is_memory(value: Any) -> bool:
    return hasattr(type(value), "_write") and not is_a(value, PlainScalar)


def _period(moved: dict[int, int], start: int) -> int:
    length, at = 1, moved[start]
    while at != start:
        length, at = length + 1, moved[at]
    return length


class Rolled(NamedTuple):
    """A loop that is in the graph, and the state that it leaves."""

    roller: Roller
    state: dict[Any, Any]

    def leave(self) -> Any:
        """Take the frame out of the loop. Gives its result, or JOINED for it to go on."""
        roller, state = self
        t, frame, iterator, loop = roller.t, roller.frame, roller.iterator, roller.loop
        roller.collector.finish(loop, roller.results)
        for slot, value in state.items():
            if slot in roller.targets:
                t.hold(roller.targets[slot], slot, value)
            elif value is not DEAD and value is not MISSING and slot != EXIT:
                frame.locals[slot] = value
        exits = [pc for pc in roller.stacks if iterator is not None or pc != roller.cycle.header]
        if not exits:
            raise mismatch("the loop never ends")
        if iterator is not None and loop.count is not None:
            done = loop.passes if len(exits) > 1 else loop.count * roller.stride
            done = larger(done, 0) if roller.stride > 1 else done
            iterator.position += done
            if roller.stride > 1:
                return JOINED
        return self._way(exits).enter(frame)

    def _way(self, exits: list[int]) -> Way:
        roller, pc = self.roller, exits[-1]
        t, header = roller.t, roller.cycle.header

        def enter(frame: Frame) -> Any:
            if len(exits) > 1:
                taken = t.call(operator.eq, self.state[EXIT], pc)
                return choose(t, taken, self._way([pc]), self._way(exits[:-1]))
            stack = roller.stacks[pc]
            frame.pc, frame.stack = pc, frame.stack[: len(stack)] + stack[len(frame.stack) :]
            if pc == header:
                frame.begin()
                frame.complete(EXHAUSTED)
            return JOINED

        exhausted: Any = (
            roller.frame.program.instructions[header + 2].target if roller.iterator else None
        )
        return Way([exhausted if each == header else each for each in exits], enter)
