"""Collectives on Tensors, eager or traced, each of which reaches the other ranks exactly once.

When a check fails, a graph is abandoned and Python runs the same code again. The other ranks know
nothing of that. So a graph notes the outcome of each exchange that it makes, and the second run is
given those in place of new ones.
"""

import contextlib
import functools
import operator
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from stillframe.ir.graph import Node
from stillframe.ir.ops.collective import Exchange, collective
from stillframe.ir.ops.control import results_of
from stillframe.kernels.executable import Executable, GraphFailed
from stillframe.runtime import devices, job
from stillframe.runtime.functions import creation
from stillframe.runtime.modes import Untraceable, grad_mode, recording
from stillframe.runtime.promotion import copy_of
from stillframe.runtime.tensor import Tensor


def rank() -> int:
    """This process's number, from 0 up to `world_size() - 1`."""
    return job.current().rank


def world_size() -> int:
    """The number of processes in the job: 1 without `mpiexec`."""
    return job.current().size


def average(tensor: Tensor) -> Tensor:
    """The mean of a floating Tensor over all ranks, as a new Tensor without a gradient."""
    _require_tensors([tensor])
    if tensor.dtype.kind not in "fc":
        raise TypeError(f"only floating tensors can be averaged, not {tensor.dtype}")
    return _exchange("average", job.Job.average, [tensor])[0]


def average_gradients(params: Sequence[Tensor]) -> None:
    _require_tensors(params)
    params = list({id(param): param for param in params if param.requires_grad}.values())
    if not params:
        return
    with _no_grad():
        # Every rank sends the same layout, whichever gradients it has.
        grads = [param.grad for param in params]
        given = [creation.full_like(p, 0) if g is None else g for p, g in zip(params, grads)]
        flags = params[0]._literal(np.array([grad is not None for grad in grads], np.float32))
        *means, shares = _exchange("average", job.Job.average, [*given, flags])
        for at, (param, grad, mean) in enumerate(zip(params, grads, means)):
            if grad is not None:
                grad._write(mean)
            elif (trace := recording.get()) is not None:
                trace.expect((shares[at] == 0)._value())  # that no other rank has one either
            elif shares[at]:
                param.grad = copy_of(mean)


def broadcast(tensors: Sequence[Tensor], root: int) -> None:
    _require_tensors(tensors)
    root = operator.index(root)
    if not 0 <= root < world_size():
        raise ValueError(f"there is no rank {root} in a job of {world_size()}")
    action = functools.partial(job.Job.broadcast, root=root)
    with _no_grad():
        for tensor, value in zip(tensors, _exchange(f"broadcast from {root}", action, tensors)):
            tensor._write(value)


def _require_tensors(values: Sequence[Any]) -> None:
    for value in values:
        if not isinstance(value, Tensor):
            raise TypeError(f"ranks exchange Tensors, not a {type(value).__name__}")


@contextlib.contextmanager
def _no_grad() -> Iterator[None]:
    mode = grad_mode.set(False)
    try:
        yield
    finally:
        grad_mode.reset(mode)


def _exchange(name: str, action: Callable[..., Any], tensors: Sequence[Tensor]) -> list[Tensor]:
    exchange = Exchange(name, functools.partial(_once, name, action))
    values, trace = [tensor._value() for tensor in tensors], recording.get()
    if trace is None or not values:
        return list(map(Tensor, exchange.run(values))) if values else []
    if len(trace.known.maps) > 1:  # a backward pass runs regions again, or leaves them out
        raise Untraceable(
            "collective",
            "ranks cannot exchange arrays inside a captured branch, a loop or a gradient rule",
            "move the call after it",
        )
    trace.op_count += 1
    return list(map(Tensor, results_of(trace.check(Node(collective, *values, exchange=exchange)))))


class _Outcome(NamedTuple):
    request: tuple[Any, ...]
    results: Sequence[Any] | Exception


class _Journal(threading.local):
    def __init__(self) -> None:
        self.made: list[_Outcome] | None = None  # by the graph that is running
        self.abandoned: list[_Outcome] = []  # by the graph that has just failed
        self.owed: deque[_Outcome] = deque()  # to the code that runs in its place


_journal = _Journal()


def _once(name: str, action: Callable[..., Any], arrays: Sequence[Any]) -> Sequence[Any]:
    request = (name, *((x.dtype, x.shape) for x in arrays))
    if _journal.owed:
        outcome = _journal.owed.popleft()
        if outcome.request != request:
            problem = f"this {name} is not the call that the compiled code made in its place"
            outcome = _Outcome(request, RuntimeError(problem))
    else:
        try:
            results = action(job.current(), [devices.move(x, devices.CPU) for x in arrays])
            moved = [devices.move(y, devices.device_of(x)) for x, y in zip(arrays, results)]
            outcome = _Outcome(request, moved)
        except Exception as error:  # which the other ranks have seen too
            outcome = _Outcome(request, error)
    if _journal.made is not None:
        _journal.made.append(outcome)
    if isinstance(outcome.results, Exception):
        raise outcome.results
    return outcome.results


def journaled(run: Executable) -> Executable:
    """For a graph that communicates. If it fails, what runs instead must do so `replaying`."""

    def noting(*args: Any) -> tuple[Any, ...]:
        made = _journal.made = []
        try:
            return run(*args)
        except GraphFailed:
            _journal.abandoned = made
            raise
        finally:
            _journal.made = None

    return noting


@contextlib.contextmanager
def replaying() -> Iterator[Callable[[], bool]]:
    """Yields a function that says whether some of the failed graph's exchanges are still to come.

    Those that the block never reaches, because it raises first, must not serve a later call.
    """
    owed, older = _journal.owed, len(_journal.owed)
    owed.extendleft(reversed(_journal.abandoned))
    _journal.abandoned = []
    try:
        yield lambda: len(owed) > older
    finally:
        while len(owed) > older:
            owed.popleft()
