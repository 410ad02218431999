"""Compiles CUDA source twice: for the CPU, to run it, and with NVRTC, to show that a GPU could."""

import ctypes
import re
import subprocess
import tempfile
from pathlib import Path

from stillframe.kernels.cuda.device import OPTIONS
from stillframe.kernels.cuda.source import PRELUDE

MOST_BLOCKS = 3  # fewer than were asked for, so that each block has to stride on

_KERNEL = re.compile(r'(extern "C" .*? )(kernel\d+)(\(.*?\n\}\n)(?=extern|$)', re.S)
_launchers = {}  # by a kernel's text without its name, since many graphs have the same kernels


def load(*sources):
    """For each source, its kernels by name. Loading many at once is much quicker."""
    modules = []
    for source in sources:
        kernels = _KERNEL.findall(source)
        assert source == PRELUDE + "".join(map("".join, kernels))
        modules.append({name: (heading, rest) for heading, name, rest in kernels})
    texts = dict.fromkeys(text for module in modules for text in module.values())
    _compile([text for text in texts if text not in _launchers])
    return [{name: _launchers[text] for name, text in module.items()} for module in modules]


def _compile(texts):
    if not texts:
        return
    source, callers = PRELUDE, ""
    for number, (heading, rest) in enumerate(texts):
        source += f"{heading}k{number}{rest}"
        words = "".join(f", a[{at + 1}]" for at in range(rest.partition(")")[0].count(",")))
        callers += (
            f'extern "C" void call{number}(long long* a) {{ k{number}((int*)a[0]{words}); }}\n'
        )
    assert cubin(source).startswith(b"\x7fELF")
    command = "c++ -xc++ -w -shared -fPIC -ffp-contract=off -include".split()
    with tempfile.TemporaryDirectory() as folder:
        command += [Path(__file__).with_suffix(".h"), "-", "-o", f"{folder}/k.so"]
        subprocess.run(command, input=source + callers, text=True, check=True)
        library = ctypes.CDLL(f"{folder}/k.so")
    for number, text in enumerate(texts):
        _launchers[text] = _launcher(library, getattr(library, f"call{number}"), text[1])


def _launcher(library, caller, text):
    def launch(blocks, threads, args):
        assert len(args) == text.partition(")")[0].count(",") + 1
        words = (ctypes.c_int64 * len(args))(*args)
        assert library.launch(caller, "_sync" in text, min(blocks, MOST_BLOCKS), threads, words)

    return launch


def cubin(source):
    """Machine code for an H100."""
    from cuda.bindings import nvrtc

    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], [])
    # CuPy adds -ftz. Optimising would take most of the tests' time.
    options = [each.encode() for each in ("-arch=sm_90", *OPTIONS, "-ftz=true", "-Ofc=max")]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
    code = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
    nvrtc.nvrtcGetCUBIN(program, code)
    nvrtc.nvrtcDestroyProgram(program)
    return code
