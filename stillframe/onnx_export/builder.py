"""An ONNX graph under construction, as plain records, and arithmetic on its values."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from stillframe.ir.sizes import Size, Symbol, Symbolic, symbols_in
from stillframe.ir.types import BOOL, INDEX, ArrayType, DType

Origin = tuple[str, int, str] | None

SINGLE: DType = np.dtype(np.float32)
NUMBER, FLAG = ArrayType(INDEX, ()), ArrayType(BOOL, ())  # what steers a loop


class NoForm(Exception):
    """ONNX cannot express this. The arguments are what, and then perhaps where."""


class Step(NamedTuple):
    op: str | NoForm  # the latter is an error only if an output turns out to need the step
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attrs: dict[str, Any]
    origin: Origin


@dataclass(eq=False)
class Body:
    """The main graph, an arm of a branch, or a pass of a loop. It sees the values around it."""

    inputs: dict[str, ArrayType] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    outputs: dict[str, ArrayType] = field(default_factory=dict)


def _operator(op: str, on_bools: str | None = None, reflected: bool = False) -> Any:
    compares = op.startswith(("Less", "Greater", "Equal"))

    def method(self: Value, other: Any) -> Any:
        b = self.builder
        pair = [self, b.like(other, self)][:: -1 if reflected else 1]
        if self.dtype == BOOL and on_bools:
            return b.emit(on_bools, *pair)
        if self.dtype == BOOL:  # which ONNX does not order
            pair = [b.cast(each, INDEX) for each in pair]
        return b.emit(op, *pair, dtype=BOOL if compares else self.dtype)

    return method


@dataclass(frozen=True, eq=False)
class Value:
    """An array. Its operators mean what they do on an `ir.scalar.Element`."""

    builder: Builder
    name: str
    dtype: DType

    __add__ = __radd__ = _operator("Add", "Or")
    __mul__ = __rmul__ = _operator("Mul", "And")
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", reflected=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", reflected=True)
    __and__, __or__ = _operator("BitwiseAnd", "And"), _operator("BitwiseOr", "Or")
    __xor__ = _operator("BitwiseXor", "Xor")
    __lt__, __le__ = _operator("Less"), _operator("LessOrEqual")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterOrEqual")
    __eq__ = _operator("Equal", "Equal")

    def __ne__(self, other: Any) -> Any:
        return ~(self == other)

    def __invert__(self) -> Any:
        return self.builder.emit("Not" if self.dtype == BOOL else "BitwiseNot", self)

    def __neg__(self) -> Any:
        return 0 - self if self.dtype.kind == "u" else self.builder.emit("Neg", self)

    def __lshift__(self, by: Value) -> Any:
        return self._shifted(by, "LEFT")

    def __rshift__(self, by: Value) -> Any:
        sign = -self.builder.cast(self < 0, self.dtype)
        return (self ^ sign)._shifted(by, "RIGHT") ^ sign

    def _shifted(self, by: Value, direction: str) -> Any:
        b = self.builder  # ONNX shifts only unsigned integers
        pair = (b.cast(each, np.dtype(np.uint64)) for each in (self, by))
        return b.cast(b.emit("BitShift", *pair, direction=direction), self.dtype)


class Builder:
    def __init__(self) -> None:
        self.body = Body()
        self.origin: Origin = None
        self.arrays: dict[str, Any] = {}  # weights and constants
        self.symbols: ChainMap[Symbol, Value] = ChainMap()
        self.free: set[Symbol] = set()  # those that are sizes of the inputs
        self._known: ChainMap[object, Value] = ChainMap()
        self._constants: dict[object, Value] = {}
        self._names: set[str] = set()

    def fresh(self, dtype: DType, name: str | None = None) -> Value:
        name = name or f"v{len(self._names)}"
        while name in self._names:
            name += "_"
        self._names.add(name)
        return Value(self, name, dtype)

    def step(
        self, op: str | NoForm, inputs: Sequence[Value | None], *outputs: Value, **attrs: Any
    ) -> None:
        names = tuple("" if each is None else each.name for each in inputs)
        self.body.steps.append(Step(op, names, tuple(x.name for x in outputs), attrs, self.origin))

    def emit(self, op: str, *inputs: Value, dtype: DType | None = None, **attrs: Any) -> Any:
        """One result, by default of the first operand's dtype. Nothing is computed twice."""
        key = (op, *(each.name for each in inputs), *attrs.items())
        if key not in self._known:
            self._known[key] = self.fresh(inputs[0].dtype if dtype is None else dtype)
            self.step(op, inputs, self._known[key], **attrs)
        return self._known[key]

    def input(self, type: ArrayType, name: str | None = None) -> Value:
        value = self.fresh(type.dtype, name)
        self.body.inputs[value.name] = type
        return value

    def output(self, value: Value, type: ArrayType, name: str | None = None) -> None:
        copy = self.fresh(type.dtype, name)  # a graph must itself make each of its outputs, once
        self.step("Identity", [value], copy)
        self.body.outputs[copy.name] = type

    @contextlib.contextmanager
    def nested(self) -> Iterator[Body]:
        outer = self.body, self.origin, self.symbols, self._known
        self.body = Body()
        self.symbols, self._known = self.symbols.new_child(), self._known.new_child()
        yield self.body
        self.body, self.origin, self.symbols, self._known = outer

    def stored(self, array: Any, name: str | None = None) -> Value:
        value = self.fresh(array.dtype, name)
        self.arrays[value.name] = array
        return value

    def const(self, value: Any, dtype: DType = INDEX) -> Value:
        array = np.array(value, dtype)
        key = dtype, array.shape, array.tobytes()
        if key not in self._constants:
            self._constants[key] = self.stored(array)
        return self._constants[key]

    def like(self, value: Any, other: Value) -> Value:
        return value if isinstance(value, Value) else self.const(value, other.dtype)

    def cast(self, x: Value, dtype: DType) -> Any:
        return x if x.dtype == dtype else self.emit("Cast", x, dtype=dtype, to=dtype)

    def widened(self, function: Callable[..., Value], *operands: Value) -> Any:
        """Compute in float32, float64 or int64: runtimes have few kernels for other dtypes."""
        dtype = operands[0].dtype
        wide = np.promote_types(dtype, SINGLE) if dtype.kind == "f" else INDEX
        return self.cast(function(*(self.cast(each, wide) for each in operands)), dtype)

    def where(self, condition: Value, x: Any, y: Any) -> Any:
        like = x if isinstance(x, Value) else y
        return self.widened(
            lambda x, y: self.emit("Where", condition, x, y, dtype=x.dtype),
            self.like(x, like),
            self.like(y, like),
        )

    # Sizes

    def size(self, size: Size) -> Any:
        if not isinstance(size, Symbolic):
            return self.const(size)
        terms = (
            [
                *map(self._symbol, symbols),
                *([] if symbols and factor == 1 else [self.const(factor)]),
            ]
            for symbols, factor in size.terms
        )
        return functools.reduce(operator.add, (functools.reduce(operator.mul, t) for t in terms))

    def _symbol(self, symbol: Symbol) -> Any:
        if symbol.formula is None or symbol in self.symbols:
            return self.symbols[symbol]
        a, b = map(self.size, symbol.formula[1:])
        match symbol.formula.function:
            case "floordiv":  # Div rounds towards zero, and Mod as Python does
                return (a - self.emit("Mod", a, b)) / b
            case "wrap":
                return self.where(a < 0, a + b, a)
            case function:
                return self.emit(function.title(), a, b)

    def sizes(self, sizes: Sequence[Size]) -> Any:
        """As a vector."""
        if not any(symbols_in(tuple(sizes))):
            return self.const(sizes)
        return self.emit("Concat", *(self.unsqueeze(self.size(n), 0) for n in sizes), axis=0)

    def iota(self, count: Size) -> Any:
        return self.emit("Range", self.const(0), self.size(count), self.const(1))

    def reshape(self, x: Value, shape: Sequence[Size]) -> Any:
        return self.emit("Reshape", x, self.sizes(shape), allowzero=1)

    def expand(self, x: Value, shape: Sequence[Size]) -> Any:
        return self.emit("Expand", x, self.sizes(shape))

    def unsqueeze(self, x: Value, *axes: int) -> Any:
        return self.emit("Unsqueeze", x, self.const(axes)) if axes else x
