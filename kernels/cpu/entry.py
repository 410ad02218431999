"""The one function that Python calls: it allocates, then runs every step of a program."""

import functools
from collections.abc import Sequence
from typing import Any

from stillframe.ir.sizes import Symbol, product
from stillframe.ir.types import BOOL
from stillframe.kernels.cpu import nests
from stillframe.kernels.cpu.bands import Banded
from stillframe.kernels.cpu.builder import INT, POINTER, Module, Value, aligned
from stillframe.kernels.cpu.callbacks import LibraryCall, report_faults
from stillframe.kernels.cpu.compress import Search
from stillframe.kernels.cpu.kernel import CHUNK_WORK, Emitter, Kernel
from stillframe.kernels.cpu.matmul import Matmul
from stillframe.kernels.cpu.support import faults, is_null
from stillframe.kernels.cpu.workspace import Workspace
from stillframe.kernels.loops import (
    Bands,
    Bind,
    Branch,
    Buffer,
    Call,
    Compress,
    Loop,
    Product,
    Program,
    Region,
    Repeat,
    Step,
    flatten,
    memory_of,
)

_PATIENCE = 2000 * CHUNK_WORK  # the work between two looks for Ctrl-C: some 20 ms
_CACHED, _CROSSING_WORK = 1 << 20, 32  # bytes in a core's own cache; the cost of moving each
_STEP_WORK = 100  # what any step in a loop is taken to cost


class Entry(Workspace):
    def __init__(self, module: Module, program: Program, writes_inputs: bool) -> None:
        super().__init__(module, program)
        self.kernels = {
            step: _render(module, step) for step in dict.fromkeys(flatten(program.steps))
        }
        self.on_one_core = {
            buffer
            for step in self.kernels
            if isinstance(step, Call | Compress) or (isinstance(step, Loop) and step.ordered)
            for buffer in memory_of(step)
        }
        self.patience = self.variable(self.operand(_PATIENCE))
        self.store(self.const(True, BOOL), self.failed)
        end = self.label()
        self.results = self.call("PyTuple_New", POINTER, self.operand(len(program.outputs)))
        self._leave_if(is_null(self.results), end)
        late = [region for region in program.outputs if not program.is_known(region.shape)]
        for region in program.outputs:
            if region not in late:
                self.pointers[region.buffer] = self._new_output(region, end)
        scratch = max((each.kernel.scratch for each in self.kernels.values() if each), default=0)
        if program.slots or scratch:
            arena = self.call("take_arena", POINTER, self.arena_size(scratch))
            self._leave_if(is_null(arena), end)
            self.use_arena(arena)
        self.store(self.const(False, BOOL), self.failed)
        with self.when(faults(self) != 0, rare=True):
            faults(self, "feclearexcept")
        self._run_without_gil_if_long()
        if late:
            self._copy_out(late)
        if program.slots or scratch:
            self.call("return_arena", None, arena)
        self.free_heap()
        self.begin(end)
        report = self.object(functools.partial(report_faults, not writes_inputs))
        failed = self.load(self.failed, BOOL)
        self.leave(self.call("finish", POINTER, self.results, failed, report))

    def _leave_if(self, condition: Value, label: str) -> None:
        with self.when(condition, rare=True):
            self.jump(label)

    def _new_output(self, region: Region, otherwise: str) -> Value:
        position = self.operand(self.program.outputs.index(region))
        shape = self.words([self.size(size) for size in region.shape])
        details = self.object(region.buffer.dtype), self.const(len(region.shape), INT), shape
        data = self.call("new_output", POINTER, self.results, position, *details)
        self._leave_if(is_null(data), otherwise)
        return data

    def _copy_out(self, outputs: Sequence[Region]) -> None:
        """An output whose size the data decided can be made only now."""
        done = self.label()
        self._leave_if(self.load(self.failed, BOOL), done)
        self.store(self.const(True, BOOL), self.failed)
        for region in outputs:
            size = self.operand(self.size(product(region.shape) * region.buffer.dtype.itemsize))
            self.call("memcpy", POINTER, self._new_output(region, done), self.start(region), size)
        self.store(self.const(False, BOOL), self.failed)
        self.begin(done)

    # Steps

    def _run_without_gil_if_long(self) -> None:
        kernels = [each.kernel for each in self.kernels.values() if each is not None]
        work = sum(kernel.total for kernel in kernels)
        open_ended = any(isinstance(step, Repeat) for step in self.kernels)
        if open_ended or not self.program.is_known(work):
            work = _PATIENCE
        long = self.operand(self.size(work)) > 20 * CHUNK_WORK
        thread = self.variable(self.const(None, POINTER))
        with self.when(long):
            thread.set(self.call("PyEval_SaveThread", POINTER))
        self._run(self.program.steps)
        self.begin(self.stop)
        with self.when(long):
            self.call("PyEval_RestoreThread", None, thread.get())

    def _run(self, steps: Sequence[Step]) -> None:
        for step in steps:
            rendered = self.kernels[step]
            for buffer in () if isinstance(step, Branch | Repeat) else step.writes():
                self.make_room(buffer)
            if isinstance(step, Branch):
                taken = self.element(step.operands[0])
                for condition, arm in zip((taken, ~taken), step.blocks):
                    with self.when(condition):
                        self._run(arm)
            elif isinstance(step, Repeat):
                self._repeat(step)
            elif isinstance(step, Bind):
                self.symbol(step.symbol).set(self.element(step.operands[0]))
            elif isinstance(step, Call):
                self._call_library(step)
            elif isinstance(step, Loop) and nests.is_scalar(step):
                nests.run_scalar(self, step)
            elif isinstance(rendered, nests.Nest) and rendered.leaves_partials:
                self._fold_in_parts(rendered)
            elif rendered is not None:
                self._launch(
                    rendered.kernel, self._grain(rendered.kernel, rendered.kernel.most_chunks)
                )
            if rendered is not None and step.may_fail():
                self._leave_if(self.load(self.failed, BOOL), self.stop)

    def _repeat(self, step: Repeat) -> None:
        (body,), index, passes = step.blocks, self.symbol(step.index), self.symbol(step.passes)
        count = None if step.count is None else self.size(step.count)
        passes.set(0)
        with self.repeat() as done:
            if count is not None:
                with self.when(passes.get() >= count):
                    self.jump(done)
            index.set(passes.get())
            self._run(body)
            self.exchange(step.exchanges())
            passes.set(index.get() + 1)
            if step.again is not None:
                with self.when(~self.element(step.again)):
                    self.jump(done)
            self.patience.set(self.patience.get() - _STEP_WORK * (1 + len(body)))
            with self.when(self.patience.get() < 0, rare=True):
                self.patience.set(_PATIENCE)
                self.fail_if(self.call("interrupted", BOOL))

    def _grain(self, kernel: Kernel, most_chunks: int) -> Value | None:
        """How many tasks make a chunk. Many small ones are taken as whole vectors."""
        if not kernel.shared:
            return None
        worthwhile = CHUNK_WORK / self.larger(self.size(kernel.work), 1)
        grain = self.larger(worthwhile, self.operand(self.size(kernel.count)) / most_chunks + 1)
        grain = self.where(grain > 64, aligned(grain), grain)
        # Memory that one core has just used, or will use next, is slow to reach from another.
        held = self.on_one_core.intersection(kernel.arguments)
        if crossing := [b.size * b.dtype.itemsize for b in held if self.program.is_known(b.size)]:
            size, work = (self.operand(self.size(x)) for x in (sum(crossing), kernel.total))
            stays = (size <= _CACHED) & (work < size * _CROSSING_WORK)
            grain = self.where(stays, self.larger(self.size(kernel.count), 1), grain)
        return self.operand((grain + kernel.multiple - 1) & -kernel.multiple)

    def _launch(self, kernel: Kernel, grain: Value | None, **named: Value) -> None:
        values: dict[Any, Any] = {**named, "failed": self.failed, "grain": grain}

        def argument(key: Any) -> Any:
            if isinstance(key, Buffer):
                return self.pointer(key)
            return self.value_of(key) if isinstance(key, Symbol) else values[key]

        arguments = self.words([argument(key) for key in kernel.arguments])
        function, count = self.module.define(kernel), self.operand(self.size(kernel.count))
        if grain is None:
            self.call(function.name[1:], None, arguments, self.operand(0), count, self.arena)
        else:
            self.call("parallel", None, function, arguments, count, grain, self.arena)
        self.patience.set(self.patience.get() - self.size(kernel.total))

    def _fold_in_parts(self, nest: nests.Nest) -> None:
        fold, ((place, _, _),) = nest.loop.fold, nest.loop.stores
        assert fold is not None
        start = nest.start(self, place.dtype)
        partials = self.reserve(start.dtype, nests.PARTIALS)
        self.store(self.splat(start, nests.PARTIALS), partials)
        self._launch(nest.kernel, self._grain(nest.kernel, nests.PARTIALS), partials=partials)
        total = nests.combine_lanes(self, fold, self.load(partials, start.dtype, nests.PARTIALS))
        self.store(Emitter(self).cast(total, place.dtype), self.pointer(place.buffer))

    def _call_library(self, step: Call) -> None:
        function = LibraryCall(step)
        starts = [self.start(region) for region in (*step.operands, *step.results)]
        arguments = self.words([*starts, *map(self.value_of, function.symbols)])
        self.fail_if(self.call("call_back", BOOL, self.object(function), arguments))


def _render(module: Module, step: Step) -> nests.Nest | Banded | Matmul | Search | None:
    if isinstance(step, Bands):
        return Banded(module, step)
    if isinstance(step, Loop):
        empty = any(size == 0 for axis, size in enumerate(step.shape) if axis not in step.axes)
        return None if empty or nests.is_scalar(step) else nests.Nest(module, step)
    if isinstance(step, Compress):
        return Search(module, step)
    return Matmul(module, step) if isinstance(step, Product) else None
