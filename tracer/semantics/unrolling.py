"""When to stop unrolling a loop that cannot be rolled.

It then breaks at the top of each pass, so its body is compiled once and Python does the looping.
"""

from stillframe.ir.sizes import Symbolic, example, is_local
from stillframe.runtime.modes import Untraceable
from stillframe.tracer.code.frames import Frame, Progress
from stillframe.tracer.code.instructions import Kind
from stillframe.tracer.interpreter import MOST_INSTRUCTIONS, Tracer
from stillframe.tracer.semantics.ranges import GUARDED, Counted

LONG = 64  # passes beyond which Python's own numbers are worth computing in the graph
MOST_OPS = 20_000  # of a long loop
_WORTHWHILE_OPS = 3000  # the same, where a break loses nothing but its own time
_MOST_LENGTHS = 3  # each of which takes a translation
_OF_SEQUENCES: tuple[type, ...] = type(iter([])), type(iter(()))  # as of layers, which all differ


def limit_unrolling(t: Tracer, frame: Frame, progress: Progress) -> None:
    iterator, done = progress.iterator, progress.passes - 1
    is_counted = type(iterator) is Counted and not is_local((iterator.count, iterator.position))
    total = done + (example(iterator.count - iterator.position) if is_counted else 0)
    ops, scale = t.inputs.op_count - progress.first_op, total / max(done, 1)
    share = max(ops / MOST_OPS, (t.step - progress.first_step) / MOST_INSTRUCTIONS)
    if is_counted and progress.refusal and total > LONG and share * scale > 1:
        raise Untraceable("long-loop", *_reason(progress), progress.first_step)
    if t.pacing is None or not t.is_break_cheap or type(iterator) in _OF_SEQUENCES:
        return
    site = frame.site(frame.pc)
    if is_counted and isinstance(iterator.count, Symbolic) and total > GUARDED:
        t.pacing.lengths[site].add(total)
    is_costly = (t.passes - progress.first_pass) * scale > LONG and ops * scale > _WORTHWHILE_OPS
    if is_costly or len(t.pacing.lengths[site]) > _MOST_LENGTHS:
        if progress.refusal and progress.refusal.kind == "loop":  # it was unrolled by choice
            t.start_again_rolling(site)
        t.pacing.stepwise.setdefault(site, _reason(progress))
    if site in t.pacing.stepwise:
        step = progress.first_step + frame.pausable * _until_operation(frame)
        raise Untraceable("long-loop", *t.pacing.stepwise[site], step)


def _until_operation(frame: Frame) -> int:
    """A break needs an operation for Python to do."""
    following = enumerate(frame.program.instructions[frame.pc :])
    return next((at for at, each in following if each.kind in (Kind.APPLY, Kind.CALL)), 0)


def _reason(progress: Progress) -> tuple[str, str]:
    cause, refusal = "this loop is too long to unroll, and cannot be rolled", progress.refusal
    if refusal is None:
        return cause, "use a `for` statement over a range"
    return f"{cause}, as {refusal.cause}", refusal.remedy
