"""Renders the search for the true elements of a mask."""

from stillframe.ir.types import BOOL, INDEX
from stillframe.kernels.cpu.builder import BYTE, Module
from stillframe.kernels.cpu.kernel import Kernel
from stillframe.kernels.loops import Compress

_LANES = 8


class Search:
    def __init__(self, module: Module, step: Compress) -> None:
        (mask,), (found, count) = step.operands, step.results
        self.kernel = code = Kernel(module, 1, mask.shape[0] * 8)
        size, total = code.operand(code.size(mask.shape[0])), code.variable(code.operand(0))
        with code.loop(0, size, _LANES) as start:
            source = code.address(mask.buffer, start + code.size(mask.offset))
            hits = code.load(source, BOOL, _LANES, code.first_lanes(size - start, _LANES))
            here = code.counting(_LANES) + start
            name = f"llvm.experimental.vector.compress.{here.suffix}"
            packed = code.call(name, INDEX, here, hits, here, lanes=_LANES)
            code.store(packed, code.address(found.buffer, total.get()))
            bits = code.value(f"bitcast {hits} to i8", BYTE)
            total.set(total.get() + code.convert("zext", code.intrinsic("ctpop", bits), INDEX))
        code.store(total.get(), code.address(count.buffer, 0))
