"""Effects run after the graph, too late for a `__del__`. A write that may run one is a break."""

import gc
import sys
from typing import Any

import numpy as np

from stillframe.runtime.modes import Untraceable
from stillframe.tracer.outside import Outside
from stillframe.tracer.script import Script
from stillframe.tracer.values import CONTAINERS, SCALARS, SINGLETONS

_WITHOUT_FINALISER = SCALARS | SINGLETONS | {np.ndarray, *CONTAINERS}


class Finalisers:
    def __init__(self, script: Script) -> None:
        self.script = script
        self._harmless: set[int] = set()  # outside objects whose end runs no finaliser

    def dropping(self, value: Any, expression: str | None, label: str) -> None:
        """A reference from outside is about to go. With no expression, its type is guarded."""
        test = f"{self.script.constant(has_finaliser)}([{expression}])"
        if expression is not None:
            usual = f"type({expression}) in {self.script.constant(_WITHOUT_FINALISER)}"
            condition = test if has_finaliser([value]) else f"{usual} or not {test}"
            self.script.require(condition, f"{label} is the same in having a __del__ or not")
        if id(value) not in self._harmless:
            _refuse_finalisers([value], label)
            self._harmless.add(id(value))

    def dropping_items(self, entry: Outside) -> None:
        """Likewise for any of a container's items."""
        if not entry.may_drop:
            ref, constant = entry.ref, self.script.constant
            items = gc.get_referents(ref.value)
            test = f"{constant(has_finaliser)}({constant(gc.get_referents)}({ref.expr}))"
            meaning = f"the items of {ref.label} are the same in having a __del__ or not"
            self.script.require(test if has_finaliser(items) else f"not {test}", meaning)
            _refuse_finalisers(items, f"an item of {ref.label}")
            entry.may_drop = True


def has_finaliser(values: list[Any]) -> bool:
    kinds = set(map(type, values)) - _WITHOUT_FINALISER
    return any("__del__" in vars(base) for kind in kinds for base in kind.__mro__)


def _refuse_finalisers(values: list[Any], label: str) -> None:
    """Also those of the objects that only these hold, which no guard looks for."""
    while values:
        if has_finaliser(values):
            cause = f"dropping {label} may run a __del__"
            raise Untraceable("lifetime", cause, "drop it outside the function")
        parts = gc.get_referents(*values)
        counts = list(map(sys.getrefcount, parts))  # its owner, `parts` and the call make three
        values = [part for part, count in zip(parts, counts) if count <= 3]
