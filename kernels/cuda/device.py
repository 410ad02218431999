"""What the back end asks of CuPy, besides NumPy's functions."""

from __future__ import annotations

import importlib
import math
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np

from stillframe.ir.types import DType

# (blocks, threads in a block, 64-bit arguments)
Kernel: TypeAlias = Callable[[int, int, Sequence[int]], None]

OPTIONS = ("--fmad=false",)  # a product is rounded before it is added, as in eager code
_WORTH_A_LAUNCH = 1 << 28  # multiplications


class Device:
    """Works on the current device and stream."""

    def __init__(self) -> None:
        self.xp: Any = importlib.import_module("cupy")

    def load(self, source: str, names: Sequence[str]) -> list[Kernel]:
        module = self.xp.RawModule(code=source, options=OPTIONS)

        def kernel(name: str) -> Kernel:
            function = module.get_function(name)
            return lambda blocks, threads, args: function(
                (blocks,), (threads,), tuple(map(np.int64, args))
            )

        return [kernel(name) for name in names]

    def address(self, array: Any) -> int:
        return int(array.data.ptr)

    def view(self, owner: Any, offset: int, dtype: DType, shape: Any, strides: Any) -> Any:
        """An array on the memory of `owner`. The offset and the strides count bytes."""
        return self.xp.ndarray(shape, dtype, owner.data + offset, strides)

    def constant(self, data: bytes) -> Any:
        """It waits for the copy, since a later call may be on another stream."""
        return self.xp.asarray(np.frombuffer(data or bytes(1), np.uint8).copy(), blocking=True)

    def multiply(self, a: Any, b: Any, out: Any) -> None:
        """CuPy widens a batch of float16 matrices. One at a time, they go to the tensor cores."""
        if out.dtype == np.float16 and math.prod(out.shape[-2:]) * a.shape[-1] >= _WORTH_A_LAUNCH:
            for at in np.ndindex(out.shape[:-2]):
                self.xp.matmul(a[at], b[at], out=out[at])
        else:
            self.xp.matmul(a, b, out=out)

    def stream(self) -> Hashable:
        """What tells the current stream from others. One handle means "this thread's own"."""
        handle = self.xp.cuda.get_current_stream().ptr
        return handle, handle == self.xp.cuda.runtime.streamPerThread and threading.get_ident()

    def record(self, launches: Callable[[], None]) -> Callable[[], None]:
        """A function that makes the same launches, as one CUDA graph. None is made now."""
        with self.xp.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            try:
                launches()
            finally:
                graph = stream.end_capture()
        return graph.launch  # type: ignore[no-any-return]
