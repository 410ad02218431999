"""Native code that reads a clock around each of its steps."""

import contextlib
import sys
from collections.abc import Iterator, Sequence

import numpy as np

from stillframe.ir.types import INDEX
from stillframe.kernels.cpu import backend
from stillframe.kernels.cpu.builder import INT, Module, Value
from stillframe.kernels.cpu.entry import Entry
from stillframe.kernels.cpu.support import data_of
from stillframe.kernels.loops import (
    Apply,
    Bands,
    Barrier,
    Branch,
    Call,
    Loop,
    Product,
    Program,
    Repeat,
    Step,
    flatten,
)


class TimedEntry(Entry):
    """`totals` has a row for each of `timed`: its nanoseconds so far, and its number of runs."""

    def __init__(self, module: Module, program: Program, writes_inputs: bool) -> None:
        steps = (s for s in flatten(program.steps) if not isinstance(s, Barrier | Branch | Repeat))
        self.timed: dict[Step, int] = {step: row for row, step in enumerate(steps)}
        self.totals = np.zeros((len(self.timed), 2), np.int64)
        super().__init__(module, program, writes_inputs)

    def _run(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if step not in self.timed:
                super()._run([step])
                continue
            start = self._now()
            super()._run([step])
            elapsed, totals = self._now() - start, data_of(self, self.object(self.totals))
            for column, amount in enumerate((elapsed, self.operand(1))):
                address = self.offset(totals, 2 * self.timed[step] + column, INDEX)
                self.store(self.load(address, INDEX) + amount, address)

    def _now(self) -> Value:
        """`time.perf_counter_ns`, in the form that needs no GIL."""
        if sys.version_info >= (3, 13):
            place = self.reserve(INDEX, 1, align=8)
            self.call("PyTime_PerfCounterRaw", INT, place)
            return self.load(place, INDEX)
        else:
            return self.call("_PyTime_GetPerfCounter", INDEX)


@contextlib.contextmanager
def timing() -> Iterator[list[TimedEntry]]:
    """The graphs that are compiled in this block time themselves, and are listed."""
    entries: list[TimedEntry] = []

    def make(module: Module, program: Program, writes_inputs: bool) -> Entry:
        entries.append(TimedEntry(module, program, writes_inputs))
        return entries[-1]

    token = backend.make_entry.set(make)
    try:
        yield entries
    finally:
        backend.make_entry.reset(token)


def describe(step: Step) -> str:
    if isinstance(step, Bands):
        return f"bands of {', '.join(map(describe, step.steps))}"
    if isinstance(step, Loop):
        kind = step.fold.name if step.fold else "loop"
        return f"{kind} {_bracketed(step.shape)}"
    if isinstance(step, Product):
        (*batch, rows, _), right = step.results[0].shape, step.operands[1].shape
        return f"{_bracketed((*batch, rows, right[-2]))} @ {_bracketed(right)}"
    if isinstance(step, Call):
        attrs = step.node.attrs
        return f"call {attrs.get('function') or attrs.get('exchange') or step.node.op}"
    return type(step).__name__.lower()


def origins(step: Step) -> set[tuple[str, int, str]]:
    """The user's lines whose work the step does."""
    if isinstance(step, Bands):
        return {origin for each in step.steps for origin in origins(each)}
    if isinstance(step, Call):
        found = {step.node.origin}
    elif isinstance(step, Loop):
        found = {expr.origin for expr in step.expressions() if isinstance(expr, Apply)}
        found |= {store.place.buffer.origin for store in step.stores}
        if found == {None}:  # a copy, which is put down to what it copies
            found = {load.buffer.origin for load in step.loads()}
    else:
        found = {buffer.origin for buffer in step.writes()}
    return {origin for origin in found if origin is not None}


def _bracketed(shape: Sequence[object]) -> str:
    return f"[{', '.join(map(str, shape))}]"
