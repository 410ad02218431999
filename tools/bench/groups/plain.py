"""The plain NumPy programs, unchanged, under `to_static` and under Numba."""

import types
from collections.abc import Iterator
from functools import partial
from typing import Any

import stillframe as sf
from tools.bench.peers import Unavailable, load
from tools.bench.programs import PROGRAMS
from tools.bench.programs.registry import Program
from tools.bench.row import NUMBA, NUMPY, OURS, Call, Row, Settings, Setups, Writing


def _with_numba(function: Any) -> Any:
    """Numba calls only what it has compiled, so the function gets a module of compiled helpers."""
    numba, scope = load("numba"), dict(function.__globals__)
    for name, value in function.__globals__.items():
        if isinstance(value, types.FunctionType) and value.__module__ == function.__module__:
            scope[name] = numba.njit(types.FunctionType(value.__code__, scope, name))
    compiled = scope[function.__name__]

    def call(*arguments: Any) -> Any:
        try:
            return compiled(*arguments)
        except Exception as error:
            if compiled.signatures:
                raise
            raise Unavailable("cannot compile") from error

    return call


def _setup(program: Program, settings: Settings, compiler: Any) -> Call:
    # Most programs have three sizes that multiply.
    arguments = program.arguments(settings.work ** (1 / 3), settings.odd)
    return Writing(compiler(program.function), arguments)


def rows(settings: Settings) -> Iterator[Row]:
    compilers = {OURS: sf.to_static, NUMPY: lambda function: function, NUMBA: _with_numba}
    for name, program in PROGRAMS.items():
        setups: Setups = {
            system: partial(_setup, program, settings, compiler)
            for system, compiler in compilers.items()
        }
        yield Row(name, f"from {program.function.__module__}", setups)
