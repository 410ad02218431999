"""Switching the tape off."""

import contextlib
from typing import Self

from stillframe.runtime.modes import is_grad_enabled, set_grad_enabled


class no_grad(contextlib.ContextDecorator):
    """Inside this block, or a function decorated with it, results require no gradient."""

    def __init__(self) -> None:
        self._outer: list[bool] = []

    def __enter__(self) -> None:
        self._outer.append(is_grad_enabled())
        set_grad_enabled(False)

    def __exit__(self, *error: object) -> None:
        set_grad_enabled(self._outer.pop())

    def _recreate_cm(self) -> Self:
        return type(self)()  # a decorated function may run in several threads at once
