"""Compiled code can only ignore a floating-point error, or warn of it once it has finished."""

import contextvars
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from stillframe.kernels.executable import Executable, GraphFailed

current: Any = np._core.umath._extobj_contextvar.get  # type: ignore[attr-defined]
DEFAULT = contextvars.Context().run(current)


def is_lenient() -> bool:
    modes = np.geterr()
    return modes["under"] == "ignore" and all(mode in ("ignore", "warn") for mode in modes.values())


_known: tuple[Any, bool] = None, False  # the filters that were looked at last, and the answer


def warnings_raise() -> bool:
    """Whether a filter may turn such a warning into an exception."""
    global _known
    filters, answer = _known
    if warnings.filters != filters:
        filters = list(warnings.filters)
        answer = any(f[0] == "error" and issubclass(RuntimeWarning, f[2]) for f in filters)
        _known = filters, answer
    return answer


def undoing(run: Executable, written: Sequence[int]) -> Executable:
    """If a warning raises, this puts back the arguments at `written`, and leaves it to Python."""

    def careful(*args: Any) -> tuple[Any, ...]:
        copies = {at: args[at].copy() for at in written}
        try:
            return run(*args)
        except RuntimeWarning as error:
            for at, copy in copies.items():
                args[at][...] = copy
            raise GraphFailed from error

    return careful
