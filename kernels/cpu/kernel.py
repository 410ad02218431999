"""A function that does one step's work on a range of its outermost loop."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from stillframe.ir.scalar import Fault
from stillframe.ir.sizes import Size, Symbol, evaluate, example, is_local
from stillframe.ir.types import BOOL, INDEX, DType
from stillframe.kernels.cpu import mathlib
from stillframe.kernels.cpu.builder import (
    BYTE,
    FLOATS,
    INT,
    POINTER,
    Function,
    Module,
    Operand,
    Value,
    aligned,
)
from stillframe.kernels.cpu.pairs import PART_OF, Pair
from stillframe.kernels.cpu.target import FAULT_BITS
from stillframe.kernels.cpu.threads import SCRATCH_BYTES
from stillframe.kernels.loops import Buffer

# Work is counted in operations on one element. A core does about this much in ten microseconds,
# which is also roughly what waking another one costs.
CHUNK_WORK = 400_000
SHARED_WORK = 3 * CHUNK_WORK

# What the entry function passes: memory, a size, or one of its own values by name.
Argument: TypeAlias = Buffer | Symbol | str


class Kernel(Function):
    """`kernel(arguments, begin, end, scratch)` does `begin:end` of `count` tasks of `work` each."""

    def __init__(self, module: Module, count: Size, work: Size, in_parts: bool = False) -> None:
        """With `in_parts`, it takes a range of its tasks however little work it has."""
        super().__init__(module, None, POINTER, INDEX, INDEX, POINTER)
        self.count, self.work = count, work
        self.arguments: dict[Argument, Value] = {}
        self.multiple = 1  # of tasks, that a chunk should be
        self.most_chunks = 256
        self.scratch = 0  # bytes
        self.total = total = count * work
        # A size that a caller passes may be of any magnitude next time.
        unknown = not isinstance(total, int) and not is_local(total)
        self.shared = in_parts or (count != 1 and (unknown or example(total) >= SHARED_WORK))

    @property
    def bounds(self) -> tuple[Any, Any]:
        return (self.args[1], self.args[2]) if self.shared else (0, self.size(self.count))

    def argument(self, key: Argument, dtype: DType = POINTER) -> Value:
        if key not in self.arguments:
            with self.at_entry():
                slot = self.offset(self.args[0], len(self.arguments), INDEX)
                self.arguments[key] = self.load(slot, dtype)
        return self.arguments[key]

    def private(self, dtype: DType, count: int) -> Value:
        """Memory of the running thread's own. Its stack may be too small for this."""
        start = self.scratch
        self.scratch = aligned(start + count * dtype.itemsize)
        assert self.scratch <= SCRATCH_BYTES
        with self.at_entry():
            return self.offset(self.args[3], start, BYTE)

    def size(self, size: Size) -> Any:
        return evaluate(size, lambda symbol: self.argument(symbol, INDEX))

    def address(self, buffer: Buffer, position: Operand) -> Value:
        return self.offset(self.argument(buffer.memory), position, buffer.dtype)

    def fail(self) -> None:
        self.store(self.const(True, BOOL), self.argument("failed"))


class Emitter(NamedTuple):
    """The `k` of the ops' scalar forms."""

    code: Any  # a Kernel or the entry function, for the forms that use sizes or fail

    def const(self, value: Any, dtype: DType) -> Any:
        return self.code.const(value, dtype)

    def size(self, size: Size) -> Any:
        return self.code.operand(self.code.size(size))

    def where(self, condition: Value, x: Value, y: Value) -> Any:
        return self.code.where(condition, x, y)

    def complex(self, real: Value, imag: Value) -> Any:
        return Pair(real, imag)

    def call(self, function: str, *args: Value) -> Value:
        return mathlib.apply(self.code, function, *args)

    def warn(self, fault: Fault, condition: Value) -> None:
        with self.code.when(self.code.any(condition), rare=True):
            self.code.call("feraiseexcept", INT, self.code.const(FAULT_BITS[fault], INT))

    def fail(self, condition: Value) -> None:
        with self.code.when(self.code.any(condition), rare=True):
            self.code.fail()

    def cast(self, x: Value, dtype: DType) -> Any:
        code, signed = self.code, x.dtype.kind == "i"
        if x.dtype == dtype:
            return x
        if dtype == BOOL:
            return x != 0
        if dtype in PART_OF and isinstance(x, Pair):
            return Pair.each(lambda part: self.cast(part, PART_OF[dtype]), x)
        if dtype in PART_OF:
            return Pair(self.cast(x, PART_OF[dtype]), self.const(0, PART_OF[dtype]))
        if dtype in FLOATS and x.dtype in FLOATS:
            return code.convert("fpext" if dtype.itemsize == 8 else "fptrunc", x, dtype)
        if dtype in FLOATS:
            return code.convert("sitofp" if signed else "uitofp", x, dtype)
        if x.dtype in FLOATS:
            return self._truncate(x, dtype)
        if x.dtype == BOOL or x.dtype.itemsize < dtype.itemsize:
            return code.convert("sext" if signed else "zext", x, dtype)
        return code.convert("trunc" if x.dtype.itemsize > dtype.itemsize else "bitcast", x, dtype)

    def _truncate(self, x: Value, dtype: DType) -> Any:
        """As compiled C does it: through a signed integer that is wide enough, then wrapping."""

        def convert(how: str, value: Value, to: DType) -> Any:
            result = self.code.convert(how, value, to)  # poison, to LLVM, if it is out of range
            return self.code.value(f"freeze {result}", to, result.lanes)

        if dtype == np.uint64:
            big = x >= 2.0**63
            low = convert(
                "fptosi", x - self.code.where(big, self.const(2.0**63, x.dtype), 0), dtype
            )
            return self.code.where(big, low ^ self.const(2**63, dtype), low)
        wide = INT if dtype.itemsize < 4 or dtype == INT else INDEX
        return self.cast(convert("fptosi", x, wide), dtype)
