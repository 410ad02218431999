"""Sizes: integers, or polynomials over symbols whose values arrive with each call.

`==` on sizes compares their form and never guards. Every question about their *values* (`equal`,
`<`, `int()`) is answered from the example that was traced and recorded as an assumption, which the
translation then guards on. There is no solver.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias


@dataclass(frozen=True, order=True)
class Symbol:
    """An integer known only at run time. Its name is a Python expression that computes it."""

    name: str
    example: int = field(compare=False)
    assumptions: dict[str, None] = field(compare=False, repr=False)  # an ordered set, shared


Monomial: TypeAlias = tuple[Symbol, ...]


@dataclass(frozen=True, repr=False)
class Symbolic:
    """A sum of products of symbols. Arithmetic that cancels every symbol gives a plain int."""

    terms: tuple[tuple[Monomial, int], ...]

    @staticmethod
    def of(symbol: Symbol) -> Symbolic:
        return Symbolic((((symbol,), 1),))

    def __add__(self, other: Size) -> Size:
        return _collect((*self.terms, *_terms(other)))

    def __mul__(self, other: Size) -> Size:
        pairs = ((m + n, a * b) for m, a in self.terms for n, b in _terms(other))
        return _collect((tuple(sorted(monomial)), factor) for monomial, factor in pairs)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _quotient(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _quotient(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other

    def __lt__(self, other: Size) -> bool:
        return _decide(self - other, operator.lt, "<", ">=")

    def __le__(self, other: Size) -> bool:
        return _decide(self - other, operator.le, "<=", ">")

    def __gt__(self, other: Size) -> bool:
        return not self <= other

    def __ge__(self, other: Size) -> bool:
        return not self < other

    def __bool__(self) -> bool:
        return not equal(self, 0)

    def __index__(self) -> int:
        equal(self, example(self))
        return example(self)

    def __repr__(self) -> str:
        def term(monomial: Monomial, factor: int) -> str:
            shown = [] if factor == 1 and monomial else [str(factor)]
            return "*".join(shown + [symbol.name for symbol in monomial])

        return " + ".join(term(*each) for each in reversed(self.terms)).replace("+ -", "- ")


Size: TypeAlias = int | Symbolic
Shape: TypeAlias = tuple[Size, ...]


def equal(a: Size, b: Size) -> bool:
    """Whether two sizes have the same value, assuming so from here on."""
    return _decide(a - b, operator.eq, "==", "!=")


def settle(size: Size) -> Size:
    """Make an extent of 0 or 1 a constant: those two broadcast and stride unlike any other."""
    return int(size) if isinstance(size, Symbolic) and size <= 1 else size


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


def example(size: Size) -> int:
    """The value that a size had when it was traced. Use it to tune, never to decide meaning."""
    return sum(factor * math.prod(s.example for s in symbols) for symbols, factor in _terms(size))


def symbols_in(value: object) -> Iterator[Symbol]:
    """The symbols in a size, or in tuples of sizes nested to any depth."""
    if isinstance(value, Symbolic):
        for monomial, _ in value.terms:
            yield from monomial
    elif isinstance(value, tuple):
        for item in value:
            yield from symbols_in(item)


def substitute(value: Any, bindings: Mapping[Symbol, int]) -> Any:
    """Give every size in `value` (as for `symbols_in`) its value for one call."""
    if isinstance(value, Symbolic):
        return sum(factor * math.prod(bindings[s] for s in each) for each, factor in value.terms)
    if isinstance(value, tuple):
        return tuple.__new__(type(value), (substitute(item, bindings) for item in value))
    return value


def _terms(size: Size) -> tuple[tuple[Monomial, int], ...]:
    return size.terms if isinstance(size, Symbolic) else (((), operator.index(size)),)


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Size:
    factors: dict[Monomial, int] = {}
    for monomial, factor in terms:
        factors[monomial] = factors.get(monomial, 0) + factor
    kept = tuple(sorted(term for term in factors.items() if term[1]))
    return Symbolic(kept) if any(monomial for monomial, _ in kept) else factors.get((), 0)


def _decide(difference: Size, test: Callable[[int, int], bool], yes: str, no: str) -> bool:
    if not isinstance(difference, Symbolic):
        return test(difference, 0)
    answer = test(example(difference), 0)
    constant = dict(difference.terms).get((), 0)
    assumption = f"{difference - constant} {yes if answer else no} {-constant}"
    next(symbols_in(difference)).assumptions[assumption] = None
    return answer


def _quotient(dividend: Size, divisor: Size) -> Size:
    """Divide term by term where that is exact; otherwise the quotient is a new symbol."""
    value = example(dividend) // example(divisor)
    (symbols, factor), *more = _terms(divisor)
    exact = [(_without(monomial, symbols), each) for monomial, each in _terms(dividend)]
    if not more and all(rest is not None and each % factor == 0 for rest, each in exact):
        equal(divisor, 0)
        return _collect((rest or (), each // factor) for rest, each in exact)
    assumptions = next(symbols_in((dividend, divisor))).assumptions
    return Symbolic.of(Symbol(f"(({dividend}) // ({divisor}))", value, assumptions))


def _without(monomial: Monomial, divisor: Monomial) -> Monomial | None:
    rest = list(monomial)
    for symbol in divisor:
        if symbol not in rest:
            return None
        rest.remove(symbol)
    return tuple(rest)
