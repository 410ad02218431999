"""Sizes: integers, or polynomials over symbols.

`==` on sizes compares their form and never guards. A question about their *values* (`equal`, `<`,
`int()`) is answered from the example that was traced, and recorded as an assumption that the
translation then guards on. There is no solver.

A *local* symbol gets its value inside the graph: a loop's index, or a count of data. No guard can
see it. A question about one is settled by its bounds if possible, and else checked at run time.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, TypeAlias


class Formula(NamedTuple):
    """A function of sizes that no polynomial can express."""

    function: str  # a key of FORMULAS
    a: Size
    b: Size


# Each as a function, and as Python source.
FORMULAS: dict[str, tuple[Callable[[int, int], int], str]] = {
    "min": (min, "min({a}, {b})"),
    "max": (max, "max({a}, {b})"),
    "floordiv": (operator.floordiv, "(({a}) // ({b}))"),  # by a positive size
    "wrap": (lambda a, b: a + b * (a < 0), "({a} + ({b}) * ({a} < 0))"),  # as an index does
}


@dataclass(frozen=True, order=True)
class Symbol:
    """An integer known only at run time. Its name is a Python expression that computes it."""

    name: str
    example: int = field(compare=False)
    assumptions: dict[str, None] = field(compare=False, repr=False)  # an ordered set, shared
    rank: int = field(default=0, compare=False)  # 0, or for a local one, above those it depends on
    low: Size | None = field(default=None, compare=False)
    high: Size | None = field(default=None, compare=False)
    formula: Formula | None = field(default=None, compare=False)

    # Supplied by the runtime: has the open trace check `relation(size, 0)` when the graph runs.
    expect: ClassVar[Callable[[Size, str], None]] = staticmethod(lambda size, relation: None)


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
        return not _is_natural(self - other)

    def __le__(self, other: Size) -> bool:
        return _is_natural(other - self)

    def __gt__(self, other: Size) -> bool:
        return not self <= other

    def __ge__(self, other: Size) -> bool:
        return not self < other

    def __bool__(self) -> bool:
        return _expect(self, "not_equal") if is_local(self) else not equal(self, 0)

    def __index__(self) -> int:
        if is_local(self):
            raise TypeError("this size is known only while the graph runs")
        equal(self, example(self))
        return example(self)

    def __repr__(self) -> str:
        def term(monomial: Monomial, factor: int) -> str:
            shown = [] if factor == 1 and monomial else [str(factor)]
            return "*".join(shown + [symbol.name for symbol in monomial])

        return " + ".join(term(*each) for each in reversed(self.terms)).replace("+ -", "- ")


Size: TypeAlias = int | Symbolic
Shape: TypeAlias = tuple[Size, ...]


_ranks = itertools.count(1)
_PROOF_STEPS = 2000  # each min or max doubles the cases; what is not proved gets checked


def local(low: Size | None = None, high: Size | None = None) -> Symbolic:
    """A new local symbol, with the bounds that hold wherever it has a value."""
    typical = 2 if low is None else example(low) + 2
    if low is not None and high is not None:
        typical = max((example(low) + example(high) + 1) // 2, typical)
    rank = next(_ranks)
    return Symbolic.of(Symbol(f"n{rank}", typical, {}, rank, low, high))


def is_local(value: object) -> bool:
    return any(symbol.rank for symbol in symbols_in(value))


def equal(a: Size, b: Size) -> bool:
    """Whether two sizes that ought to be equal are, assuming so from here on."""
    difference = a - b
    if not is_local(difference):
        return _assume(difference, operator.eq, "==", "!=")
    if always(difference - 1) or always(-difference - 1):
        return False
    return _expect(difference, "equal")


def at_least(a: Size, b: Size) -> bool:
    """Likewise, whether `a >= b`, where anything else is an error."""
    if not is_local(a - b):
        return a >= b
    return always(a - b) or (not always(b - a - 1) and _expect(a - b, "greater_equal"))


def settle(size: Size) -> Size:
    """Make an extent of 0 or 1 a constant: those two broadcast and stride unlike any other.

    A local one stays as it is. Should it need to broadcast, the check from `equal` fails.
    """
    return int(size) if isinstance(size, Symbolic) and not is_local(size) and size <= 1 else size


def always(size: Size) -> bool:
    """Whether `size >= 0` follows from the bounds of its local symbols, and perhaps a guard."""
    conditions = _sufficient(size, iter(range(_PROOF_STEPS)))
    return conditions is not None and all(map(_is_natural, conditions))


def smaller(a: Size, b: Size) -> Size:
    return _extreme("min", a, b, b - a)


def larger(a: Size, b: Size) -> Size:
    return _extreme("max", a, b, a - b)


def wrapped(position: Size, extent: Size) -> Size:
    """A negative position counts from the end."""
    if is_local(position) and not always(position) and not always(-position - 1):
        return _derived(Formula("wrap", position, extent))
    return position + extent if position < 0 else position


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


def exact_quotient(dividend: Size, divisor: Size) -> Size | None:
    """Long division of polynomials, which assumes nothing. None if something is left over."""

    def leading(size: Size) -> tuple[Monomial, int]:
        return max(_terms(size), key=lambda term: (len(term[0]), term[0]))

    symbols, factor = leading(divisor)
    quotient: Size = 0
    for _ in range(2 * len(_terms(dividend)) if factor else 0):
        monomial, each = leading(dividend)
        if each == 0:
            return quotient
        rest = _without(monomial, symbols)
        if rest is None or each % factor:
            return None
        term = _collect([(rest, each // factor)])
        quotient, dividend = quotient + term, dividend - term * divisor
    return None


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


def leaves_in(value: object) -> Iterator[Symbol]:
    """The same, with each formula replaced by the symbols that it is computed from."""
    for symbol in symbols_in(value):
        yield from leaves_in(symbol.formula) if symbol.formula else (symbol,)


def evaluate(size: Size, value_of: Callable[[Symbol], Any]) -> Any:
    """A size in terms of whatever stands for its symbols: numbers, or generated code."""
    if isinstance(size, int):
        return size
    total: Any = 0
    for symbols, factor in size.terms:
        term: Any = factor
        for symbol in symbols:
            term = term * value_of(symbol)
        total = total + term
    return total


def substitute(value: Any, bindings: Mapping[Symbol, int]) -> Any:
    """Give every size in `value` (as for `symbols_in`) its value for one call."""

    def value_of(symbol: Symbol) -> int:
        if symbol.formula is None or symbol in bindings:
            return bindings[symbol]
        function, a, b = substitute(symbol.formula, bindings)
        return FORMULAS[function][0](a, b)

    if isinstance(value, Symbolic):
        return evaluate(value, value_of)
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


def _is_natural(size: Size) -> bool:
    if not is_local(size):
        return _assume(size, operator.ge, ">=", "<")
    if always(size):
        return True
    if always(-size - 1):
        return False
    answer = example(size) >= 0
    _expect(size, "greater_equal" if answer else "less")
    return answer


def _expect(size: Size, relation: str) -> bool:
    Symbol.expect(size, relation)
    return True


def _assume(difference: Size, test: Callable[[int, int], bool], yes: str, no: str) -> bool:
    if not isinstance(difference, Symbolic):
        return test(difference, 0)
    answer = test(example(difference), 0)
    constant = dict(difference.terms).get((), 0)
    assumption = f"{difference - constant} {yes if answer else no} {-constant}"
    next(symbols_in(difference)).assumptions[assumption] = None
    return answer


def _sufficient(size: Size, steps: Iterator[int]) -> list[Size] | None:
    """Sizes with no local symbol, none negative in the example, that keep `size` from being so."""
    last = max(symbols_in(size), key=lambda symbol: symbol.rank, default=None)
    if last is None or not last.rank:
        return [size] if example(size) >= 0 else None
    if next(steps, None) is None:
        return None
    parts = [(_without(monomial, (last,)), factor) for monomial, factor in _terms(size)]
    slope = _collect((rest, factor) for rest, factor in parts if rest is not None)
    if last in symbols_in(slope):
        return None
    rest = size - slope * Symbolic.of(last)
    for rising in (True, False):
        direction = _sufficient(slope if rising else -slope, steps)
        for worst in () if direction is None else _worst_cases(last, slope, rest, rising):
            found = [_sufficient(each, steps) for each in worst]
            if None not in found:
                return [each for group in (direction, *found) for each in group or ()]
    return None


def _worst_cases(symbol: Symbol, slope: Size, rest: Size, rising: bool) -> list[list[Size]]:
    """`slope * symbol + rest` is not negative if, for one of these lists, no member is."""
    if symbol.formula is None:
        bound = symbol.low if rising else symbol.high
        return [] if bound is None else [[slope * bound + rest]]
    function, a, b = symbol.formula
    if function == "floordiv":
        return [[slope * (a - b + 1 if rising else a) + rest * b + b - 1]]
    cases = [slope * each + rest for each in (a, a + b if function == "wrap" else b)]
    return [[case] for case in cases] if function == ("max" if rising else "min") else [cases]


def _derived(formula: Formula) -> Size:
    function, text = FORMULAS[formula.function]
    name, is_inner = text.format(a=formula.a, b=formula.b), is_local(formula)
    if not is_inner:  # the caller computes it
        value = function(example(formula.a), example(formula.b))
        return Symbolic.of(Symbol(name, value, next(symbols_in(formula)).assumptions))
    # The example of a local size only has to be typical, and 0 and 1 are not.
    value = max(function(example(formula.a), example(formula.b) or 1), 2)
    return Symbolic.of(Symbol(name, value, {}, next(_ranks), formula=formula))


def _extreme(function: str, a: Size, b: Size, margin: Size) -> Size:
    """`a` if the margin is not negative, else `b`."""
    if not is_local(margin):
        return a if margin >= 0 else b
    return a if always(margin) else b if always(-margin) else _derived(Formula(function, a, b))


def _quotient(dividend: Size, divisor: Size) -> Size:
    if not divisor:
        raise ZeroDivisionError("integer division by zero")
    if (exact := exact_quotient(dividend, divisor)) is not None:
        return exact
    sign = -1 if divisor < 0 else 1
    return _derived(Formula("floordiv", dividend * sign, divisor * sign))


def _without(monomial: Monomial, divisor: Monomial) -> Monomial | None:
    rest = list(monomial)
    for symbol in divisor:
        if symbol not in rest:
            return None
        rest.remove(symbol)
    return tuple(rest)
