"""A stand-in for the GPU: the same CUDA source, compiled for the CPU and run on NumPy's memory."""

import ctypes
import functools
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from stillframe.kernels.cpu.callbacks import MEMORY
from stillframe.kernels.cuda.device import OPTIONS, Device

MOST_BLOCKS = 3  # fewer than were asked for, so that each block has to stride on


@functools.cache
def _library(source):
    kernels = re.findall(r"(kernel\d+)\((.*?)\) \{\n(.*?)\n\}\n(?=extern|$)", source, re.S)
    callers = ""
    for name, parameters, _ in kernels:
        rest = "".join(f", a[{at + 1}]" for at in range(parameters.count(",")))
        callers += f'extern "C" void call_{name}(long long* a) {{ {name}((int*)a[0]{rest}); }}\n'
    header = Path(__file__).with_suffix(".h")
    with tempfile.TemporaryDirectory() as folder:
        command = [
            "c++",
            "-xc++",
            "-w",
            "-shared",
            "-fPIC",
            "-ffp-contract=off",
            "-include",
            header,
        ]
        subprocess.run(
            [*command, "-", "-o", f"{folder}/k.so"], input=source + callers, text=True, check=True
        )
        return ctypes.CDLL(f"{folder}/k.so"), {name: "_sync" in body for name, _, body in kernels}


class Emulator(Device):
    def __init__(self):
        self.xp, self.sources = np, []
        self.launch_count = 0  # a recording counts as one
        self._recording = None

    def load(self, source, names):
        self.sources.append(source)
        library, waits = _library(source)

        def run(name, blocks, threads, args):
            words = (ctypes.c_int64 * len(args))(*args)
            caller = getattr(library, f"call_{name}")
            assert library.launch(caller, waits[name], min(blocks, MOST_BLOCKS), threads, words)

        def launch(*details):
            if self._recording is None:
                self.launch_count += 1
                run(*details)
            else:
                self._recording.append(functools.partial(run, *details))

        return [functools.partial(launch, name) for name in names]

    def address(self, array):
        return array.ctypes.data

    def view(self, owner, offset, dtype, shape, strides):
        return np.ndarray(shape, dtype, MEMORY, self.address(owner) + offset - 1, strides)

    def upload(self, target, values):
        target[...] = values

    def stream(self):
        return 0

    def record(self, launches):
        recorded = self._recording = []
        launches()
        self._recording = None

        def replay():
            self.launch_count += 1
            for each in recorded:
                each()

        return replay


@functools.cache
def cubin(source):
    """Machine code for an H100."""
    from cuda.bindings import nvrtc

    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], [])
    options = [b"-arch=sm_90", *(each.encode() for each in OPTIONS)]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
    nvrtc.nvrtcGetProgramLog(program, log)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
    code = b" " * nvrtc.nvrtcGetCUBINSize(program)[1]
    nvrtc.nvrtcGetCUBIN(program, code)
    nvrtc.nvrtcDestroyProgram(program)
    return code
