"""The Python side of native code: library calls, and floating-point warnings."""

import ctypes
import functools
import struct
import sys
from typing import Any

import numpy as np

from stillframe.ir.sizes import leaves_in, substitute
from stillframe.kernels.cpu.target import FAULT_BITS
from stillframe.kernels.executable import array_form, warn_of
from stillframe.kernels.loops import Call

# The whole address space as one buffer (address 0 cannot start one), to make arrays on.
MEMORY = memoryview((ctypes.c_char * (sys.maxsize // 2)).from_address(1))
_REMEMBERED = 256  # sizes of one call, as in the passes of a loop


class LibraryCall:
    """Runs a node's array form. It gets the address of a pointer to each region, then the sizes."""

    def __init__(self, call: Call) -> None:
        regions = (*call.operands, *call.results)
        layouts = tuple(
            (r.shape, r.buffer.dtype, tuple(n * r.buffer.dtype.itemsize for n in r.strides))
            for r in regions
        )
        symbols = self.symbols = sorted(set(leaves_in((layouts, *call.node.attrs.values()))))
        self.unpack = struct.Struct(f"{len(regions) + len(symbols)}q").unpack_from
        self.count, node = len(regions), call.node

        @functools.lru_cache(_REMEMBERED)
        def at_sizes(values: tuple[int, ...]) -> tuple[Any, Any]:
            sizes = dict(zip(symbols, values))
            return array_form(node, np, sizes), substitute(layouts, sizes)

        self.at_sizes = at_sizes

    def __call__(self, address: int) -> None:
        words = self.unpack(MEMORY, address - 1)
        run, layouts = self.at_sizes(words[self.count :])
        run(*map(_array_at, words, layouts))


def _array_at(pointer: int, layout: Any) -> Any:
    shape, dtype, strides = layout
    return np.ndarray(shape, dtype, MEMORY, pointer - 1, strides)


def report_faults(repeatable: bool, bits: int) -> None:
    warn_of([kind for kind, bit in FAULT_BITS.items() if bits & bit], repeatable)
