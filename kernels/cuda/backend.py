"""The "native" back end on a GPU: Python walks the plan, and waits only to read a condition."""

from __future__ import annotations

import functools
import itertools
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stillframe.ir.graph import Graph
from stillframe.ir.sizes import Symbol, Symbolic, substitute
from stillframe.kernels.cuda.device import Device
from stillframe.kernels.cuda.nests import BLOCK
from stillframe.kernels.cuda.plan import Plan
from stillframe.kernels.executable import GraphFailed, array_form
from stillframe.kernels.loops import (
    Bind,
    Branch,
    Buffer,
    Call,
    Compress,
    Product,
    Region,
    Repeat,
    Step,
)

_ALIGNMENT = 256
_FLAG = np.dtype(np.int32)  # at the start of the arena: whether a check has failed
_MOST_BLOCKS = 1 << 16
_MOST_RECORDINGS = 4  # each holds an arena


class CudaProgram:
    def __init__(self, graph: Graph, device: Device) -> None:
        self.replays = os.environ.get("STILLFRAME_CUDA_GRAPHS", "") not in ("", "0")
        self.device, self.plan = device, Plan(graph, self.replays)
        self.kernels = device.load(self.plan.source, self.plan.names)
        self.constants = {
            buffer: device.constant(data) for buffer, data in self.plan.program.constants.items()
        }
        self.workspace = functools.lru_cache(_MOST_RECORDINGS)(lambda sizes, _: _Run(self, sizes))
        self.lock = threading.Lock()

    def __call__(self, *args: Any) -> tuple[Any, ...]:
        split = len(self.plan.program.inputs)
        arrays, sizes = args[:split], args[split:]
        if not self.replays:
            return _Run(self, sizes)(arrays)
        with self.lock:  # calls on one stream can share memory, since they run in order
            return self.workspace(sizes, self.device.stream())(arrays)


class _Run:
    """The memory for calls with given sizes. A recording stays valid for as long as this does."""

    def __init__(self, compiled: CudaProgram, sizes: Sequence[int]) -> None:
        self.plan, self.device, self.kernels = compiled.plan, compiled.device, compiled.kernels
        program, xp = self.plan.program, self.device.xp
        self.sizes: dict[Symbol, int] = dict(zip(program.symbols, sizes))
        self.memory = {buffer: (array, 0) for buffer, array in compiled.constants.items()}
        scratch = [self.size(each.size) * each.dtype.itemsize for each in self.plan.scratch]
        needs = [_FLAG.itemsize, max(scratch, default=0), *map(self.size, self.plan.slots)]
        rounded = (-(-need // _ALIGNMENT) * _ALIGNMENT for need in needs)
        _, scratch_start, *starts, end = itertools.accumulate(rounded, initial=0)
        self.arena = xp.empty(end, np.uint8)
        self.memory |= dict.fromkeys(self.plan.scratch, (self.arena, scratch_start))
        self.memory |= {b: (self.arena, starts[slot]) for b, slot in self.plan.slot_of.items()}
        self.failed = self.device.view(self.arena, 0, _FLAG, (), ())
        if self.plan.fails:
            self.failed.fill(0)
        self.may_have_failed = False
        self.table = xp.empty(len(self.plan.table), np.int64) if compiled.replays else None
        self.addresses: list[int] = []  # that the table holds
        self.recordings: dict[Step, Callable[[], None]] = {}

    def size(self, size: Any) -> Any:
        return substitute(size, self.sizes)

    def __call__(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        program, xp = self.plan.program, self.device.xp
        early = [region for region in program.outputs if program.is_known(region.shape)]
        arrays = dict(zip(program.inputs, inputs))
        arrays |= {
            each.buffer: xp.empty(self.size(each.shape), each.buffer.dtype) for each in early
        }
        at_rest = self.memory  # which is how recordings know it, though loops move things
        self.memory = at_rest | {buffer: (array, 0) for buffer, array in arrays.items()}
        try:
            if self.table is not None:
                addresses = [self.device.address(arrays[each]) for each in self.plan.table]
                if addresses != self.addresses:
                    self.table.set(np.array(addresses, np.int64))
                    self.addresses = addresses
            self._run(program.steps, may_record=self.table is not None)
            self._check()
            return tuple(
                arrays[r.buffer] if r in early else self._view(r).copy() for r in program.outputs
            )
        finally:
            self.memory = at_rest

    # Memory

    def _view(self, region: Region) -> Any:
        (owner, start), dtype = self.memory[region.buffer.memory], region.buffer.dtype
        shape, strides, offset = self.size((region.shape, region.strides, region.offset))
        if 0 in shape:
            return self.device.xp.empty(shape, dtype)
        strides = tuple(stride * dtype.itemsize for stride in strides)
        return self.device.view(owner, start + offset * dtype.itemsize, dtype, shape, strides)

    def _make_room(self, buffer: Buffer) -> None:
        if self.plan.program.is_known(buffer.size):
            return
        old, _ = self.memory.get(buffer.memory, ((), 0))
        needed = self.size(buffer.size) * buffer.dtype.itemsize + 1
        if len(old) < needed:
            new = self.device.xp.empty(max(needed, 2 * len(old)), np.uint8)
            if len(old):
                new[: len(old)] = old
            self.memory[buffer.memory] = new, 0

    def _argument(self, key: Buffer | Symbol) -> int:
        if isinstance(key, Symbol):
            return int(self.size(Symbolic.of(key)))
        if key in self.plan.table:
            return self.device.address(self.table) + 8 * self.plan.table[key]
        owner, start = self.memory[key]
        return self.device.address(owner) + start

    # Steps

    def _check(self) -> None:
        """Kernels do nothing once a check has failed. Anything else has to ask first."""
        if self.may_have_failed:
            self.may_have_failed = False
            if self.failed.item():
                self.failed.fill(0)
                raise GraphFailed

    def _read(self, region: Region) -> Any:
        self._check()
        return self._view(region).item()

    def _run(self, steps: Sequence[Step], may_record: bool = False) -> None:
        for is_launched, group in itertools.groupby(steps, self.plan.launches.__contains__):
            run = list(group)
            if not is_launched:
                for step in run:
                    self._direct(step)
                    # A loop or a size from the data can move what a recording would point at.
                    may_record &= not isinstance(step, Repeat | Bind | Branch)
                continue
            self.may_have_failed |= any(map(self.plan.fails.__contains__, run))
            if not may_record:
                self._launch(run)
                continue
            if run[0] not in self.recordings:
                self.recordings[run[0]] = self.device.record(functools.partial(self._launch, run))
            self.recordings[run[0]]()

    def _launch(self, steps: Sequence[Step]) -> None:
        for step in steps:
            for buffer in self.plan.growing[step]:
                self._make_room(buffer)
            for kernel, arguments, tasks, per_block in self.plan.launches[step]:
                blocks = min(-(-self.size(tasks) // per_block), _MOST_BLOCKS)
                if blocks:
                    values = [self.device.address(self.arena), *map(self._argument, arguments)]
                    self.kernels[kernel](blocks, BLOCK, values)

    def _direct(self, step: Step) -> None:
        xp = self.device.xp
        if isinstance(step, Branch):
            self._run(step.blocks[0 if self._read(step.operands[0]) else 1])
        elif isinstance(step, Repeat):
            self._repeat(step)
        elif isinstance(step, Bind):
            self.sizes[step.symbol] = self._read(step.operands[0])
        elif isinstance(step, Product | Compress | Call):
            if not isinstance(step, Product) or step.writes()[0].memory in self.plan.program.inputs:
                self._check()
            for buffer in step.writes():
                self._make_room(buffer)
            operands, results = ([*map(self._view, each)] for each in (step.operands, step.results))
            if isinstance(step, Product):
                self.device.multiply(*operands, *results)
            elif isinstance(step, Compress):
                found = xp.flatnonzero(*operands)
                results[0][: len(found)] = found
                results[1].fill(len(found))
            else:
                array_form(step.node, xp, self.sizes)(*operands, *results)

    def _repeat(self, step: Repeat) -> None:
        done = 0
        for done in (
            itertools.count(1) if step.count is None else range(1, self.size(step.count) + 1)
        ):
            self.sizes[step.index] = done - 1
            self._run(step.blocks[0])
            self.memory |= {target: self.memory[source] for target, source in step.exchanges()}
            if step.again is not None and not self._read(step.again):
                break
        self.sizes[step.passes] = done
