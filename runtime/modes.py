"""The context that ops run in: whether gradients are tracked, and whether a trace is open."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

from stillframe.ir.graph import Node


class Untraceable(Exception):
    """This operation needs real values. The tracer answers with a graph break.

    `at` names an earlier step of the trace to break at instead of the current one.
    """

    def __init__(self, kind: str, cause: str, remedy: str = "", at: int | None = None) -> None:
        super().__init__(cause)
        self.kind, self.cause, self.remedy, self.at = kind, cause, remedy, at


class Recording:
    """What the runtime tells an open trace, and asks of it. The tracer fills in the hooks."""

    def __init__(self) -> None:
        self.checks: list[Node] = []
        self.device: str | None = None
        self.op_count = 0
        self.forks: list[Any] = []  # the captured branches that are open, outermost first
        self.first_branch: int | None = None  # the trace step of the first of all of them
        self.restored: set[Any] = set()  # the storages that backward passes have read

    def use_device(self, device: str) -> None:
        if self.device not in (None, device):
            raise Untraceable("devices", f"one graph cannot span {self.device} and {device}")
        self.device = device

    def before_write(self, array: Any) -> None:
        """An array's elements are about to change."""

    def before_change(self, tensor: Any) -> None:
        """A Tensor's `grad` or `requires_grad` is about to change."""

    def read_grad(self, tensor: Any) -> Any:
        """The `grad` that an input had when the trace began."""
        raise NotImplementedError

    def blank(self) -> Any:
        """A plain array, for NumPy functions that were given none, to make results like."""
        raise NotImplementedError


recording: ContextVar[Recording | None] = ContextVar("recording", default=None)
grad_mode: ContextVar[bool] = ContextVar("grad_mode", default=True)


def open_recording() -> Recording:
    current = recording.get()
    if current is None:
        raise RuntimeError("a traced array was used after its trace had ended")
    return current


def is_grad_enabled() -> bool:
    """Whether operations on Tensors are being put on the tape."""
    return grad_mode.get()


def set_grad_enabled(enabled: bool) -> None:
    grad_mode.set(enabled)
