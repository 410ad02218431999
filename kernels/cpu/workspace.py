"""The state of one native call: where each buffer is, and the value of each symbol."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stillframe.ir.sizes import Size, Symbol, evaluate
from stillframe.ir.types import BOOL, INDEX
from stillframe.kernels.cpu.builder import (
    BYTE,
    POINTER,
    Function,
    Module,
    Operand,
    Value,
    Variable,
    aligned,
)
from stillframe.kernels.cpu.support import data_of
from stillframe.kernels.loops import Buffer, Program, Region

_MOST_BYTES = 2.0**60


class Workspace(Function):
    """A METH_FASTCALL function. Its `self` is a tuple of `objects`, so code holds no address."""

    def __init__(self, module: Module, program: Program) -> None:
        super().__init__(module, POINTER, POINTER, POINTER, INDEX)
        self.program = program
        self.objects: list[object] = []
        self.pointers: dict[Buffer, Value] = {}
        self.roaming: dict[Buffer, Variable] = {}
        self.heap: dict[Buffer, Value] = {}  # the address of a pointer and a capacity
        self.symbols: dict[Symbol, Variable] = {}
        self._words: dict[int, Value] = {}
        self.arena = self.const(None, POINTER)
        self.failed = self.reserve(BYTE, 1)
        self.stop = self.label()  # where a call that fails goes on
        parameters: list[Buffer | Symbol] = [*program.inputs, *program.symbols]
        for at, each in enumerate(parameters):
            argument = self.load(self.offset(self.args[1], at, POINTER), POINTER)
            if isinstance(each, Symbol):
                self.symbol(each).set(self.call("PyLong_AsLongLong", INDEX, argument))
            else:
                self.pointers[each] = data_of(self, argument)
        for buffer, data in program.constants.items():
            self.pointers[buffer] = data_of(self, self.object(np.frombuffer(data, np.uint8)))

    def object(self, value: Any) -> Value:
        self.objects.append(value)
        items = self.offset(self.args[0], tuple.__basicsize__, BYTE)
        return self.load(self.offset(items, len(self.objects) - 1, POINTER), POINTER)

    def words(self, values: Sequence[Operand]) -> Value:
        """The address of an array of pointers and sizes, which lasts until the next is made."""
        size = 1 << len(values).bit_length()
        if size not in self._words:
            self._words[size] = self.reserve(INDEX, size)
        for at, value in enumerate(values):
            self.store(self.operand(value), self.offset(self._words[size], at, INDEX))
        return self._words[size]

    def fail(self) -> None:
        self.store(self.const(True, BOOL), self.failed)
        self.jump(self.stop)

    def fail_if(self, condition: Value) -> None:
        with self.when(condition, rare=True):
            self.fail()

    # Sizes

    def symbol(self, symbol: Symbol) -> Variable:
        if symbol not in self.symbols:
            with self.at_entry():
                self.symbols[symbol] = self.variable(self.operand(0))
        return self.symbols[symbol]

    def size(self, size: Size) -> Any:
        return evaluate(size, self.value_of)

    def value_of(self, symbol: Symbol) -> Value:
        if symbol.formula is None:
            return self.symbols[symbol].get()  # an error, if nothing has given it a value
        function, *operands = symbol.formula
        a, b = (self.operand(self.size(each)) for each in operands)
        if function == "floordiv":
            return self.where(a % b < 0, a / b - 1, a / b)
        if function == "wrap":
            return self.where(a < 0, a + b, a)
        return self.smaller(a, b) if function == "min" else self.larger(a, b)

    # Memory

    def arena_size(self, scratch: int) -> Value:
        """The arena starts with the calling thread's scratch."""
        self.slot_starts: list[Any] = [scratch]
        for size in self.program.slots:
            self.slot_starts.append(self.slot_starts[-1] + aligned(self.size(size)))
        return self.operand(self.slot_starts[-1])

    def use_arena(self, block: Value) -> None:
        self.arena = self.aligned_within(self.offset(block, 1, INDEX))
        for buffer in self.program.slot_of:
            if buffer.roams:
                self.roaming[buffer] = self.variable(self._slot(buffer))

    def _slot(self, buffer: Buffer) -> Value:
        return self.offset(self.arena, self.slot_starts[self.program.slot_of[buffer]], BYTE)

    def pointer(self, buffer: Buffer) -> Value:
        buffer = buffer.memory
        if buffer in self.roaming:
            return self.roaming[buffer].get()
        if buffer in self.program.slot_of:
            return self._slot(buffer)
        if buffer not in self.pointers and buffer.size == 1:  # LLVM keeps most in registers
            self.pointers[buffer] = self.reserve(buffer.dtype, 1, align=16)
        if buffer in self.pointers:
            return self.pointers[buffer]
        return self.load(self._block(buffer), POINTER)

    def address(self, buffer: Buffer, position: Operand) -> Value:
        return self.offset(self.pointer(buffer), position, buffer.dtype)

    def start(self, region: Region) -> Value:
        return self.address(region.buffer, self.size(region.offset))

    def element(self, region: Region) -> Value:
        return self.load(self.start(region), region.buffer.dtype)

    def _block(self, buffer: Buffer) -> Value:
        if buffer not in self.heap:
            with self.at_entry():
                self.heap[buffer] = self.reserve(INDEX, 2)
                self.store(self.splat(self.operand(0), 2), self.heap[buffer])
        return self.heap[buffer]

    def make_room(self, buffer: Buffer) -> None:
        """Before a write to a buffer whose size was not known when the call began."""
        if self.program.is_known(buffer.size):
            return
        size, block = buffer.size * buffer.dtype.itemsize, self._block(buffer.memory)
        roughly = evaluate(
            size, lambda s: self.convert("sitofp", self.value_of(s), np.dtype(float))
        )
        self.fail_if(roughly > _MOST_BYTES)
        needed = self.size(size) + 1
        with self.when(needed > self.load(self.offset(block, 1, INDEX), INDEX), rare=True):
            self.fail_if(~self.call("grow", BOOL, block, needed))

    def free_heap(self) -> None:
        for block in self.heap.values():
            self.call("PyMem_RawFree", None, self.load(block, POINTER))

    def exchange(self, pairs: Sequence[tuple[Buffer, Buffer]]) -> None:
        for target, pointer in [(target, self.pointer(source)) for target, source in pairs]:
            self.roaming[target].set(pointer)
