"""Checks the arrays of a call in one native pass. A model has hundreds of them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stillframe.ir.types import BOOL, INDEX, DType
from stillframe.kernels.cpu import target
from stillframe.kernels.cpu.builder import BYTE, INT, POINTER, Function, Module, Value
from stillframe.kernels.cpu.support import as_builtin, data_of

# Where an ndarray keeps these, in bytes after the object header. NumPy's ABI fixes them.
_RANK, _SHAPE, _DTYPE, _FLAGS = 8, 16, 40, 48
_ROW_MAJOR, _WRITEABLE = 0x1, 0x400
_FIELDS = (
    "dtype flags rank shape itemsize bytes last".split()
)  # `last` is the address that last passed


def matcher(arrays: Sequence[tuple[DType, Sequence[int], bool]]) -> Callable[..., bool]:
    """True only if its arguments are such arrays, row-major, and none overlaps a written one.

    Each has a dtype, a shape in which -1 is any size, and whether it is written.
    """
    words, sizes = list[int](), list[int]()
    for dtype, shape, is_written in arrays:
        flags, start = _ROW_MAJOR | _WRITEABLE * is_written, len(arrays) * len(_FIELDS) + len(sizes)
        words += [id(dtype), flags, len(shape), start, dtype.itemsize, 0, 0]
        sizes += shape
    table = np.array(words + sizes, np.int64)
    return as_builtin(_library()["match"], (table, np.ndarray, arrays))


@functools.cache
def _library() -> Any:
    module = Module(target.host())
    code = Function(module, POINTER, POINTER, POINTER, INDEX)
    held, given, count = code.args

    def at(base: Value, offset: int, dtype: DType) -> Value:
        return code.load(code.offset(base, offset, BYTE), dtype)

    def answer(truth: bool) -> None:
        code.leave(code.call("PyBool_FromLong", POINTER, code.operand(int(truth))))

    def field(row: Value, name: str) -> Value:
        return code.offset(table, row * len(_FIELDS) + _FIELDS.index(name), INDEX)

    def expected(row: Value, name: str) -> Value:
        return code.load(field(row, name), INDEX)

    def argument(row: Value) -> Value:
        return code.load(code.offset(given, row, POINTER), POINTER)

    def address(row: Value) -> Value:
        return code.convert("ptrtoint", data_of(code, argument(row)), INDEX)

    def refuse_if(condition: Value) -> None:
        assert condition.dtype == BOOL
        with code.when(condition, rare=True):
            answer(False)

    header = object.__basicsize__
    table, ndarray = (
        data_of(code, at(held, tuple.__basicsize__, POINTER)),
        at(held, tuple.__basicsize__ + 8, POINTER),
    )
    with code.loop(0, count) as row:
        array = argument(row)
        refuse_if(at(array, header - 8, POINTER) != ndarray)
        rank, flags = (
            code.convert("sext", at(array, header + x, INT), INDEX) for x in (_RANK, _FLAGS)
        )
        refuse_if(at(array, header + _DTYPE, INDEX) != expected(row, "dtype"))
        refuse_if((rank != expected(row, "rank")) | (~flags & expected(row, "flags") != 0))
        size = code.variable(expected(row, "itemsize"))
        with code.loop(0, rank) as axis:
            found = code.load(code.offset(at(array, header + _SHAPE, POINTER), axis, INDEX), INDEX)
            wanted = code.load(code.offset(table, expected(row, "shape") + axis, INDEX), INDEX)
            refuse_if((found != wanted) & (wanted >= 0))
            size.set(size.get() * found)
        with code.when(size.get() != expected(row, "bytes"), rare=True):
            code.store(size.get(), field(row, "bytes"))
            code.store(code.operand(0), field(row, "last"))
    # Only an array that has moved or grown since the last call can have come to overlap another.
    with code.loop(0, count) as a, code.when(address(a) != expected(a, "last")):
        with code.loop(0, count) as b:
            is_written = (expected(a, "flags") | expected(b, "flags")) & _WRITEABLE != 0
            meet = [address(x) < address(y) + expected(y, "bytes") for x, y in ((a, b), (b, a))]
            with code.when((a != b) & is_written & meet[0] & meet[1], rare=True):
                with code.loop(0, count) as row:
                    code.store(code.operand(0), field(row, "last"))
                answer(False)
        code.store(address(a), field(a, "last"))
    answer(True)
    module.define(code, "match")
    return target.link(target.host().compile(str(module)), ["match"], {})
