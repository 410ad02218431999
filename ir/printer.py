"""Graphs as text and as Graphviz source."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stillframe.ir.graph import Graph, Node


def to_text(graph: Graph) -> str:
    return "\n".join(_lines(graph, _number(graph), "graph"))


def to_dot(graphs: list[Graph]) -> str:
    lines = ["digraph {", "  node [shape=box];"]
    for index, graph in enumerate(graphs):
        lines.append(f'  subgraph cluster_{index} {{ label="graph {index}";')
        for node in graph.walk():
            label = f"{_operation(node, [])}\n{_types(node)}"
            escaped = label.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
            lines.append(f'    n{node.serial} [label="{escaped}"];')
            sources = [*node.inputs, *(root for region in node.regions for root in region.roots)]
            lines += [f"    n{source.serial} -> n{node.serial};" for source in sources]
        lines.append("  }")
    return "\n".join([*lines, "}"])


def _number(graph: Graph) -> dict[Node, str]:
    """Scalar constants are written where they are used; every other value gets a number."""
    shown = {node: node.op.show(**node.attrs) for node in graph.walk() if node.op.show}
    scalars = {node: text for node, text in shown.items() if text is not None}
    others = (node for node in graph.walk() if node not in scalars)
    return scalars | {node: f"%{number}" for number, node in enumerate(others)}


def _lines(graph: Graph, names: dict[Node, str], title: str) -> Iterator[str]:
    yield f"{title}({', '.join(f'{names[node]}: {node.type}' for node in graph.inputs)}):"
    for node in graph.nodes:
        if names[node].startswith("%"):
            operation = _operation(node, [names[operand] for operand in node.inputs])
            yield f"  {names[node]}: {_types(node)} = {operation}"
        for region in node.regions:
            yield from (f"    {line}" for line in _lines(region, names, "region"))
    for target, value in graph.writes.items():
        yield f"  {names[target]} <- {names[value]}"
    yield f"  return {', '.join(names[node] for node in graph.outputs)}".rstrip()


def _types(node: Node) -> str:
    return ", ".join(map(str, node.types))


def _operation(node: Node, operands: list[str]) -> str:
    if node.op.show and (text := node.op.show(**node.attrs)):
        return text
    shown = (f"{k}={v}" for k, v in node.attrs.items() if k not in ("regions", "type", "data"))
    return f"{node.op}({', '.join((*operands, *shown))})"
