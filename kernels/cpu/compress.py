"""Renders the search for the true elements of a mask."""

from stillframe.ir.types import BOOL, INDEX
from stillframe.kernels.cpu.builder import BYTE, Module, Value
from stillframe.kernels.cpu.kernel import Kernel
from stillframe.kernels.loops import Compress

_LANES, _BLOCK = 8, 64


class Search:
    def __init__(self, module: Module, step: Compress) -> None:
        (mask,), (found, count) = step.operands, step.results
        self.kernel = code = Kernel(module, 1, mask.shape[0] * 8)
        size, total = code.operand(code.size(mask.shape[0])), code.variable(code.operand(0))

        def search(block: Value, present: Value | None) -> None:
            source = code.address(mask.buffer, block + code.size(mask.offset))
            bits = code.value(f"bitcast {code.load(source, BOOL, _BLOCK, present)} to i64", INDEX)
            with code.when(bits != 0):
                for start in range(0, _BLOCK, _LANES):
                    byte = code.convert("trunc", bits >> start, BYTE)
                    hits = code.value(f"bitcast {byte} to <{_LANES} x i1>", BOOL, _LANES)
                    here = code.counting(_LANES) + (block + start)
                    name = f"llvm.experimental.vector.compress.{here.suffix}"
                    packed = code.call(name, INDEX, here, hits, here, lanes=_LANES)
                    code.store(packed, code.address(found.buffer, total.get()))
                    found_here = code.convert("zext", code.intrinsic("ctpop", byte), INDEX)
                    total.set(total.get() + found_here)

        whole = size & -_BLOCK
        with code.loop(0, whole, _BLOCK) as block:
            search(block, None)
        search(whole, code.first_lanes(size - whole, _BLOCK))
        code.store(total.get(), code.address(count.buffer, 0))
