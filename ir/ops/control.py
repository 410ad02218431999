"""Ops that hold regions."""

from collections.abc import Callable, Sequence
from typing import Any

from stillframe.ir.graph import Graph, Node, extract, reachable, result
from stillframe.ir.op import Op
from stillframe.ir.types import BOOL, ArrayType, same_shape


def _cond_type(
    predicate: ArrayType, *captured: ArrayType, regions: tuple[Graph, Graph]
) -> tuple[ArrayType, ...]:
    if predicate != ArrayType(BOOL, ()):
        raise TypeError(f"a condition must be one bool, not {predicate}")
    for region in regions:
        if [node.dtype for node in region.inputs] != [each.dtype for each in captured]:
            raise TypeError("a region's parameters must match what the branch captures")
    for a, b in zip(regions[0].outputs, regions[1].outputs, strict=True):
        if a.dtype != b.dtype or not same_shape(a.shape, b.shape):
            raise TypeError(f"one arm gives {a.type} and the other {b.type}")
    return tuple(node.type for node in regions[0].outputs)


def _cond_array(xp: Any, predicate: Any, *captured: Any, regions: Sequence[Any]) -> Any:
    return regions[0 if predicate else 1](*captured)  # the back end has made them callable


cond = Op(name="cond", infer=_cond_type, array=_cond_array)


def branch(
    predicate: Node,
    outputs: Sequence[Sequence[Node]],
    checks: Sequence[Sequence[Node]],
    inside: Callable[[Node], bool],
) -> tuple[Node, list[Node]]:
    """Move the nodes `inside` two arms into a `cond`. Returns it and its results."""
    _, captured = reachable((node for nodes in (*outputs, *checks) for node in nodes), inside)
    regions = tuple(extract(each, captured, checked) for each, checked in zip(outputs, checks))
    node = Node(cond, predicate, *captured, regions=regions)
    return node, [Node(result, node, index=index) for index in range(len(node.types))]
