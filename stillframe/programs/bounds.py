"""Conditions on the sizes of an untrusted graph: each is proved, or checked when the graph runs.

Native code computes sizes in int64 and lays out its memory before its first check. So what depends
only on the arguments' sizes is tested by the caller, in Python's exact integers, and whatever else
might overflow is first measured in floating point.
"""

import functools
import math
import operator
from typing import Any, NamedTuple

import numpy as np

from stillframe.ir.graph import Node
from stillframe.ir.ops.control import require
from stillframe.ir.ops.elementwise import add, cast, fabs, less, multiply
from stillframe.ir.ops.sources import constant, literal, size_value
from stillframe.ir.sizes import (
    Size,
    Symbol,
    Symbolic,
    always,
    at_least,
    leaves_in,
    product,
    substitute,
    symbols_in,
)
from stillframe.programs import limits
from stillframe.programs.limits import need
from stillframe.runtime.modes import Recording

_SAFE = 1 << 61  # no sum of two such numbers overflows
_FLOAT = np.dtype(np.float64)
RELATIONS: dict[str, tuple[Any, str]] = {
    "equal": (operator.eq, "=="),
    "not_equal": (operator.ne, "!="),
    "less": (operator.lt, "<"),
    "less_equal": (operator.le, "<="),
    "greater": (operator.gt, ">"),
    "greater_equal": (operator.ge, ">="),
}


class Condition(NamedTuple):
    left: Size
    relation: str  # a key of RELATIONS
    right: Size

    def holds(self, sizes: dict[Symbol, int]) -> bool:
        return bool(RELATIONS[self.relation][0](*substitute((self.left, self.right), sizes)))

    def __str__(self) -> str:
        return f"{self.left} {RELATIONS[self.relation][1]} {self.right}"


def is_size(value: Any) -> bool:
    return type(value) is Symbolic or (type(value) is int and -(2**63) <= value < 2**63)


def check_terms(sizes: tuple[Any, ...]) -> None:
    """Before anything multiplies them out."""
    terms = math.prod(len(size.terms) for size in sizes if type(size) is Symbolic)
    need(terms <= limits.TERMS, f"it is too large: a shape has over {limits.TERMS} terms")


class Bounds(Recording):
    def __init__(self) -> None:
        super().__init__()
        self.given: set[Symbol] = set()  # the arguments' sizes
        self.reaches: dict[Symbol, int] = {}  # no value of a symbol is further from 0
        self.lengths: dict[Symbol, int] = {}
        self.before_call: dict[Condition, None] = {}  # in order, so divisors come before quotients

    def is_given(self, size: Any) -> bool:
        return self.given.issuperset(leaves_in(size))

    def expect(self, condition: Node) -> None:
        """The type rules come here with what they cannot prove."""
        self.fit(condition.inputs[0].attrs["size"])
        super().expect(condition)

    def at_least(self, a: Size, b: Size, problem: str) -> None:
        """For what native code may use before it has checked anything."""
        if type(a - b) is Symbolic and self.is_given(a - b):
            self.before_call[Condition(a, "greater_equal", b)] = None
        else:
            need(at_least(a, b), problem)

    def shape(self, shape: Any) -> None:
        need(type(shape) is tuple and all(map(is_size, shape)), "a shape is not a list of sizes")
        if (shape, "shape") in self.known:
            return
        need(len(shape) <= limits.RANK, f"it is too large: an array has over {limits.RANK} axes")
        check_terms(shape)
        for extent in shape:
            self.fit(extent)
            if not always(extent):
                self.at_least(extent, 0, f"an extent is negative in {shape}")
        for size in (*shape, product(extent for extent in shape if extent != 0)):
            if self.reach(size) > limits.ELEMENTS:
                problem = f"it is too large: an array has over {limits.ELEMENTS} elements"
                self.at_least(limits.ELEMENTS, size, problem)
                self.fit(size)
        self.known[shape, "shape"] = True

    def fit(self, size: Size) -> None:
        """Computing it does not overflow."""
        if not isinstance(size, Symbolic):
            need(abs(size) <= _SAFE, f"it is too large: {size} is used as a size")
            return
        if (size, "fits") in self.known:
            return
        self.known[size, "fits"] = True
        self.check_length(size)
        for symbol in symbols_in(size):
            for operand in symbol.formula[1:] if symbol.formula else ():
                self.fit(operand)
        if self.reach(size) <= _SAFE:
            return
        need(all(abs(factor) <= _SAFE for _, factor in size.terms), "a size is too large")
        if self.is_given(size):  # the sum is right even if its terms wrap
            self.at_least(size, -_SAFE, "")
            self.at_least(_SAFE, size, "")
        else:
            self.check(Node(require, Node(less, _magnitude(size), _float(_SAFE))))

    def reach(self, size: Size) -> int:
        if not isinstance(size, Symbolic):
            return abs(size)
        return sum(abs(factor) * math.prod(map(self._reach, each)) for each, factor in size.terms)

    def _reach(self, symbol: Symbol) -> int:
        if symbol not in self.reaches and symbol.formula:
            function, a, b = symbol.formula
            ends = self.reach(a), 0 if function == "floordiv" else self.reach(b)
            self.reaches[symbol] = min(sum(ends) if function == "wrap" else max(ends), 2**63)
        return self.reaches.get(symbol, 2**63)

    def check_length(self, size: Any) -> int:
        """Formulas share their parts, but everything that reads one writes it out."""
        total, most = 0, limits.FORMULA_SYMBOLS
        for symbol in symbols_in(size):
            if symbol not in self.lengths:
                self.lengths[symbol] = 1 + self.check_length(symbol.formula)
            total += self.lengths[symbol]
        need(total <= most, f"it is too large: a size has over {most} symbols")
        return total


def _float(value: int) -> Node:
    return Node(constant, **literal(np.array(value, _FLOAT)))


def _magnitude(size: Symbolic) -> Node:
    def factor(symbol: Symbol) -> Node:
        return Node(fabs, Node(cast, Node(size_value, size=Symbolic.of(symbol)), dtype=_FLOAT))

    terms = (
        functools.reduce(functools.partial(Node, multiply), map(factor, each), _float(abs(scale)))
        for each, scale in size.terms
    )
    return functools.reduce(functools.partial(Node, add), terms)
