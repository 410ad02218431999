"""The Python side of native code: library calls, and floating-point warnings."""

import ctypes
import struct
import sys

import numpy as np

from stillframe.ir.sizes import leaves_in, substitute
from stillframe.kernels.cpu.target import FAULT_BITS
from stillframe.kernels.executable import run_array_form, warn_of
from stillframe.kernels.loops import Call

# The whole address space as one buffer (address 0 cannot start one), to make arrays on.
MEMORY = memoryview((ctypes.c_char * (sys.maxsize // 2)).from_address(1))


class LibraryCall:
    """Runs a node's array form. It gets the address of a pointer to each region, then the sizes."""

    def __init__(self, call: Call) -> None:
        self.node, self.operand_count = call.node, len(call.operands)
        regions = (*call.operands, *call.results)
        self.dtypes = [region.buffer.dtype for region in regions]
        self.layouts = tuple(
            (r.shape, tuple(stride * dtype.itemsize for stride in r.strides))
            for r, dtype in zip(regions, self.dtypes)
        )
        self.symbols = sorted(set(leaves_in((self.layouts, *call.node.attrs.values()))))
        self.unpack = struct.Struct(f"{len(regions) + len(self.symbols)}q").unpack_from

    def __call__(self, address: int) -> None:
        words = self.unpack(MEMORY, address - 1)
        sizes = dict(zip(self.symbols, words[len(self.dtypes) :]))
        layouts = substitute(self.layouts, sizes) if sizes else self.layouts
        arrays = [
            np.ndarray(shape, dtype, MEMORY, pointer - 1, strides)
            for pointer, dtype, (shape, strides) in zip(words, self.dtypes, layouts)
        ]
        split = self.operand_count
        run_array_form(self.node, np, arrays[:split], arrays[split:], sizes)


def report_faults(repeatable: bool, bits: int) -> None:
    warn_of([kind for kind, bit in FAULT_BITS.items() if bits & bit], repeatable)
