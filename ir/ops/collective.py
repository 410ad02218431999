"""The one op with an effect outside its graph: an exchange of arrays with other processes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from stillframe.ir.graph import Graph
from stillframe.ir.op import Op


@dataclass(frozen=True, eq=False, repr=False)
class Exchange:
    """Equal only to itself, so that two nodes are never merged, even on the same operands."""

    name: str
    run: Callable[[Sequence[Any]], Sequence[Any]]

    def __repr__(self) -> str:
        return self.name


# Gives a result of the type of each operand. As a check it is never dropped, it keeps its order
# among the other checks, and it starts only once all those before it have passed.
collective = Op(
    name="collective",
    infer=lambda *types, exchange: types,
    array=lambda xp, *arrays, exchange: tuple(exchange.run(arrays)),
    may_fail=True,
)


def communicates(graph: Graph) -> bool:
    return any(node.op is collective for node in graph.checks)
