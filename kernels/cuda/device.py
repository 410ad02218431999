"""All that the back end asks of CuPy. Tests put an emulator in its place."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np

from stillframe.ir.types import DType

# (blocks, threads in a block, 64-bit arguments)
Kernel: TypeAlias = Callable[[int, int, Sequence[int]], None]

OPTIONS = ("--fmad=false",)  # a product is rounded before it is added, as in eager code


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

    def upload(self, target: Any, values: Any) -> None:
        target.set(values)

    def stream(self) -> Hashable:
        return int(self.xp.cuda.get_current_stream().ptr)

    def record(self, launches: Callable[[], None]) -> Callable[[], None]:
        """A function that makes the same launches, as one CUDA graph. None is made now."""
        with self.xp.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            try:
                launches()
            finally:
                graph = stream.end_capture()
        return graph.launch  # type: ignore[no-any-return]
