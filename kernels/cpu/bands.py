"""Renders a run of steps as one kernel, which takes each band of rows through all of them."""

from stillframe.ir.sizes import Size
from stillframe.ir.types import INDEX
from stillframe.kernels.cpu.builder import BYTE, Module, Value
from stillframe.kernels.cpu.kernel import Kernel
from stillframe.kernels.cpu.matmul import Matmul
from stillframe.kernels.cpu.nests import Nest
from stillframe.kernels.loops import Bands, Buffer, Loop


class Banded:
    def __init__(self, module: Module, step: Bands) -> None:
        parts = [
            (
                Nest(module, each, True) if isinstance(each, Loop) else Matmul(module, each, True)
            ).kernel
            for each in step.steps
        ]
        tasks: list[Size] = [part.count // step.count for part in parts]  # of each, in a row
        work = sum(count * part.work for count, part in zip(tasks, parts))
        self.kernel = code = Kernel(module, step.count, work)
        code.multiple = step.height
        scratch = code.private(BYTE, step.scratch)
        of_parts = code.private(BYTE, max(part.scratch for part in parts))
        arguments = code.reserve(INDEX, max(len(part.arguments) for part in parts))
        first, last = code.bounds
        with code.loop(first, last, step.height) as top:
            bottom = code.smaller(top + step.height, last)
            for turn, (count, part) in enumerate(zip(map(code.size, tasks), parts)):
                self._look_ahead(step, bottom, turn)
                for at, (key, value) in enumerate(part.arguments.items()):
                    if isinstance(key, Buffer) and key in step.private:
                        start, _, row = step.private[key]  # as if the other rows lay around it
                        given = code.offset(scratch, start - top * row * key.dtype.itemsize, BYTE)
                    else:
                        given = code.argument(key, value.dtype)
                    code.store(given, code.offset(arguments, at, INDEX))
                name = module.define(part).name[1:]
                code.call(name, None, arguments, top * count, bottom * count, of_parts)

    def _look_ahead(self, step: Bands, top: Value, turn: int) -> None:
        """Before each step, ask for a share of the next band, so that memory never stands idle."""
        code = self.kernel
        for buffer, row in step.streamed.items():
            size = row * buffer.dtype.itemsize * step.height
            first, last = (size * at // len(step.steps) // 64 * 64 for at in (turn, turn + 1))
            start = code.address(buffer, top * row)
            with code.loop(first, last, 64) as at:
                code.prefetch(code.offset(start, at, BYTE))
