"""The one function that Python calls: it allocates, then runs every step of a program."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from stillframe.ir.sizes import Size, Symbol
from stillframe.ir.types import BOOL, INDEX
from stillframe.kernels.cpu import nests
from stillframe.kernels.cpu.builder import BYTE, INT, POINTER, Function, Module, Value
from stillframe.kernels.cpu.callbacks import LibraryCall, report_faults
from stillframe.kernels.cpu.kernel import CHUNK_WORK, Emitter, Kernel, evaluate
from stillframe.kernels.cpu.matmul import Matmul
from stillframe.kernels.cpu.support import ALIGNMENT, data_of, faults, is_null
from stillframe.kernels.loops import (
    Branch,
    Buffer,
    Call,
    Loop,
    Product,
    Program,
    Region,
    Step,
    flatten,
)

_MOST_CHUNKS = 256


class Entry(Function):
    """A METH_FASTCALL function. Its `self` is a tuple of `objects`, so code holds no address."""

    def __init__(self, module: Module, program: Program, writes_inputs: bool) -> None:
        super().__init__(module, POINTER, POINTER, POINTER, INDEX)
        self.program = program
        self.objects: list[object] = []
        self.kernels = {step: _render(module, step) for step in flatten(program.steps)}
        self.pointers: dict[Buffer, Value] = {}
        self.symbols: dict[Symbol, Value] = {}
        self.failed = self.reserve(BYTE, 1)
        self.store(self.const(True, BOOL), self.failed)
        self.scratch = self.reserve(INDEX, self._scratch_words())

        end = self.label()
        self._read_arguments()
        results = self.call("PyTuple_New", POINTER, self.operand(len(program.outputs)))
        self._leave_if(is_null(results), end)
        self._allocate_outputs(results, end)
        arena = self._allocate_arena(end) if program.slots else None
        self.store(self.const(False, BOOL), self.failed)
        with self.when(faults(self) != 0, rare=True):
            faults(self, "feclearexcept")
        self._run_without_gil_if_long()
        if arena is not None:
            self.call("return_arena", None, arena)
        self.begin(end)
        report = self._object(functools.partial(report_faults, not writes_inputs))
        self.leave(self.call("finish", POINTER, results, self.load(self.failed, BOOL), report))

    def _scratch_words(self) -> int:
        needs = [len(region.shape) for region in self.program.outputs]
        for step, rendered in self.kernels.items():
            if rendered is not None:
                needs.append(len(rendered.kernel.arguments))
            elif isinstance(step, Call):
                needs.append(len(step.operands) + len(step.results) + len(self.program.symbols))
        return max([1, *needs])

    def _size(self, size: Size) -> Any:
        return evaluate(size, self.symbols.__getitem__)

    def _object(self, value: object) -> Value:
        self.objects.append(value)
        items = self.offset(self.args[0], tuple.__basicsize__, BYTE)
        return self.load(self.offset(items, len(self.objects) - 1, POINTER), POINTER)

    def _pass(self, values: Sequence[Any]) -> Value:
        for at, value in enumerate(values):
            self.store(self.operand(value), self.offset(self.scratch, at, INDEX))
        return self.scratch

    def _leave_if(self, condition: Value, label: str) -> None:
        with self.when(condition, rare=True):
            self.jump(label)

    # Memory

    def _read_arguments(self) -> None:
        parameters: list[Buffer | Symbol] = [*self.program.inputs, *self.program.symbols]
        for at, each in enumerate(parameters):
            argument = self.load(self.offset(self.args[1], at, POINTER), POINTER)
            if isinstance(each, Buffer):
                self.pointers[each] = data_of(self, argument)
            else:
                self.symbols[each] = self.call("PyLong_AsLongLong", INDEX, argument)
        for buffer, data in self.program.constants.items():
            self.pointers[buffer] = data_of(self, self._object(np.frombuffer(data, np.uint8)))

    def _allocate_outputs(self, results: Value, end: str) -> None:
        for at, region in enumerate(self.program.outputs):
            shape = self._pass([self._size(size) for size in region.shape])
            details = self._object(region.buffer.dtype), self.const(len(region.shape), INT), shape
            data = self.call("new_output", POINTER, results, self.operand(at), *details)
            self._leave_if(is_null(data), end)
            self.pointers[region.buffer] = data

    def _allocate_arena(self, end: str) -> Value:
        self.slot_starts: list[Any] = [0]
        for size in self.program.slots:
            self.slot_starts.append(self.slot_starts[-1] + _aligned(self._size(size)))
        block = self.call("take_arena", POINTER, self.operand(self.slot_starts[-1]))
        self._leave_if(is_null(block), end)
        address = self.convert("ptrtoint", block, INDEX)
        self.arena = self.offset(block, _aligned(address + 8) - address, BYTE)
        return block

    def _pointer(self, buffer: Buffer) -> Value:
        if buffer.memory in self.pointers:
            return self.pointers[buffer.memory]
        return self.offset(self.arena, self.slot_starts[self.program.slot_of[buffer.memory]], BYTE)

    def _start(self, region: Region) -> Value:
        buffer = region.buffer
        return self.offset(self._pointer(buffer), self._size(region.offset), buffer.dtype)

    # Steps

    def _run_without_gil_if_long(self) -> None:
        kernels = [each.kernel for each in self.kernels.values() if each is not None]
        long = self.operand(self._size(sum(k.count * k.work for k in kernels))) > 20 * CHUNK_WORK
        thread = self.variable(self.const(None, POINTER))
        with self.when(long):
            thread.set(self.call("PyEval_SaveThread", POINTER))
        self.stop = self.label()
        self._run(self.program.steps)
        self.begin(self.stop)
        with self.when(long):
            self.call("PyEval_RestoreThread", None, thread.get())

    def _run(self, steps: Sequence[Step]) -> None:
        for step in steps:
            rendered = self.kernels[step]
            if isinstance(step, Branch):
                taken = self.load(self._start(step.operands[0]), BOOL)
                for condition, arm in zip((taken, ~taken), step.arms):
                    with self.when(condition):
                        self._run(arm)
            elif isinstance(step, Call):
                self._call_library(step)
            elif isinstance(rendered, nests.Nest) and rendered.leaves_partials:
                self._fold_in_parts(rendered)
            elif rendered is not None:
                self._launch(rendered.kernel, self._grain(rendered.kernel, _MOST_CHUNKS))
            if step.may_fail():
                self._leave_if(self.load(self.failed, BOOL), self.stop)

    def _grain(self, kernel: Kernel, most_chunks: int) -> Value | None:
        """How many tasks make a chunk. Many small ones are taken as whole vectors."""
        if not kernel.shared:
            return None
        worthwhile = CHUNK_WORK / self.larger(self._size(kernel.work), 1)
        grain = self.larger(worthwhile, self.operand(self._size(kernel.count)) / most_chunks + 1)
        return self.where(grain > 64, _aligned(grain), grain)

    def _launch(self, kernel: Kernel, grain: Value | None, **named: Value) -> None:
        values: dict[Any, Any] = {**self.symbols, **named, "failed": self.failed, "grain": grain}
        arguments = self._pass(
            [
                self._pointer(key) if isinstance(key, Buffer) else values[key]
                for key in kernel.arguments
            ]
        )
        function, count = self.module.define(kernel), self.operand(self._size(kernel.count))
        if grain is None:
            self.call(function.name[1:], None, arguments, self.operand(0), count)
        else:
            self.call("parallel", None, function, arguments, count, grain)

    def _fold_in_parts(self, nest: nests.Nest) -> None:
        fold, ((place, _, _),) = nest.loop.fold, nest.loop.stores
        assert fold is not None
        start = nests.start_of(self, fold, place.dtype)
        partials = self.reserve(INDEX, nests.PARTIALS)
        self.store(self.splat(start, nests.PARTIALS), partials)
        self._launch(nest.kernel, self._grain(nest.kernel, nests.PARTIALS), partials=partials)
        total = nests.combine_lanes(self, fold, self.load(partials, start.dtype, nests.PARTIALS))
        self.store(Emitter(self).cast(total, place.dtype), self._pointer(place.buffer))

    def _call_library(self, step: Call) -> None:
        function = self._object(LibraryCall(step, self.program.symbols))
        starts = [self._start(region) for region in (*step.operands, *step.results)]
        arguments = self._pass([*starts, *self.symbols.values()])
        self.store(self.call("call_back", BOOL, function, arguments), self.failed)


def _render(module: Module, step: Step) -> nests.Nest | Matmul | None:
    if isinstance(step, Loop):
        empty = any(size == 0 for axis, size in enumerate(step.shape) if axis not in step.axes)
        return None if empty else nests.Nest(module, step)
    return Matmul(module, step) if isinstance(step, Product) else None


def _aligned(size: Any) -> Any:
    return (size + ALIGNMENT - 1) & -ALIGNMENT
