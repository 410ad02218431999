"""The context that ops run in: whether gradients are tracked, and whether a trace is open."""

from __future__ import annotations

import contextlib
from collections import ChainMap
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np

from stillframe.ir.graph import Node
from stillframe.ir.ops.control import bind, require
from stillframe.ir.ops.elementwise import BY_UFUNC
from stillframe.ir.ops.sources import size_value
from stillframe.ir.sizes import Size, Symbol, Symbolic, local


class Untraceable(Exception):
    """This operation needs real values. The tracer answers with a graph break.

    `at` names an earlier step of the trace to break at instead of the current one.
    """

    def __init__(self, kind: str, cause: str, remedy: str = "", at: int | None = None) -> None:
        super().__init__(cause)
        self.kind, self.cause, self.remedy, self.at = kind, cause, remedy, at
        self.frames: list[Any] = []  # where it was raised, once the tracer has backed out of there


class Recording:
    """What the runtime tells an open trace, and asks of it. The tracer fills in the hooks."""

    def __init__(self) -> None:
        self.checks: list[Node] = []
        self.device: str | None = None
        self.op_count = 0
        self.forks: list[Any] = []  # the captured branches and loops now open, outermost first
        self.loops: list[Any] = []  # the loops among them
        self.has_taped_loop = False
        self.has_free_steps = True  # whether a slice's step may be a symbol
        self.known: ChainMap[Any, Any] = ChainMap()  # what need not be computed again
        self.first_branch: int | None = None  # the trace step of the first of all of them
        self.restored: set[Any] = set()  # the storages that backward passes have read

    @property
    def step(self) -> int | None:
        """Where the trace is, as the `at` of a later `Untraceable`."""
        return None

    def use_device(self, device: str) -> None:
        if self.device not in (None, device):
            raise Untraceable("devices", f"one graph cannot span {self.device} and {device}")
        self.device = device

    @contextlib.contextmanager
    def region(self, checks: list[Node] | None = None) -> Iterator[list[Node]]:
        """What is checked or bound in this block holds only there. Yields its checks."""
        outer = self.checks, self.known
        self.checks, self.known = [] if checks is None else checks, self.known.new_child()
        try:
            yield self.checks
        finally:
            self.checks, self.known = outer

    def is_innermost(self, fork: Any) -> bool:
        """Whether no loop is open inside this branch or loop.

        Within one that is, arrays hold placeholders. It reports its writes when it closes.
        """
        return not self.loops or self.forks.index(fork) >= self.forks.index(self.loops[-1])

    def check(self, node: Node) -> Node:
        if node.may_fail:
            self.checks.append(node)
        return node

    def expect(self, condition: Node) -> None:
        """Go on as if it were true. A call in which it is not runs in Python."""
        self.check(Node(require, condition))

    def bind(self, value: Node, low: Size | None = None, high: Size | None = None) -> Symbolic:
        """An int64 as a size."""
        if value not in self.known:
            self.known[value] = local(low, high)
            self.check(Node(bind, value, symbol=self.known[value]))
        size: Symbolic = self.known[value]
        return size

    def before_write(self, array: Any) -> None:
        """An array's elements are about to change."""

    def before_change(self, tensor: Any) -> None:
        """A Tensor's `grad` or `requires_grad` is about to change."""

    def forget_grad(self, tensor: Any) -> None:
        """The `grad` that an input had when the trace began is replaced, unread."""

    def read_grad(self, tensor: Any) -> Any:
        """The `grad` that an input had when the trace began."""
        raise NotImplementedError

    def read_recompute(self, tensor: Any) -> None:
        """A Tensor's `recompute` is about to be read."""

    def blank(self) -> Any:
        """A plain array, for NumPy functions that were given none, to make results like."""
        raise NotImplementedError


recording: ContextVar[Recording | None] = ContextVar("recording", default=None)
grad_mode: ContextVar[bool] = ContextVar("grad_mode", default=True)
recompute_mode: ContextVar[bool] = ContextVar("recompute_mode", default=False)
MODES = grad_mode, recompute_mode
_block = 0


def open_recording() -> Recording:
    current = recording.get()
    if current is None:
        raise RuntimeError("a traced array was used after its trace had ended")
    return current


def _expect_size(size: Size, relation: str) -> None:
    trace = recording.get()
    if trace is not None and (size, relation) not in trace.known:
        trace.known[size, relation] = True
        operands = (Node(size_value, size=each) for each in (size, 0))
        trace.expect(Node(BY_UFUNC[getattr(np, relation)], *operands))


Symbol.expect = staticmethod(_expect_size)


def is_grad_enabled() -> bool:
    """Whether operations on Tensors are being put on the tape."""
    return grad_mode.get()


def set_grad_enabled(enabled: bool) -> None:
    grad_mode.set(enabled)


def is_recomputing() -> bool:
    return recompute_mode.get()


def set_recomputing(flag: bool) -> None:
    global _block
    _block += not recompute_mode.get()
    recompute_mode.set(flag)


def recompute_block() -> int:
    """Differs between one `with recompute()` and the next. It affects only what is cached."""
    return _block


def current_modes() -> list[bool]:
    return [mode.get() for mode in MODES]
