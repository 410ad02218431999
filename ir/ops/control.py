"""Branches, loops, and the checks and bindings that the code after them relies on."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from stillframe.ir.graph import Graph, Node, extract, parameter, reachable, result
from stillframe.ir.op import Elementwise, Op
from stillframe.ir.scalar import Element, Emitter
from stillframe.ir.sizes import Size, Symbolic
from stillframe.ir.types import BOOL, INDEX, ArrayType, same_shape


def _require_array(xp: Any, condition: Any) -> Any:
    if not condition.all():
        raise ValueError("something that the trace took for granted does not hold")
    return condition.copy()


def _require_scalar(k: Emitter, condition: Element) -> Element:
    k.fail(~condition)
    return condition


require = Elementwise(
    name="require",
    infer=lambda condition: condition,
    array=_require_array,
    scalar=_require_scalar,
    may_fail=True,
)


def _bind_type(value: ArrayType, symbol: Symbolic) -> ArrayType:
    if value != ArrayType(INDEX, ()):
        raise TypeError(f"a size must be one int64, not {value}")
    return value


def _bind_array(xp: Any, value: Any, symbol: Callable[[int], None]) -> Any:
    symbol(int(value))  # for each symbol that an op binds, the back end passes its setter
    return value.copy()


bind = Op(name="bind", infer=_bind_type, array=_bind_array, binds=("symbol",), may_fail=True)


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


def _loop_type(
    *operands: ArrayType,
    regions: tuple[Graph],
    carried: int,
    count: Size | None,
    index: Symbolic,
    passes: Symbolic,
) -> tuple[ArrayType, ...]:
    (body,) = regions
    again, *outputs = (node.type for node in body.outputs)
    if again != ArrayType(BOOL, ()):
        raise TypeError(f"a condition must be one bool, not {again}")
    if [node.dtype for node in body.inputs] != [each.dtype for each in operands]:
        raise TypeError("a region's parameters must match what the loop carries and captures")
    before = [node.type for node in body.inputs[:carried]]
    for old, new in zip(before, outputs):
        if old.dtype != new.dtype or not same_shape(old.shape, new.shape):
            raise TypeError(f"a pass takes {old} and gives {new}")
    return (*before, *(ArrayType(dtype, (passes, *shape)) for dtype, shape in outputs[carried:]))


def _loop_array(
    xp: Any,
    *operands: Any,
    regions: Sequence[Any],
    carried: int,
    count: int | None,
    index: Callable[[int], None],
    passes: Callable[[int], None],
) -> list[Any]:
    (body,) = regions
    state, captured = [each.copy() for each in operands[:carried]], operands[carried:]
    stacks = [[xp.empty((0, *shape), dtype)] for dtype, shape in body.output_types[1 + carried :]]
    done = 0
    for done in itertools.count(1) if count is None else range(1, count + 1):
        index(done - 1)
        again, *outputs = body(*state, *captured)
        state = outputs[:carried]
        for stack, value in zip(stacks, outputs[carried:]):
            stack.append(value[None])
        if not again:
            break
    passes(done)
    return [*state, *map(xp.concatenate, stacks)]


# Runs its region with `index` counting from 0, `count` times or until the region's first output is
# false. The next `carried` outputs replace the first operands in the following pass, and their last
# values are the first results. Each remaining output is stacked over all the `passes`.
loop = Op(
    name="loop", infer=_loop_type, array=_loop_array, binds=("index", "passes"), may_fail=True
)


def results_of(node: Node) -> list[Node]:
    return [Node(result, node, index=index) for index in range(len(node.types))]


def _is_source(node: Node) -> bool:
    return not node.inputs and not node.may_fail


def _captured(roots: Sequence[Node], inside: Callable[[Node], bool]) -> list[Node]:
    """The outer nodes that a region reads. It makes its own constants."""
    return reachable(roots, lambda n: n.op is not parameter and (inside(n) or _is_source(n)))[1]


def branch(
    predicate: Node,
    outputs: Sequence[Sequence[Node]],
    checks: Sequence[Sequence[Node]],
    inside: Callable[[Node], bool],
) -> tuple[Node, list[Node]]:
    """Move the nodes `inside` two arms into a `cond`. Returns it and its results."""
    captured = _captured([node for nodes in (*outputs, *checks) for node in nodes], inside)
    regions = tuple(extract(each, captured, checked) for each, checked in zip(outputs, checks))
    node = Node(cond, predicate, *captured, regions=regions)
    return node, results_of(node)


def repeat(
    given: dict[Node, Node],
    outputs: Sequence[Node],
    checks: Sequence[Node],
    inside: Callable[[Node], bool],
    carried: int,
    **attrs: Any,
) -> Node:
    """Move the nodes `inside` one pass into a `loop`.

    `given` has the outer value of each parameter that the pass was traced on, the carried first.
    """
    read = _captured([*outputs, *checks], inside)
    parameters = list(dict.fromkeys([*list(given)[:carried], *read]))
    body, operands = extract(outputs, parameters, checks), (given.get(p, p) for p in parameters)
    return Node(loop, *operands, regions=(body,), carried=carried, **attrs)
