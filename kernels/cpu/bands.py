"""Renders a run of loops as one kernel, which takes each band of rows through all of them."""

from stillframe.ir.sizes import example
from stillframe.ir.types import INDEX
from stillframe.kernels.cpu.builder import Module
from stillframe.kernels.cpu.kernel import Kernel
from stillframe.kernels.cpu.nests import Nest
from stillframe.kernels.loops import Bands, Buffer


class Banded:
    def __init__(self, module: Module, step: Bands) -> None:
        parts = [Nest(module, loop, in_parts=True).kernel for loop in step.loops]
        scales = [example(part.count) // example(step.count) for part in parts]
        work = sum(scale * part.work for scale, part in zip(scales, parts))
        self.kernel = code = Kernel(module, step.count, work)
        code.multiple = step.height
        scratch = {b: code.reserve(b.dtype, row * step.height) for b, row in step.private.items()}
        first, last = code.bounds
        with code.loop(first, last, step.height) as top:
            bottom = code.smaller(top + step.height, last)
            for scale, part in zip(scales, parts):
                arguments = code.reserve(INDEX, len(part.arguments))
                for at, (key, value) in enumerate(part.arguments.items()):
                    if isinstance(key, Buffer) and key in scratch:  # as if the rest lay around it
                        given = code.offset(scratch[key], -top * step.private[key], key.dtype)
                    else:
                        given = code.argument(key, value.dtype)
                    code.store(given, code.offset(arguments, at, INDEX))
                code.call(
                    module.define(part).name[1:], None, arguments, top * scale, bottom * scale
                )
