"""Walks a graph and its regions, and adds the ONNX form of each node."""

from collections.abc import Sequence
from typing import Any

from stillframe.ir.graph import Graph, Node, parameter, reachable, result
from stillframe.ir.op import Elementwise
from stillframe.ir.ops.control import cond, loop, require
from stillframe.ir.sizes import symbols_in
from stillframe.ir.types import BOOL, INDEX
from stillframe.onnx_export.builder import FLAG, NUMBER, Body, Builder, NoForm, Value
from stillframe.onnx_export.elementwise import elementwise
from stillframe.onnx_export.ops import FORMS


def lower(b: Builder, graph: Graph, inputs: Sequence[Value]) -> list[Value]:
    values: dict[Node, Any] = dict(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        b.origin, operands = node.origin, [values[each] for each in node.inputs]
        if node.op is result:
            values[node] = operands[0][node.attrs["index"]]
        elif node.op is cond:
            values[node] = _branch(b, node, *operands)
        elif node.op is loop:
            values[node] = _loop(b, node, operands)
        else:
            values[node] = _plain(b, node, operands)
    outputs = [values[node] for node in graph.outputs]
    for check in graph.checks:
        if outputs and check.op is require and _is_about_sizes(b, check.inputs[0]):
            b.origin = check.origin
            outputs[0] = _only_if(b, values[check.inputs[0]], outputs[0])
    return outputs


def _is_about_sizes(b: Builder, condition: Node) -> bool:
    """The graph would give other values than the function for inputs that fail such a check."""
    reads_data = reachable([condition], lambda node: node.op is not parameter)[1]
    return not reads_data and set(Graph((), (condition,)).symbols) <= b.free


def _only_if(b: Builder, condition: Value, x: Value) -> Any:
    """ONNX cannot raise, but an index out of range is an error, which shows the node's name."""
    zero = b.fresh(INDEX, "unsupported_input_sizes")
    b.step("Gather", [b.const([0]), b.cast(~condition, INDEX)], zero)
    return b.emit("Reshape", x, b.emit("Shape", x, dtype=INDEX) + zero, allowzero=1)


def _plain(b: Builder, node: Node, operands: list[Value]) -> Any:
    try:
        for dtype in [each.dtype for each in operands] + [each.dtype for each in node.types]:
            if dtype.kind == "c" or dtype.itemsize > 8:
                raise NoForm(f"arithmetic in {dtype}")
        if isinstance(node.op, Elementwise):
            return elementwise(b, node, *operands)
        if node.op.name not in FORMS:
            raise NoForm(node.op.name)
        return FORMS[node.op.name](b, node, *operands)
    except NoForm as problem:
        results = [b.fresh(each.dtype) for each in node.types]
        b.step(problem, operands, *results)
        return results[0] if node.has_one_result else results


def _branch(b: Builder, node: Node, predicate: Value, *captured: Value) -> list[Value]:
    def arm(region: Graph) -> Body:
        with b.nested() as body:
            for value, output in zip(lower(b, region, captured), region.outputs):
                b.output(value, output.type)
        return body

    yes, no = map(arm, node.regions)
    results = [b.fresh(each.dtype) for each in node.types]
    b.step("If", [predicate], *results, then_branch=yes, else_branch=no)
    return results


def _loop(b: Builder, node: Node, operands: list[Value]) -> list[Value]:
    """Loop does not tell how often it ran, so the number of passes is carried too."""
    (region,), carried, count = node.regions, node.attrs["carried"], node.attrs["count"]
    index, passes = symbols_in((node.attrs["index"], node.attrs["passes"]))
    with b.nested() as body:
        b.symbols[index], _, done = map(b.input, (NUMBER, FLAG, NUMBER))
        state = [b.input(each) for each in node.types[:carried]]
        again, *values = lower(b, region, [*state, *operands[carried:]])
        b.output(again, FLAG)
        b.output(done + 1, NUMBER)
        for value, output in zip(values, region.outputs[1:]):
            b.output(value, output.type)
    limit = None if count is None else b.size(count)
    starts = [limit, b.const(True, BOOL), b.const(0), *operands[:carried]]
    b.symbols[passes], results = b.fresh(INDEX), [b.fresh(each.dtype) for each in node.types]
    b.step("Loop", starts, b.symbols[passes], *results, body=body)
    # After no pass at all, a runtime does not know the shape of what would have been stacked.
    stacks = (b.reshape(x, type.shape) for x, type in zip(results[carried:], node.types[carried:]))
    return [*results[:carried], *stacks]
