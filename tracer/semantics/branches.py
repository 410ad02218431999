"""Captured branches: trace both arms up to where they meet, and merge them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from stillframe.ir.sizes import equal
from stillframe.runtime.branching import Fork, mismatch
from stillframe.runtime.forms import Either
from stillframe.runtime.modes import Untraceable, current_modes
from stillframe.runtime.numbers import to_bool
from stillframe.tracer.code.frames import Frame
from stillframe.tracer.interpreter import BRANCH, JOINED, Tracer, Yielded, handles
from stillframe.tracer.kinds import is_a
from stillframe.tracer.semantics.merging import DEAD, merge
from stillframe.tracer.values import MISSING, Raised, would_raise
from stillframe.tracer.world import Arm

EXIT = ".exit"  # at the end of a rolled loop's pass, a local with the pc that it goes on at
_DEEPEST = 32  # passes of a loop that nest as arms of one branch


class Way(NamedTuple):
    """One arm: `enter` sets a frame on it. It gives JOINED, or what the frame has returned."""

    starts: Sequence[int]
    enter: Callable[[Frame], Any]


class Ending(NamedTuple):
    frame: Frame
    result: Any
    writes: dict[Any, Any]


@handles(BRANCH)
def _capture_branch(t: Tracer, condition: Any) -> Any:
    """The top frame awaits the truth of `condition`. Gives its result, or JOINED to go on."""
    frame = t.frames[-1]
    if not equal(condition.size, 1):
        raise would_raise("the truth value of an array with other than one element is ambiguous")
    jump = frame.program.instructions[frame.pc + 1]

    def way(truth: bool) -> Way:
        def enter(frame: Frame) -> Any:
            frame.complete(truth)
            return JOINED

        return Way([jump.target if truth is jump.arg else frame.pc + 2], enter)

    value = condition._as_array() if is_a(condition, Either) else condition
    return choose(t, to_bool(value), way(True), way(False))


def choose(t: Tracer, condition: Any, *ways: Way) -> Any:
    """Take the top frame the first way if `condition` is true, and else the second."""
    frame = t.frames[-1]
    flow, starts = frame.program.flow, [pc for way in ways for pc in way.starts]

    def only(taken: int) -> Any:
        t.inputs.expect((condition ^ bool(taken))._value())
        return ways[taken].enter(frame)

    for at, way in enumerate(ways):
        handlers = (frame.program.instructions[pc].handler for pc in way.starts)
        if all(map(flow.only_raises, way.starts)) and not any(handlers):
            return only(1 - at)
    join = flow.join_point(starts)
    _check_depth(t, frame)
    passed = flow.reached(starts, {join, *frame.stops})
    continued = [x for x in flow.loops_around(frame.pc) if not x.body.isdisjoint(starts)]
    if continued and continued[0].header in passed:  # the data decides when it ends
        t.start_again_rolling(frame.site(continued[0].header))
    leaves_pass = any(
        after in frame.stops - {join} for pc in passed for after in flow.successors(pc)
    )
    attempt = _Attempt(t, condition, ways, passed)
    try:
        with t.undone_on_failure():
            return attempt.run(None if leaves_pass or frame.stops & set(starts) else join)
    except _Raises as arm:
        return only(1 - arm.number)
    except Untraceable as problem:
        # Before a `while` has run, its variables may not yet be of the kinds that it leaves.
        if (
            problem.kind != "branch-mismatch"
            or sum(attempt.rolled) != 1
            or not _is_loop_test(frame)
        ):
            raise
        return only(attempt.rolled.index(True))


def _check_depth(t: Tracer, frame: Frame) -> None:
    depths = [arm.depth for arm in t.arms if arm.site == frame.site(frame.pc)]
    if any(depth != len(t.frames) for depth in depths):
        raise mismatch("the depth of recursion depends on the data")
    cycles = frame.program.flow.loops_around(frame.pc)[:1]
    if len(depths) > (_DEEPEST if all(each.is_for for each in cycles) else 2):
        cause = [
            frame.progress[each.header].refusal for each in cycles if each.header in frame.progress
        ]
        raise next(iter(cause), None) or mismatch("the number of passes depends on the data")


def _is_loop_test(frame: Frame) -> bool:
    instructions, cycles = frame.program.instructions, frame.program.flow.loops.values()
    tests = (instructions[pc] for cycle in cycles if not cycle.is_for for pc in cycle.body)
    return any(each.location == frame.instruction.location for each in tests)


class _Raises(Exception):
    def __init__(self, number: int) -> None:
        self.number = number


class _Attempt:
    def __init__(self, t: Tracer, condition: Any, ways: Sequence[Way], passed: set[int]) -> None:
        self.t, self.condition, self.ways = t, condition, ways
        self.frame = frame = t.frames[-1]
        self.repeats = any(
            each.header in passed for each in frame.program.flow.loops_around(frame.pc)
        )
        self.rolled: list[bool] = []

    def run(self, join: int | None) -> Any:
        t, frame = self.t, self.frame
        fork, start = Fork(self.condition, t.step), t.clock
        self.rolled = []
        first, second = ends = [self._trace_arm(fork, number, join) for number in range(2)]
        has_returned = first.result is not JOINED
        if has_returned != (second.result is not JOINED) or not (
            has_returned
            or (first.frame.pc == second.frame.pc and _has_ended(first) == _has_ended(second))
        ):
            assert join is not None  # a handler took one arm past it
            return self.run(None)

        targets = {key: target for key, (target, _) in (first.writes | second.writes).items()}
        names = [] if has_returned else sorted(frame.program.live[first.frame.pc])
        if _has_ended(first):
            names = list(first.frame.locals | second.frame.locals)

        def state(end: Ending) -> tuple[Any, ...]:
            stored = (
                end.writes[k][1] if k in end.writes else t.held(on, k) for k, on in targets.items()
            )
            local = (end.frame.locals.get(name, MISSING) for name in names)
            return (
                tuple(stored),
                tuple(local),
                end.result if has_returned else tuple(end.frame.stack),
            )

        stored, local, result = merge(t, fork, start, *map(state, ends))
        for (key, target), value in zip(targets.items(), stored):
            t.hold(target, key, value)
        if has_returned:
            return result
        kept = {
            n: value
            for n, value in first.frame.locals.items()
            if second.frame.locals.get(n) is value
        }
        frame.locals = kept | {
            name: value for name, value in zip(names, local) if value is not MISSING
        }
        frame.stack, frame.pc = list(result), first.frame.pc
        return JOINED

    def _trace_arm(self, fork: Fork, number: int, join: int | None) -> Ending:
        t, frame, depth = self.t, self.frame, len(self.t.frames)
        mode, rolled = current_modes(), t.rolled_count
        t.arms.append(arm := Arm(frame.site(frame.pc), depth, t.clock, {}))
        t.frames[-1] = own = frame.copy()
        own.pausable = False
        t.tick()
        if self.repeats:  # each arm goes on with the loop's iterator by itself
            own.stack = [t.for_loop(copy.copy(x)) if id(x) in t.anonymous else x for x in own.stack]
        try:
            with fork.arm():
                result = self.ways[number].enter(own)
                result = t.run(depth - 1, join) if result is JOINED else result
                end_pass(own)
        except Raised:
            raise _Raises(number) from None
        t.arms.pop()
        t.frames[depth - 1 :] = [frame]
        self.rolled.append(t.rolled_count > rolled)
        if type(result) is Yielded:
            raise mismatch("an arm yields")
        if current_modes() != mode:
            raise mismatch("an arm leaves the gradient mode changed")
        return Ending(own, result, arm.writes)


def _has_ended(end: Ending) -> bool:
    return EXIT in end.frame.locals


def end_pass(frame: Frame) -> None:
    """Give each way out of a rolled loop's pass the same shape, so that they can be merged."""
    if frame.lap is None or frame.pc not in frame.stops or EXIT in frame.locals:
        return
    cycle, stacks = frame.lap
    if frame.pc in cycle.handlers:
        raise Raised(frame.stack[-1])
    stacks.setdefault(frame.pc, frame.stack)
    live = frame.program.live[frame.pc]
    dead = {name: DEAD for name in frame.program.names if name not in live}
    frame.locals |= dead | {EXIT: frame.pc}
    frame.pc, frame.stack = cycle.header, list(stacks[cycle.header])
