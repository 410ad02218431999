"""Graphs as text and as Graphviz source."""

from __future__ import annotations

import linecache
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stillframe.ir.graph import Graph, Node


def to_text(graph: Graph, with_origins: bool = False) -> str:
    """`with_origins` puts the user's line, as a comment, above the nodes that came from it."""
    return "\n".join(map(printable, _lines(graph, _number(graph), "graph", with_origins)))


def to_dot(graphs: list[Graph]) -> str:
    """Each graph is a cluster, and each region a cluster inside it."""
    lines = ["digraph {", "  node [shape=box];"]
    for index, graph in enumerate(graphs):
        lines += _cluster(graph, f"g{index}", f"graph {index}", nested=False)
    return "\n".join([*lines, "}"])


def printable(text: str) -> str:
    """Without the characters that would end a line, steer a terminal or fail to encode."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def place(origin: tuple[str, int, str]) -> str:
    filename, line, function = origin
    return printable(f"{os.path.basename(filename)}:{line}, in {function}")


def quote(origin: tuple[str, int, str]) -> str:
    """The place, and the text of its line if that can be read."""
    source = printable(linecache.getline(*origin[:2]).strip())
    return f"{place(origin)}: {source}" if source else place(origin)


def _cluster(graph: Graph, name: str, title: str, nested: bool) -> list[str]:
    ids = {node: f"{name}_{at}" for at, node in enumerate((*graph.inputs, *graph.nodes))}
    lines = [f"label={_label(title)};"]
    for at, node in enumerate(graph.inputs):
        lines.append(f"{ids[node]} [shape=ellipse, label={_label(f'input {at}', _types(node))}];")
    for node in graph.nodes:
        where = [place(node.origin)] if node.origin and node.inputs else []
        lines.append(f"{ids[node]} [label={_label(_operation(node, []), _types(node), *where)}];")
        lines += [f"{ids[operand]} -> {ids[node]};" for operand in node.inputs]
        titles = ("if true", "if false") if len(node.regions) == 2 else ("each pass",)
        for at, region in enumerate(node.regions):
            lines += _cluster(region, f"{ids[node]}r{at}", titles[at], nested=True)
    lines.append(f"{name}_end [shape=ellipse, label={_label('yield' if nested else 'return')}];")
    lines += [f"{ids[node]} -> {name}_end;" for node in graph.outputs]
    for target, value in graph.writes.items():
        lines.append(f'{ids[value]} -> {ids[target]} [label="write", constraint=false];')
    # Outside the regions' clusters, or Graphviz would draw the node inside them.
    for node in graph.nodes:
        for at in range(len(node.regions)):
            lines.append(f"{ids[node]}r{at}_end -> {ids[node]} [style=dashed];")
    indent = "" if nested else "  "
    lines = [f"subgraph cluster_{name} {{", *(f"  {line}" for line in lines), "}"]
    return [indent + line for line in lines]


def _label(*lines: str) -> str:
    """Graphviz reads backslash codes and HTML entities in a label."""
    escapes = {ord("\\"): "\\\\", ord('"'): '\\"', ord("&"): "&amp;"}
    return '"' + "\\n".join(printable(line).translate(escapes) for line in lines) + '"'


def _number(graph: Graph) -> dict[Node, str]:
    """Scalar constants are written where they are used; every other value gets a number."""
    shown = {node: node.op.show(**node.attrs) for node in graph.walk() if node.op.show}
    scalars = {node: text for node, text in shown.items() if text is not None}
    others = (node for node in graph.walk() if node not in scalars)
    return scalars | {node: f"%{number}" for number, node in enumerate(others)}


def _lines(graph: Graph, names: dict[Node, str], title: str, with_origins: bool) -> Iterator[str]:
    origin = None
    yield f"{title}({', '.join(f'{names[node]}: {node.type}' for node in graph.inputs)}):"
    for node in graph.nodes:
        if names[node].startswith("%"):
            if with_origins and node.origin and node.origin != origin:
                origin = node.origin
                yield f"  # {quote(origin)}"
            operation = _operation(node, [names[operand] for operand in node.inputs])
            yield f"  {names[node]}: {_types(node)} = {operation}"
        for region in node.regions:
            yield from (f"    {line}" for line in _lines(region, names, "region", with_origins))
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
