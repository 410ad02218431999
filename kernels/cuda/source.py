"""Writes CUDA C. Values carry NumPy dtypes, and Python's operators emit statements."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from stillframe.ir.scalar import Fault
from stillframe.ir.sizes import Size, Symbol, evaluate
from stillframe.ir.types import BOOL, INDEX, DType
from stillframe.kernels.loops import Buffer

HALF, SINGLE = np.dtype(np.float16), np.dtype(np.float32)
_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long long"}

# It needs no header. A float16 is held as a float, and rounded after every operation.
PRELUDE = """\
struct wide { unsigned long long low, high; };
#ifdef __CUDA_ARCH__
__device__ float from_half(unsigned short h) {
  float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(h)); return x;
}
__device__ unsigned short to_half(double x) {
  unsigned short h; asm("cvt.rn.f16.f64 %0, %1;" : "=h"(h) : "d"(x)); return h;
}
__device__ unsigned short to_half(float x) {
  unsigned short h; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(x)); return h;
}
#endif
"""


def stored_type(dtype: DType) -> str:
    """A dtype that we have no arithmetic for is bits of its size, which we can still move."""
    if dtype.char in "?fd":
        return {"?": "bool", "f": "float", "d": "double"}[dtype.char]
    if dtype.itemsize == 16:
        return "wide"
    return f"{'signed' if dtype.kind == 'i' else 'unsigned'} {_INTEGERS[dtype.itemsize]}"


def held_type(dtype: DType) -> str:
    return "float" if dtype == HALF else stored_type(dtype)


def _arithmetic(symbol: str, wraps: bool = False) -> tuple[Any, Any]:
    def apply(code: Code, x: Any, y: Any) -> Value:
        a, b = code.unify(x, y)
        if wraps and a.dtype.kind in "iu":  # in C a signed overflow is undefined
            unsigned = stored_type(np.dtype(f"u{max(a.dtype.itemsize, 4)}"))
            return code.value(f"({unsigned}){a} {symbol} ({unsigned}){b}", a.dtype)
        return code.rounded(f"{a} {symbol} {b}", a.dtype)

    return (lambda a, b: apply(a.code, a, b)), (lambda a, b: apply(a.code, b, a))


def _comparison(symbol: str) -> Callable[[Value, Any], Any]:
    return lambda a, b: a.code.value(f"{a} {symbol} {a.code.unify(a, b)[1]}", BOOL)


class Value:
    def __init__(self, code: Code, text: str, dtype: DType) -> None:
        self.code, self.text, self.dtype = code, text, dtype

    def __str__(self) -> str:
        return self.text

    __add__, __radd__ = _arithmetic("+", wraps=True)
    __sub__, __rsub__ = _arithmetic("-", wraps=True)
    __mul__, __rmul__ = _arithmetic("*", wraps=True)
    __lshift__, __rlshift__ = _arithmetic("<<", wraps=True)
    __truediv__, __rtruediv__ = _arithmetic("/")
    __mod__, __rmod__ = _arithmetic("%")
    __and__, __rand__ = _arithmetic("&")
    __or__, __ror__ = _arithmetic("|")
    __xor__, __rxor__ = _arithmetic("^")
    __rshift__, __rrshift__ = _arithmetic(">>")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__, __ne__ = map(_comparison, ("==", "!="))

    def __neg__(self) -> Any:
        return self.code.value(f"-{self}", self.dtype) if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Value:
        return self.code.value(f"{'!' if self.dtype == BOOL else '~'}{self}", self.dtype)

    def __bool__(self) -> bool:
        raise TypeError("the value is not known until the code runs")


class Code:
    """One kernel, and the `k` of the ops' scalar forms.

    Its parameters are the flag of a failed check, then `arguments`. For a buffer in `indirect`, it
    gets the address of the address, so that a recorded launch can serve other arrays.
    """

    def __init__(self, indirect: Callable[[Buffer], bool], heeds_checks: bool) -> None:
        self.indirect = indirect
        self.arguments: dict[Buffer | Symbol, str] = {}
        self.prologue = ["if (*failed) return;"] if heeds_checks else []
        self.lines: list[str] = []
        self._numbers = itertools.count()

    def text(self) -> str:
        parameters = ["int* failed", *(f"long long a{at}" for at in range(len(self.arguments)))]
        return "({}) {{\n{}\n}}".format(
            ", ".join(parameters), "\n".join(self.prologue + self.lines)
        )

    def emit(self, statement: str) -> None:
        self.lines.append(statement)

    @contextlib.contextmanager
    def block(self, heading: str) -> Iterator[None]:
        self.emit(heading + " {")
        yield
        self.emit("}")

    @contextlib.contextmanager
    def loop(self, start: Any, stop: Any, step: Any) -> Iterator[Value]:
        i = Value(self, f"i{next(self._numbers)}", INDEX)
        with self.block(f"for (long long {i} = {start}; {i} < {stop}; {i} += {step})"):
            yield i

    def grid_loop(self, start: Any, stop: Any, step: Any) -> AbstractContextManager[Value]:
        """Most threads make one pass. To unroll, each would first divide to count its passes."""
        self.emit("#pragma unroll 1")
        return self.loop(start, stop, step)

    def value(self, expression: str, dtype: DType) -> Value:
        name, kind = f"v{next(self._numbers)}", held_type(dtype)
        self.emit(f"{kind} {name} = {expression};")
        return Value(self, name, dtype)

    def rounded(self, expression: str, dtype: DType) -> Value:
        return self.value(
            f"from_half(to_half({expression}))" if dtype == HALF else expression, dtype
        )

    def unify(self, *operands: Any) -> list[Value]:
        dtype = next((each.dtype for each in operands if isinstance(each, Value)), INDEX)
        return [x if isinstance(x, Value) else self.const(x, dtype) for x in operands]

    def literal(self, data: bytes, dtype: DType) -> Value:
        if dtype == HALF:
            return Value(self, self.const(np.frombuffer(data, HALF)[0], SINGLE).text, dtype)
        words = [f"{int.from_bytes(data[at : at + 8], sys.byteorder)}ULL" for at in (0, 8)]
        forms = {"f": "__int_as_float((int){})", "d": "__longlong_as_double((long long){})"}
        form = "wide{{{}, {}}}" if dtype.itemsize == 16 else f"(({stored_type(dtype)}){{}})"
        return Value(self, forms.get(dtype.char, form).format(*words), dtype)

    # Memory

    def _argument(self, key: Buffer | Symbol) -> str:
        if key not in self.arguments:
            name = self.arguments[key] = f"a{len(self.arguments)}"
            if isinstance(key, Buffer):
                kind = stored_type(key.dtype)
                address = f"*(long long*){name}" if self.indirect(key) else name
                self.prologue.append(f"{kind}* p{name} = ({kind}*){address};")
        return self.arguments[key]

    def element(self, buffer: Buffer, position: Any) -> str:
        return f"p{self._argument(buffer.memory)}[{position}]"

    def load(self, buffer: Buffer, position: Any) -> Value:
        element = self.element(buffer, position)
        return self.value(
            f"from_half({element})" if buffer.dtype == HALF else element, buffer.dtype
        )

    def store(self, buffer: Buffer, position: Any, x: Value) -> None:
        self.emit(
            f"{self.element(buffer, position)} = {f'to_half({x})' if x.dtype == HALF else x};"
        )

    def add_atomically(self, buffer: Buffer, position: Any, term: Value) -> None:
        element, dtype = self.element(buffer, position), buffer.dtype
        if dtype.itemsize >= 4:
            kind = stored_type(dtype if dtype.kind == "f" else np.dtype(f"u{dtype.itemsize}"))
            self.emit(f"atomicAdd(({kind}*)&{element}, ({kind}){term});")
            return
        # A GPU exchanges whole words, so the element's is changed until nobody gets in between.
        mask = f"{(1 << 8 * dtype.itemsize) - 1}u"
        self.emit(f"long long address = (long long)&{element};")
        self.emit("unsigned* word = (unsigned*)(address & ~3LL); int shift = address % 4 * 8;")
        with self.block("for (unsigned old = *word, seen; ; old = seen)"):
            bits = f"(old >> shift & {mask})"
            before = self.value(f"from_half{bits}" if dtype == HALF else bits, dtype)
            total = f"to_half({before + term})" if dtype == HALF else before + term
            new = f"old & ~({mask} << shift) | ((unsigned){total} & {mask}) << shift"
            self.emit(f"seen = atomicCAS(word, old, {new}); if (seen == old) break;")

    def extent(self, size: Size) -> Any:
        return evaluate(size, lambda symbol: Value(self, self._argument(symbol), INDEX))

    # The language of scalar forms

    def const(self, value: Any, dtype: DType) -> Value:
        return self.literal(np.array(value).astype(dtype).tobytes(), dtype)

    def size(self, size: Size) -> Value:
        return self.unify(self.extent(size))[0]

    def cast(self, x: Value, dtype: DType) -> Value:
        if x.dtype == dtype:
            return x
        if dtype == HALF:
            return self.rounded(x.text if x.dtype.kind == "f" else f"(double){x}", dtype)
        through = (
            "(long long)"
            if x.dtype.kind == "f" and dtype.kind in "iu" and dtype != np.uint64
            else ""
        )
        return self.value(f"({held_type(dtype)}){through}{x}", dtype)

    def where(self, condition: Value, x: Any, y: Any) -> Value:
        a, b = self.unify(x, y)
        return self.value(f"{condition} ? {a} : {b}", a.dtype)

    def call(self, function: str, *args: Any) -> Value:
        values = self.unify(*args)
        dtype = values[0].dtype
        return self.rounded(
            f"{function}{'f' * (dtype.itemsize < 8)}({', '.join(map(str, values))})", dtype
        )

    def warn(self, fault: Fault, condition: Value) -> None:
        """CuPy reports no floating-point errors."""

    def fail(self, condition: Value) -> None:
        self.emit(f"if ({condition}) *failed = 1;")
