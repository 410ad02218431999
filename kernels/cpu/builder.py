"""Writes LLVM IR as text. Values carry NumPy dtypes, and Python's operators emit instructions."""

from __future__ import annotations

import contextlib
import functools
import itertools
import struct
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np

from stillframe.ir.types import BOOL, INDEX, DType
from stillframe.kernels.cpu import pairs
from stillframe.kernels.cpu.pairs import PART_OF, Pair, PairVariable
from stillframe.kernels.cpu.target import Target

ALIGNMENT = 64
POINTER: DType = np.dtype(object)
BYTE: DType = np.dtype(np.uint8)
INT: DType = np.dtype(np.int32)
FLOATS: dict[DType, str] = {np.dtype(np.float32): "float", np.dtype(np.float64): "double"}
_NEUTRAL = {"add": "0", "mul": "1", "sdiv": "1"}
_NAMED_TYPES = {BOOL: "i1", POINTER: "ptr", **FLOATS}


@functools.cache
def llvm_type(dtype: DType, lanes: int = 1) -> str:
    """A dtype that we have no arithmetic for is an integer of its size, which we can still move."""
    element = _NAMED_TYPES.get(dtype) or f"i{8 * dtype.itemsize}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


def _arithmetic(real: str, signed: str, unsigned: str = "") -> tuple[Any, Any]:
    def apply(code: Function, left: Any, right: Any) -> Value:
        is_alike = type(left) is type(right) and left.lanes == right.lanes
        a, b = (left, right) if is_alike else code.unify(left, right)
        if a.dtype == INDEX and b.name == _NEUTRAL.get(signed):
            return a  # which keeps the address of a single element constant, and it in a register
        name = real if a.dtype in FLOATS else signed if a.dtype.kind == "i" else unsigned or signed
        return code.value(f"{name} {a}, {b.name}", a.dtype, a.lanes)

    return (lambda a, b: apply(a.code, a, b)), (lambda a, b: apply(a.code, b, a))


def _comparison(relation: str) -> Callable[[Value, Any], Any]:
    def compare(a: Value, b: Any) -> Value:
        code = a.code
        a, b = code.unify(a, b)
        if a.dtype in FLOATS:
            # A plain fcmp may become an instruction that flags NaN as invalid; NumPy is quiet.
            kind = "une" if relation == "ne" else f"o{relation}"
            options = f'metadata !"{kind}"', 'metadata !"fpexcept.strict"'
            name = f"llvm.experimental.constrained.fcmp.{a.suffix}"
            return code.call(name, BOOL, a, b, *options, lanes=a.lanes)
        sign = "" if relation in ("eq", "ne") else "s" if a.dtype.kind == "i" else "u"
        return code.value(f"icmp {sign}{relation} {a}, {b.name}", BOOL, a.lanes)

    return compare


class Value:
    """One element, or a vector of `lanes` of them. Beside a vector, an element is repeated."""

    def __init__(self, code: Function, name: str, dtype: DType, lanes: int = 1) -> None:
        self.code, self.name, self.dtype, self.lanes = code, name, dtype, lanes
        self.type = llvm_type(dtype, lanes)

    @property
    def suffix(self) -> str:
        """The type as intrinsics' names spell it."""
        element = f"f{8 * self.dtype.itemsize}" if self.dtype in FLOATS else llvm_type(self.dtype)
        return (f"v{self.lanes}" if self.lanes > 1 else "") + element.replace("ptr", "p0")

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    __add__, __radd__ = _arithmetic("fadd", "add")
    __sub__, __rsub__ = _arithmetic("fsub", "sub")
    __mul__, __rmul__ = _arithmetic("fmul", "mul")
    __truediv__, __rtruediv__ = _arithmetic("fdiv", "sdiv", "udiv")
    __mod__, __rmod__ = _arithmetic("frem", "srem", "urem")
    __and__, __rand__ = _arithmetic("", "and")
    __or__, __ror__ = _arithmetic("", "or")
    __xor__, __rxor__ = _arithmetic("", "xor")
    __lshift__, __rlshift__ = _arithmetic("", "shl")
    __rshift__, __rrshift__ = _arithmetic("", "ashr", "lshr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("lt", "le", "gt", "ge"))
    __eq__, __ne__ = map(_comparison, ("eq", "ne"))

    def __neg__(self) -> Value:
        if self.dtype in FLOATS:
            return self.code.value(f"fneg {self}", self.dtype, self.lanes)
        return self.code.value(
            f"sub {self.type} zeroinitializer, {self.name}", self.dtype, self.lanes
        )

    def __invert__(self) -> Value:
        inverted: Value = self ^ (True if self.dtype == BOOL else -1)
        return inverted

    def __bool__(self) -> bool:
        raise TypeError("the value is not known until the code runs")


Operand: TypeAlias = Value | int | float


class Variable(NamedTuple):
    """A mutable local. LLVM turns it into registers."""

    address: Value
    dtype: DType
    lanes: int

    def get(self) -> Value:
        kind = llvm_type(self.dtype, self.lanes)
        return self.address.code.value(f"load {kind}, {self.address}", self.dtype, self.lanes)

    def set(self, value: Operand) -> None:
        code = self.address.code
        code.emit(
            f"store {code.splat(code.operand(value, self.dtype), self.lanes)}, {self.address}"
        )


class Module:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.declarations: dict[str, str] = {}
        self.definitions: dict[str, str] = {}
        self._by_text: dict[str, str] = {}

    def define(self, code: Function, name: str | None = None) -> Value:
        """Add a finished function. One without a name is private, and identical ones are shared."""
        linkage = "" if name else "internal "
        text = code.text()
        name = name or self._by_text.setdefault(text, f"kernel{len(self._by_text)}")
        self.definitions[name] = f"define {linkage}{code.returns} @{name}{text}"
        return Value(code, f"@{name}", POINTER)

    def __str__(self) -> str:
        bits = 8 * self.target.vector_bytes
        attributes = (
            f'attributes #0 = {{ nounwind "prefer-vector-width"="{bits}" '
            f'"min-legal-vector-width"="{bits}" }}'
        )
        declared = (
            text for name, text in self.declarations.items() if name not in self.definitions
        )
        return "\n".join([*declared, *self.definitions.values(), attributes])


class Function:
    def __init__(self, module: Module, returns: DType | None, *parameters: DType) -> None:
        self.module = module
        self.returns = "void" if returns is None else llvm_type(returns)
        self.args = [Value(self, f"%arg{at}", dtype) for at, dtype in enumerate(parameters)]
        self.prologue: list[str] = []
        self.lines: list[str] = []
        self._numbers = itertools.count()

    def text(self) -> str:
        end = "ret void" if self.returns == "void" else "unreachable"
        body = "\n".join([*self.prologue, *self.lines, end])
        return f"({', '.join(map(str, self.args))}) #0 {{\n{body}\n}}"

    def emit(self, instruction: str) -> None:
        self.lines.append(instruction)

    def value(self, instruction: str, dtype: DType, lanes: int = 1) -> Value:
        name = f"%v{next(self._numbers)}"
        self.lines.append(f"{name} = {instruction}")
        return Value(self, name, dtype, lanes)

    @contextlib.contextmanager
    def at_entry(self) -> Iterator[None]:
        """Emit before everything else, so that the values can be used anywhere."""
        body, self.lines = self.lines, self.prologue
        yield
        self.lines = body

    # Values

    def const(self, value: Any, dtype: DType) -> Value:
        if dtype == POINTER:
            return Value(self, value or "null", dtype)
        if dtype == INDEX:
            return Value(self, str(int(value)), dtype)
        return self.literal(np.array(value).astype(dtype).tobytes(), dtype)

    def literal(self, data: bytes, dtype: DType) -> Value:
        if dtype in PART_OF:
            parts = np.frombuffer(data, PART_OF[dtype])
            return cast(Value, Pair(*(self.literal(x.tobytes(), x.dtype) for x in parts)))
        if dtype in FLOATS:  # LLVM spells either float as the bits of a double
            number = float(np.frombuffer(data, dtype)[0])
            return Value(self, f"0x{struct.pack('>d', number).hex()}", dtype)
        return Value(self, str(int.from_bytes(data, sys.byteorder, signed=dtype != BOOL)), dtype)

    def operand(self, value: Operand, dtype: DType = INDEX) -> Value:
        return value if isinstance(value, Value) else self.const(value, dtype)

    def unify(self, *operands: Operand) -> list[Value]:
        """Give numbers the dtype of the values beside them, and elements the lanes of vectors."""
        dtype, lanes = INDEX, 1
        for each in reversed(operands):
            if isinstance(each, Value):
                dtype, lanes = each.dtype, max(lanes, each.lanes)
        return [self.splat(self.operand(each, dtype), lanes) for each in operands]

    def splat(self, x: Value, lanes: int) -> Value:
        if isinstance(x, Pair):
            return Pair.each(lambda part: self.splat(part, lanes), x)
        if x.lanes == lanes:
            return x
        if not x.name.startswith("%"):
            return Value(self, f"splat ({x})", x.dtype, lanes)
        first = self.value(
            f"insertelement {llvm_type(x.dtype, lanes)} poison, {x}, i64 0", x.dtype, lanes
        )
        return self.shuffle(first, first, [0] * lanes)

    def vector(self, elements: Sequence[Value]) -> Value:
        if isinstance(elements[0], Pair):
            return Pair.each(lambda *parts: self.vector(parts), *elements)
        x = Value(self, "poison", elements[0].dtype, len(elements))
        for lane, element in enumerate(elements):
            x = self.value(f"insertelement {x}, {element}, i64 {lane}", x.dtype, x.lanes)
        return x

    def counting(self, lanes: int, dtype: DType = INDEX) -> Value:
        """The vector 0, 1, 2, ..."""
        items = ", ".join(f"{llvm_type(dtype)} {lane}" for lane in range(lanes))
        return Value(self, f"<{items}>", dtype, lanes)

    def shuffle(self, a: Value, b: Value, picks: Sequence[int]) -> Value:
        if isinstance(a, Pair):
            return Pair.each(lambda x, y: self.shuffle(x, y, picks), a, b)
        order = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
        return self.value(f"shufflevector {a}, {b}, {order}", a.dtype, len(picks))

    def lane(self, x: Value, index: Operand) -> Value:
        if isinstance(x, Pair):
            return Pair.each(lambda part: self.lane(part, index), x)
        return (
            x if x.lanes == 1 else self.value(f"extractelement {x}, {self.operand(index)}", x.dtype)
        )

    def where(self, condition: Value, x: Operand, y: Operand) -> Value:
        if isinstance(x, Pair):
            return Pair.each(lambda a, b: self.where(condition, a, b), x, y)
        a, b = self.unify(x, y)
        a, b = (self.splat(each, max(a.lanes, condition.lanes)) for each in (a, b))
        chosen = self.value(f"select {condition}, {a}, {b}", a.dtype, a.lanes)
        if a.dtype in FLOATS and not (a.name.startswith("%") and b.name.startswith("%")):
            # Or LLVM turns x / where(y == 0, 1, y) into where(y == 0, x, x / y), which can warn.
            return self.intrinsic("arithmetic.fence", chosen)
        return chosen

    def smaller(self, a: Operand, b: Operand) -> Value:
        x, y = self.unify(a, b)
        return self.where(x < y, x, y)

    def larger(self, a: Operand, b: Operand) -> Value:
        x, y = self.unify(a, b)
        return self.where(x > y, x, y)

    def any(self, mask: Value) -> Value:
        return (
            mask
            if mask.lanes == 1
            else self.call(f"llvm.vector.reduce.or.{mask.suffix}", BOOL, mask)
        )

    def convert(self, how: str, x: Value, dtype: DType) -> Value:
        """One of LLVM's conversion instructions, `bitcast` among them."""
        return self.value(f"{how} {x} to {llvm_type(dtype, x.lanes)}", dtype, x.lanes)

    def call(self, name: str, returns: DType | None, *args: Value | str, lanes: int = 1) -> Value:
        kind = "void" if returns is None else llvm_type(returns, lanes)
        if not name.startswith("%"):
            types = ", ".join(a.type if isinstance(a, Value) else a.split()[0] for a in args)
            self.module.declarations.setdefault(name, f"declare {kind} @{name}({types})")
            name = f"@{name}"
        instruction = f"call {kind} {name}({', '.join(map(str, args))})"
        if returns is not None:
            return self.value(instruction, returns, lanes)
        self.emit(instruction)
        return self.const(None, POINTER)

    def intrinsic(self, name: str, *args: Operand) -> Value:
        """One whose operands and result all have the same type."""
        values = self.unify(*args)
        first = values[0]
        return self.call(f"llvm.{name}.{first.suffix}", first.dtype, *values, lanes=first.lanes)

    # Memory

    def reserve(self, dtype: DType, count: int, lanes: int = 1, align: int = 64) -> Value:
        kind = llvm_type(BYTE if dtype == BOOL and lanes == 1 else dtype, lanes)
        with self.at_entry():
            return self.value(f"alloca {kind}, i64 {count}, align {align}", POINTER)

    def variable(self, initial: Value, lanes: int | None = None) -> Variable:
        if isinstance(initial, Pair):
            real, imag = (self.variable(part, lanes) for part in (initial.real, initial.imag))
            return cast(Variable, PairVariable(real, imag, initial.dtype))
        lanes = lanes or initial.lanes
        variable = Variable(self.reserve(initial.dtype, 1, lanes), initial.dtype, lanes)
        variable.set(initial)
        return variable

    def aligned_within(self, block: Value) -> Value:
        address = self.convert("ptrtoint", block, INDEX)
        return self.offset(block, aligned(address) - address, BYTE)

    def offset(self, pointer: Value, index: Operand, dtype: DType) -> Value:
        index = self.operand(index)
        element = f"[{dtype.itemsize} x i8]"
        return self.value(
            f"getelementptr {element}, {pointer}, {index}", POINTER, max(index.lanes, pointer.lanes)
        )

    def load(
        self,
        pointer: Value,
        dtype: DType,
        lanes: int = 1,
        mask: Value | None = None,
        otherwise: Value | None = None,
    ) -> Value:
        """Consecutive elements, or one from each of a vector of pointers."""
        if dtype in PART_OF:
            return cast(Value, pairs.load(self, pointer, dtype, lanes, mask, otherwise))
        stored = BYTE if dtype == BOOL else dtype
        if mask is None and pointer.lanes == 1:
            x = self.value(f"load {llvm_type(stored, lanes)}, {pointer}, align 1", stored, lanes)
        else:
            rest = self.splat(
                self._storable(otherwise) if otherwise is not None else self.const(0, stored), lanes
            )
            how = "load" if pointer.lanes == 1 else "gather"
            name = f"llvm.masked.{how}.{rest.suffix}.{pointer.suffix}"
            x = self.call(name, stored, pointer, self._mask(mask, lanes), rest, lanes=lanes)
        return x != 0 if dtype == BOOL else x

    def store(self, x: Value, pointer: Value, mask: Value | None = None) -> None:
        if isinstance(x, Pair):
            pairs.store(self, x, pointer, mask)
            return
        x = self._storable(x)
        if mask is None and pointer.lanes == 1:
            self.emit(f"store {x}, {pointer}, align 1")
        else:
            how = "store" if pointer.lanes == 1 else "scatter"
            name = f"llvm.masked.{how}.{x.suffix}.{pointer.suffix}"
            self.call(name, None, x, pointer, self._mask(mask, x.lanes))

    def prefetch(self, pointer: Value) -> None:
        read, into_every_cache, data = (self.const(each, INT) for each in (0, 3, 1))
        self.call("llvm.prefetch.p0", None, pointer, read, into_every_cache, data)

    def _storable(self, x: Value) -> Value:
        return self.convert("zext", x, BYTE) if x.dtype == BOOL else x

    def _mask(self, mask: Value | None, lanes: int) -> Value:
        return self.splat(self.const(True, BOOL), lanes) if mask is None else mask

    def first_lanes(self, count: Value, lanes: int) -> Value:
        """A mask of `count` lanes, which may be any int64."""
        narrow = self.convert("trunc", self.larger(self.smaller(count, lanes), 0), INT)
        # If LLVM knew which lanes go unused, it would compute on junk there, which can warn.
        narrow = self.value(f'call i32 asm "", "=r,0"({narrow})', INT)
        mask: Value = self.counting(lanes, INT) < narrow
        return mask

    # Control

    def label(self) -> str:
        return f"b{next(self._numbers)}"

    def begin(self, label: str) -> None:
        self.emit(f"br label %{label}")
        self.emit(f"{label}:")

    def jump(self, label: str) -> None:
        self.emit(f"br label %{label}")
        self.emit(f"{self.label()}:")

    def leave(self, result: Value | None = None) -> None:
        self.emit("ret void" if result is None else f"ret {result}")
        self.emit(f"{self.label()}:")

    @contextlib.contextmanager
    def when(self, condition: Value, rare: bool = False) -> Iterator[None]:
        then, after = self.label(), self.label()
        weights = ', !prof !{!"branch_weights", i32 1, i32 1000}' if rare else ""
        self.emit(f"br {condition}, label %{then}, label %{after}{weights}")
        self.emit(f"{then}:")
        yield
        self.begin(after)

    @contextlib.contextmanager
    def repeat(self) -> Iterator[str]:
        """Loops until the body jumps to the label that it is given."""
        top, after = self.label(), self.label()
        self.begin(top)
        yield after
        self.emit(f"br label %{top}")
        self.emit(f"{after}:")

    @contextlib.contextmanager
    def loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        first = self.operand(start)
        known = isinstance(start, int) and isinstance(stop, int) and isinstance(step, int)
        if known and 0 < stop - start <= step:
            yield first
            return
        counter = self.variable(first)
        with self.when(first < stop), self.repeat() as done:
            index = counter.get()
            yield index
            counter.set(index + step)
            with self.when(counter.get() >= stop):
                self.jump(done)


def aligned(size: Any) -> Any:
    return (size + ALIGNMENT - 1) & -ALIGNMENT
