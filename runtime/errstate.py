"""Whether `np.errstate` allows compiled code, which can only ignore an error or warn of it."""

import contextvars
from typing import Any

import numpy as np

current: Any = np._core.umath._extobj_contextvar.get  # type: ignore[attr-defined]
DEFAULT = contextvars.Context().run(current)


def is_lenient() -> bool:
    modes = np.geterr()
    return modes["under"] == "ignore" and all(mode in ("ignore", "warn") for mode in modes.values())
