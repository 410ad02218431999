"""The gradient rules of `custom_vjp`, which the tape calls back into."""

import contextvars
from typing import Any

from stillframe.runtime import differentiation
from stillframe.runtime.modes import Untraceable, grad_mode, recording
from stillframe.tracer.interpreter import Tracer, handles
from stillframe.tracer.semantics.arrays import leaf
from stillframe.tracer.semantics.scalars import plain
from stillframe.tracer.values import Raised
from stillframe.tracer.world import Arm


@handles(differentiation.with_rule)
def _with_rule(t: Tracer, rule: Any, *rest: Any) -> Any:
    step = t.step

    def traced(grad: Any) -> Any:
        recording.set(t.inputs)
        grad_mode.set(False)
        try:
            with t.undone_on_failure(), t.inputs.region():
                t.arms.append(arm := Arm((0, 0), len(t.frames), t.clock, {}))
                t.tick()
                result = plain(t, t.call(rule, grad), t.inputs.operand)
                t.arms.pop()
        except Raised:
            raise Untraceable("error", "the gradient rule raises", at=step) from None
        except Untraceable as problem:
            problem.at = step
            raise
        if arm.writes:
            raise Untraceable("side-effect", "the gradient rule has side effects", at=step)
        return result

    def call(grad: Any) -> Any:
        return contextvars.copy_context().run(traced, grad)

    return leaf(t, lambda *args: differentiation.with_rule(call, *args), *rest)
