"""The Python side of native code: library calls, and floating-point warnings."""

import ctypes
import struct
import sys
import warnings
from typing import Any

import numpy as np

from stillframe.ir.sizes import leaves_in, substitute
from stillframe.kernels.cpu.target import FAULT_BITS
from stillframe.kernels.executable import GraphFailed, bound_attrs
from stillframe.kernels.loops import Call

# The whole address space as one buffer (address 0 cannot start one), to make arrays on.
_MEMORY = memoryview((ctypes.c_char * (sys.maxsize // 2)).from_address(1))

_MESSAGES = {"divide": "divide by zero", "over": "overflow", "invalid": "invalid value"}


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
        words = self.unpack(_MEMORY, address - 1)
        sizes = dict(zip(self.symbols, words[len(self.dtypes) :]))
        layouts = substitute(self.layouts, sizes) if sizes else self.layouts
        arrays = [
            np.ndarray(shape, dtype, _MEMORY, pointer - 1, strides)
            for pointer, dtype, (shape, strides) in zip(words, self.dtypes, layouts)
        ]
        node, operands, results = (
            self.node,
            arrays[: self.operand_count],
            arrays[self.operand_count :],
        )
        try:
            ufunc = getattr(node.op, "ufunc", None)
            if ufunc is not None:
                ufunc(*operands, out=results[0])
                return
            values: Any = node.op.array(np, *operands, **bound_attrs(node, sizes))
            for result, value in zip(
                results, values if isinstance(values, tuple | list) else [values]
            ):
                if value.shape != result.shape:
                    raise ValueError(f"{node} gave shape {value.shape}")
                np.copyto(result, value, casting="no")
        except Exception as error:
            raise GraphFailed from error


def report_faults(repeatable: bool, bits: int) -> None:
    """Warn as NumPy would have, once for each kind, from the line that called the function."""
    modes: Any = np.geterr()
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("stillframe."):
        level, frame = level + 1, frame.f_back
    try:
        for kind, message in _MESSAGES.items():
            if bits & FAULT_BITS[kind] and modes[kind] == "warn":
                warnings.warn(f"{message} encountered in compiled code", RuntimeWarning, level)
    except RuntimeWarning as error:
        if repeatable:  # a filter made it an error, which should come from the user's own line
            raise GraphFailed from error
        raise
