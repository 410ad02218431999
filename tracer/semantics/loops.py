"""At the top of each pass of a loop: whether to roll the rest of it, or to trace this one pass."""

from __future__ import annotations

import inspect
import logging
from typing import Any

from stillframe.ir.sizes import at_least, is_local
from stillframe.runtime.modes import Untraceable
from stillframe.tracer.code.flow import Cycle
from stillframe.tracer.code.frames import Frame, Progress
from stillframe.tracer.code.instructions import NULL
from stillframe.tracer.interpreter import (
    DECLINED,
    JOINED,
    LOOP,
    MOST_LAPS,
    Tracer,
    handles,
)
from stillframe.tracer.kinds import is_a
from stillframe.tracer.reports import locate
from stillframe.tracer.semantics.ranges import Counted
from stillframe.tracer.semantics.rolling import Rolled, Roller
from stillframe.tracer.semantics.unrolling import LONG, limit_unrolling
from stillframe.tracer.values import Raised, would_raise

SHORT = 16  # passes that are unrolled, unless they come to more than
FEW_OPS = 150
_CHEAP_OPS = 1000  # that compile in a moment
_PEELS = {"branch-mismatch": 2, "error": 1}  # by failure: passes to trace before it is final

_log = logging.getLogger("stillframe")


@handles(LOOP)
def _at_header(t: Tracer) -> Any:
    """Gives the frame's result, JOINED if the frame has moved on, or DECLINED."""
    frame = t.frames[-1]
    cycle = frame.program.flow.loops[frame.pc]
    iterator = next(x for x in reversed(frame.stack) if x is not NULL) if cycle.is_for else None
    progress = _count_pass(t, frame, iterator)
    can_roll = not frame.program.code.co_flags & inspect.CO_GENERATOR
    if can_roll and (iterator is None or type(iterator) is Counted):
        outcome = (_for if cycle.is_for else _while)(t, frame, cycle, progress)
        if outcome is not DECLINED or not frame.progress[cycle.header].refusal:
            return outcome
    limit_unrolling(t, frame, frame.progress[cycle.header])
    return DECLINED


def _count_pass(t: Tracer, frame: Frame, iterator: Any) -> Progress:
    """Gives the progress before this pass."""
    progress = frame.progress.get(frame.pc)
    if progress is None or progress.iterator is not iterator:
        progress = Progress(iterator, t.inputs.op_count, t.step, t.passes)
    frame.progress[frame.pc] = progress._replace(passes=progress.passes + 1)
    t.passes += 1
    return progress


def _while(t: Tracer, frame: Frame, cycle: Cycle, progress: Progress) -> Any:
    site = frame.site(cycle.header)
    if site not in t.must_roll:
        if progress.passes > LONG and t.inputs.op_count > progress.first_op:
            t.start_again_rolling(site)
        return DECLINED
    rolled = _roll(t, frame, cycle, None)
    if rolled is None:
        return DECLINED
    del frame.progress[cycle.header]
    return rolled.leave()


def _for(t: Tracer, frame: Frame, cycle: Cycle, progress: Progress) -> Any:
    iterator, refusal = progress.iterator, progress.refusal
    remaining, spent = iterator.count - iterator.position, t.inputs.op_count - progress.first_op
    site, is_fixed = frame.site(cycle.header), is_a(remaining, int)
    is_nest = any(other in cycle.body - {cycle.header} for other in frame.program.flow.loops)
    if is_fixed and remaining and spent > FEW_OPS and is_nest and not refusal:
        t.start_again_rolling(site)  # or each level would have two copies of the next
    is_long = not is_fixed or remaining > (2 if spent > FEW_OPS else SHORT)
    if is_long or (site in t.must_roll and remaining > 1):
        rolled = _roll(t, frame, cycle, iterator)
        if rolled is not None:
            return rolled.leave()
    refusal = frame.progress[cycle.header].refusal
    if is_local(remaining):
        if refusal or not at_least(remaining, 1):
            raise refusal or would_raise("the loop makes no pass")
        t.changing(iterator)
        frame.begin()
        frame.complete(iterator.take())
        return JOINED
    return DECLINED


def _roll(t: Tracer, frame: Frame, cycle: Cycle, iterator: Counted | None) -> Rolled | None:
    """None if this pass must be traced as it is. A later one is tried, unless that is refused."""
    progress = frame.progress[cycle.header]
    if progress.refusal:
        return None
    ops = t.inputs.op_count
    try:
        with t.undone_on_failure():
            roller = Roller(t, cycle, iterator)
            roller.trace()
            if _is_better_unrolled(t, frame, roller, t.inputs.op_count - ops):
                raise Untraceable("loop", "Python may need the numbers that it computes")
            rolled = roller.close()
        # With a stride, the passes that are left over follow one by one.
        refusal = Untraceable("loop", "too few passes are left")
    except Raised:
        rolled, refusal = None, would_raise("a pass raises an exception")
    except Untraceable as problem:
        # A later pass may find a variable set, or of the kind that it then keeps.
        if progress.passes <= _PEELS.get(problem.kind, 0):
            _log.debug("one pass of a loop is traced by itself: %s", problem.cause)
            return None
        rolled, refusal = None, problem
    if rolled is None:
        filename, line, *_ = locate(t.frames, ("<unknown>", 0, "", None))
        _log.info("the loop at %s:%d is not rolled: %s", filename, line, refusal.cause)
    frame.progress[cycle.header] = progress._replace(refusal=refusal)
    return rolled


def _is_better_unrolled(t: Tracer, frame: Frame, roller: Roller, pass_ops: int) -> bool:
    """Unrolling keeps Python's numbers constants, which can then index a list or steer a call."""
    count = roller.loop.count
    if t.inputs.loops or not is_a(count, int) or frame.site(frame.pc) in t.must_roll:
        return False
    if not roller.uses_arrays:
        return roller.leaves_numbers and count <= MOST_LAPS // 10
    return roller.leaves_numbers and count <= LONG and count * pass_ops <= _CHEAP_OPS
