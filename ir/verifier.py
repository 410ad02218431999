"""Checks the invariants that back ends rely on."""

from stillframe.ir.graph import Graph, Node, parameter, result
from stillframe.ir.op import View
from stillframe.ir.ops.indexing import check_index, gather, positions, scatter
from stillframe.ir.types import ArrayType, same_shape


class InvalidGraph(Exception):
    pass


def verify(graph: Graph, nested: bool = False) -> None:
    _require(all(node.op is parameter for node in graph.inputs), "an input is not a parameter")
    _require(len(set(graph.inputs)) == len(graph.inputs), "an input is listed twice")
    _require(not (nested and graph.writes), "a region writes to its inputs")
    defined, checks = set(graph.inputs), set(graph.checks)
    for node in graph.nodes:
        _require(defined.issuperset(node.inputs), "{} reads a value from outside its graph", node)
        _require(not node.may_fail or node in checks, "{} may fail but is not a check", node)
        _verify_operands(node)
        for region in node.regions:
            verify(region, nested=True)
        defined.add(node)
    _require(defined.issuperset(graph.roots), "a result comes from outside its graph")
    for target, value in graph.writes.items():
        _require(target in graph.inputs, "{} is written but is not an input", target)
        fits = target.dtype == value.dtype and same_shape(target.shape, value.shape)
        _require(fits, "{} is written to {}", value, target)


def _verify_operands(node: Node) -> None:
    for operand in node.inputs:
        single = isinstance(operand.type, ArrayType)
        _require(single != (node.op is result), "{} cannot take {}", node, operand)
    try:
        inferred = node.op.infer(*(operand.type for operand in node.inputs), **node.attrs)
    except (TypeError, ValueError, IndexError) as error:
        raise InvalidGraph(f"{node}: {error}") from error
    _require(inferred == node.type, "{} should have type {}", node, inferred)
    if node.op in (gather, scatter):
        for index in node.inputs[len(node.op.grads) :]:
            _require(_is_checked(index), "{} has an unchecked index", node)


def _is_checked(index: Node) -> bool:
    """A parameter was checked by the graph that saved or captured it."""
    while isinstance(index.op, View) or index.op is result:
        index = index.inputs[0]
    return index.op in (check_index, positions, parameter)


def _require(holds: bool, problem: str, *subjects: object) -> None:
    if not holds:
        raise InvalidGraph(problem.format(*subjects))
