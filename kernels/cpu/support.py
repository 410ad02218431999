"""Native helpers that every compiled graph calls: outputs, the arena, and calls into Python."""

import ctypes
import functools
import mmap
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from stillframe.ir.types import BOOL, INDEX
from stillframe.kernels.cpu import pool
from stillframe.kernels.cpu.builder import ALIGNMENT, BYTE, INT, POINTER, Function, Module, Value
from stillframe.kernels.cpu.target import FAULT_BITS, host, link
from stillframe.kernels.cpu.threads import thread_count
from stillframe.kernels.executable import GraphFailed

_HUGE = 4 << 20
_METH_FASTCALL = 0x80
_EXPORTS = "parallel new_output take_arena return_arena grow call_back interrupted finish".split()
_NEW_FROM_DESCR = 94  # its place in NumPy's table of C functions, which is part of the stable ABI


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_new_builtin = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


def as_builtin(address: int, held: tuple[object, ...]) -> Callable[..., Any]:
    """A METH_FASTCALL function, whose `self` is a tuple that starts with `held`."""
    method = _MethodDef(b"compiled", address, _METH_FASTCALL, None)
    builtin: Callable[..., Any] = _new_builtin(ctypes.addressof(method), (*held, method), None)
    return builtin


def data_of(code: Function, array: Value) -> Value:
    """An ndarray's data pointer is the first field after the object header."""
    return code.load(code.offset(array, object.__basicsize__, BYTE), POINTER)


def is_null(pointer: Value) -> Any:
    return pointer == pointer.code.const(None, POINTER)


def faults(code: Function, action: str = "fetestexcept") -> Value:
    return code.call(action, INT, code.const(sum(FAULT_BITS.values()), INT))


@functools.cache
def symbols() -> dict[str, int]:
    """The helpers' addresses. They are compiled at first use, and stay until the process ends."""
    module = Module(host())
    pool.define(module, thread_count() - 1)
    for name in ("ndarray", "graph_failed", "spare_arena"):
        module.declarations[name] = f"@{name} = external global i64"
    for define in (
        _new_output,
        _take_arena,
        _return_arena,
        _grow,
        _call_back,
        _interrupted,
        _finish,
    ):
        module.define(define(module), define.__name__.lstrip("_"))

    state = (ctypes.c_int64 * (pool.STATE_WORDS + 1))()
    pool_state = ctypes.addressof(state) + 8
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(state))  # workers outlive the interpreter
    if hasattr(os, "register_at_fork"):  # a child has no workers, and starts its own
        os.register_at_fork(
            after_in_child=lambda: ctypes.memset(pool_state, 0, 8 * pool.STATE_WORDS)
        )
    imports = {
        "pool": pool_state,
        "spare_arena": ctypes.addressof(state),
        "ndarray": id(np.ndarray),
        "graph_failed": id(GraphFailed),
        "PyArray_NewFromDescr": _numpy_api()[_NEW_FROM_DESCR],
    }
    library = link(host().compile(str(module)), _EXPORTS, imports)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))
    return {name: library[name] for name in _EXPORTS}


def free_arena() -> None:
    """Give back the block that is kept between calls."""
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(symbols()["return_arena"])(None)


def _numpy_api() -> Any:
    table = ctypes.POINTER(ctypes.c_void_p)
    unwrap = ctypes.PYFUNCTYPE(table, ctypes.py_object, ctypes.c_char_p)
    capsule = np._core._multiarray_umath._ARRAY_API  # type: ignore[attr-defined]
    return unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)


def _new_output(module: Module) -> Function:
    """Puts a new array in a tuple. Returns its data, or null with MemoryError set."""
    code = Function(module, POINTER, POINTER, INDEX, POINTER, INT, POINTER)
    results, position, dtype, rank, shape = code.args
    null, ndarray = code.const(None, POINTER), code.const("@ndarray", POINTER)
    code.call("Py_IncRef", None, dtype)
    details = dtype, rank, shape, null, null, code.const(0, INT), null
    array = code.call("PyArray_NewFromDescr", POINTER, ndarray, *details)
    with code.when(is_null(array), rare=True):
        code.leave(null)
    code.call("PyTuple_SetItem", INT, results, position, array)
    code.leave(data_of(code, array))
    return code


def _swap_spare(code: Function, block: Value) -> Value:
    return code.value(f"atomicrmw xchg ptr @spare_arena, {block} acq_rel", POINTER)


def _take_arena(module: Module) -> Function:
    """A block that starts with its capacity. One is kept between calls, for the next."""
    code = Function(module, POINTER, INDEX)
    (size,) = code.args
    spare = _swap_spare(code, code.const(None, POINTER))
    with code.when(~is_null(spare)), code.when(code.load(spare, INDEX) >= size):
        code.leave(spare)
    code.call("PyMem_RawFree", None, spare)
    block = code.call("PyMem_RawMalloc", POINTER, size + 2 * ALIGNMENT)
    with code.when(is_null(block), rare=True):
        code.leave(code.call("PyErr_NoMemory", POINTER))
    if sys.platform == "linux":  # as NumPy does for its large arrays
        with code.when(size >= _HUGE):
            skipped = -code.convert("ptrtoint", block, INDEX) & mmap.PAGESIZE - 1
            advice = code.const(mmap.MADV_HUGEPAGE, INT)
            code.call("madvise", INT, code.offset(block, skipped, BYTE), size - skipped, advice)
    code.store(size, block)
    code.leave(block)
    return code


def _return_arena(module: Module) -> Function:
    code = Function(module, None, POINTER)
    displaced = _swap_spare(code, code.args[0])
    with code.when(~is_null(displaced), rare=True):
        code.call("PyMem_RawFree", None, displaced)
    return code


def _grow(module: Module) -> Function:
    """`grow(block, size)` enlarges a (pointer, capacity) pair, and says whether it could."""
    code = Function(module, BOOL, POINTER, INDEX)
    block, size = code.args
    capacity = code.offset(block, 1, INDEX)
    size = code.larger(size, code.load(capacity, INDEX) * 2)
    memory = code.call("PyMem_RawRealloc", POINTER, code.load(block, POINTER), size)
    with code.when(~is_null(memory)):
        code.store(memory, block)
        code.store(size, capacity)
    code.leave(~is_null(memory))
    return code


def _call_python(code: Function, function: Value, number: Value) -> Any:
    """Whether `function(number)` raised."""
    argument = code.call("PyLong_FromLongLong", POINTER, number)
    result = code.call("PyObject_CallOneArg", POINTER, function, argument)
    code.call("Py_DecRef", None, argument)
    code.call("Py_DecRef", None, result)
    return is_null(result)


def _in_python(code: Function, action: Callable[[], Any]) -> Function:
    """Finish `code` with an action that holds the GIL. Its floating-point errors are its own."""
    ours = faults(code)
    state = code.call("PyGILState_Ensure", INT)
    raised = action()
    code.call("PyGILState_Release", None, state)
    with code.when(faults(code) != ours, rare=True):
        faults(code, "feclearexcept")
        code.call("feraiseexcept", INT, ours)
    code.leave(raised)
    return code


def _call_back(module: Module) -> Function:
    """Calls Python with an address, and says whether that raised."""
    code = Function(module, BOOL, POINTER, POINTER)
    function, address = code.args[0], code.convert("ptrtoint", code.args[1], INDEX)
    return _in_python(code, lambda: _call_python(code, function, address))


def _interrupted(module: Module) -> Function:
    """Runs the handlers of pending signals, and says whether one raised."""
    code = Function(module, BOOL)
    return _in_python(code, lambda: code.call("PyErr_CheckSignals", INT) != 0)


def _finish(module: Module) -> Function:
    """`finish(results, failed, report)` gives the entry function's return value."""
    code = Function(module, POINTER, POINTER, BOOL, POINTER)
    results, failed, report = code.args

    def give_up() -> None:
        code.call("Py_DecRef", None, results)
        code.leave(code.const(None, POINTER))

    with code.when(failed, rare=True):
        with code.when(is_null(code.call("PyErr_Occurred", POINTER))):
            code.call("PyErr_SetNone", None, code.const("@graph_failed", POINTER))
        give_up()
    raised = faults(code)
    with code.when(raised != 0, rare=True):
        reporting_failed = _call_python(code, report, code.convert("zext", raised, INDEX))
        with code.when(reporting_failed):
            give_up()
    code.leave(results)
    return code
