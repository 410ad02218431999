"""The processor that code is made for, and LLVM's compiler and linker for it."""

import functools
import itertools
import platform
import sys
import weakref
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import llvmlite.binding as llvm

from stillframe.kernels.cpu import disk

_RECIPE = 1  # raise it when `Target` changes how it compiles the same source

# The bits of <fenv.h>, by NumPy's name for each error.
if sys.platform == "win32":
    FAULT_BITS = {"divide": 0x08, "over": 0x04, "invalid": 0x10}
elif platform.machine() in ("arm64", "aarch64"):
    FAULT_BITS = {"divide": 0x02, "over": 0x04, "invalid": 0x01}
else:
    FAULT_BITS = {"divide": 0x04, "over": 0x08, "invalid": 0x01}


@dataclass(frozen=True)
class Target:
    cpu: str
    features: str
    triple: str = field(default_factory=llvm.get_default_triple)

    @property
    def vector_bytes(self) -> int:
        return 64 if self._has("avx512f") else 32 if self._has("avx") else 16

    @property
    def registers(self) -> int:
        return 32 if self._has("avx512f") or self._has("neon") else 16

    def _has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    def machine(self) -> Any:
        return llvm.Target.from_triple(self.triple).create_target_machine(
            self.cpu, self.features, opt=2, reloc="pic", codemodel="small"
        )

    def compile(self, source: str) -> bytes:
        """Machine code for LLVM IR."""
        description = f"{self} {llvm.llvm_version_info} {_RECIPE}\n{source}"
        return disk.cached(description, lambda: self._compile(source))

    def _compile(self, source: str) -> bytes:
        """We vectorise ourselves, so only variables need promoting."""
        machine, module = _machine(self), llvm.parse_assembly(source, llvm.create_context())
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        code: bytes = machine.emit_object(module)
        return code


_machine = functools.cache(Target.machine)


@functools.cache
def host() -> Target:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    return Target(llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())


@functools.lru_cache(maxsize=1)
def _linker(generation: int) -> Any:
    """A linker keeps some 10 KB of each library that it has unloaded, so they are replaced."""
    # The older linker maps code and constants apart, and aborts if that is by more than 2 GB.
    return llvm.create_lljit_compiler(host().machine(), use_jit_link=True)


_library_numbers = itertools.count()
_LIBRARIES_PER_LINKER = 64


class _Library(dict[str, int]):
    pass


def _unload(tracker: Any, linker: Any) -> None:
    tracker.close()  # before its linker goes, an order that the collector would not keep


def link(code: bytes, exports: Collection[str], imports: Mapping[str, int]) -> Any:
    """Load machine code. The result maps names to addresses, and dropping it frees the code."""
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for name, address in imports.items():
        builder.import_symbol(name, address)
    for name in exports:
        builder.export_symbol(name)
    number = next(_library_numbers)
    linker = _linker(number // _LIBRARIES_PER_LINKER)
    tracker = builder.link(linker, f"stillframe{number}")
    library = _Library({name: tracker[name] for name in exports})
    weakref.finalize(library, _unload, tracker, linker).atexit = False
    return library
