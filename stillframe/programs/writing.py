"""From a graph that stands alone to a description and its tensors."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stillframe.ir.graph import Graph, Node
from stillframe.ir.ops.library import Arguments, Operand
from stillframe.ir.ops.views import Hop, Span
from stillframe.ir.sizes import Symbol, Symbolic
from stillframe.ir.types import ArrayType
from stillframe.programs.plain_data import dtype_name, encode
from stillframe.tracer.exporting import Slot, Standalone

_INLINE_BYTES = 64


def describe(program: Standalone) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
    writer, graph = _Writer(), program.graph
    weights = [writer.tensor(name, _as_reals(array)) for name, array in program.weights.items()]
    description = {
        "arguments": encode(program.arguments, _slot),
        "result": encode(program.result, _slot),
        "inputs": [writer.value(node.type) for node in graph.inputs],
        "weights": weights,
        "graph": writer.graph(graph),
        "symbols": writer.table,
    }
    return description, writer.tensors


def _slot(value: Any) -> Any:
    return {"slot": list(value)} if type(value) is Slot else None


def _as_reals(array: NDArray[Any]) -> NDArray[Any]:
    """safetensors has no complex128."""
    return np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array


class _Writer:
    def __init__(self) -> None:
        self.tensors: dict[str, NDArray[Any]] = {}
        self.table: list[Any] = []
        self.symbols: dict[Symbol, int] = {}

    def tensor(self, name: str, array: NDArray[Any]) -> str:
        while name in self.tensors or name == "__metadata__":
            name += "'"
        self.tensors[name] = array
        return name

    def graph(self, graph: Graph) -> dict[str, Any]:
        """Types and checks are left out: a reader must work them out for itself anyway."""
        at = {node: number for number, node in enumerate((*graph.inputs, *graph.nodes))}
        return {
            "nodes": [self.node(node, at) for node in graph.nodes],
            "outputs": [at[node] for node in graph.outputs],
            "writes": [[at[target], at[value]] for target, value in graph.writes.items()],
        }

    def node(self, node: Node, at: dict[Node, int]) -> list[Any]:
        attrs = {name: self.value(value) for name, value in node.attrs.items()}
        return [node.op.name, [at[operand] for operand in node.inputs], attrs]

    def value(self, value: Any) -> Any:
        return encode(value, self.special)

    def special(self, value: Any) -> Any:
        match value:
            case Symbolic():
                terms = value.terms
                return {"size": [[factor, *map(self.symbol, each)] for each, factor in terms]}
            case ArrayType(dtype, shape):
                return {"type": [dtype_name(dtype), self.value(shape)]}
            case Span():
                return {"span": self.value(tuple(value))}
            case Hop(op, to):
                return {"hop": [op.name, self.value(to)]}
            case Graph():
                return self.graph(value)
            case bytes() if len(value) <= _INLINE_BYTES:
                return {"bytes": value.hex()}
            case bytes():
                name = f"constant.{len(self.tensors)}"
                return {"tensor": self.tensor(name, np.frombuffer(value, np.uint8))}
            case Arguments():
                parts = tuple(value.args), value.kwargs, tuple(getattr(value, "floats", ()))
                return {"call": self.value(parts)}
            case Operand(position):
                return {"operand": position}
        return None

    def symbol(self, symbol: Symbol) -> int:
        if symbol not in self.symbols:
            formula = symbol.formula
            self.table.append(self.value(tuple(formula)) if formula else int(symbol.example))
            self.symbols[symbol] = len(self.table) - 1
        return self.symbols[symbol]
