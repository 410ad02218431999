"""Graph simplification: exact rewrites, common subexpressions and dead code."""

from collections import defaultdict
from collections.abc import Callable
from typing import TypeAlias

from stillframe.ir.graph import Graph, Node, origin, result
from stillframe.ir.op import Op
from stillframe.ir.ops.control import cond, loop
from stillframe.ir.ops.elementwise import accumulate, cast, where
from stillframe.ir.ops.indexing import scatter
from stillframe.ir.ops.reductions import matmul, transposed
from stillframe.ir.ops.sources import constant
from stillframe.ir.ops.views import broadcast, follow, permute, reshape, select, update

# Returns a simpler node with the same value, or None.
Rewrite: TypeAlias = Callable[[Node], Node | None]

_REWRITES: defaultdict[Op, list[Rewrite]] = defaultdict(list)


def simplify(graph: Graph) -> Graph:
    """An equivalent graph in which no value is computed twice. Orphaned nodes drop out."""
    latest = {node: node for node in graph.inputs}
    known: dict[object, Node] = {}

    def intern(op: Op, inputs: tuple[Node, ...], attrs: dict[str, object]) -> Node:
        key = (op, inputs, *sorted(attrs.items()))
        if key not in known:
            node = Node(op, *inputs, **attrs)
            simpler = next(filter(None, (rewrite(node) for rewrite in _REWRITES[op])), None)
            known[key] = node if simpler is None else adopt(simpler, since=node.serial)
        return known[key]

    def adopt(node: Node, since: int) -> Node:
        if node.serial < since:
            return node
        return intern(node.op, tuple(adopt(each, since) for each in node.inputs), node.attrs)

    read = {(node.inputs[0], node.attrs["index"]) for node in graph.nodes if node.op is result}
    kept: dict[Node, list[int]] = {}  # the results of each loop, less the stacks that nobody reads
    for node in graph.nodes:
        attrs, regions = node.attrs, node.regions
        origin.set(node.origin)
        if node.op is loop:
            (body,), results = regions, range(len(node.types))
            kept[node] = [at for at in results if at < attrs["carried"] or (node, at) in read]
            outputs = body.outputs[0], *(body.outputs[1 + at] for at in kept[node])
            regions = (Graph(body.inputs, outputs, checks=body.checks),)
        elif node.op is result and node.inputs[0] in kept:
            attrs = {"index": kept[node.inputs[0]].index(attrs["index"])}
        if regions:
            attrs = attrs | {"regions": tuple(map(simplify, regions))}
        latest[node] = intern(node.op, tuple(latest[n] for n in node.inputs), attrs)
    return Graph(
        graph.inputs,
        tuple(latest[node] for node in graph.outputs),
        {to: latest[node] for to, node in graph.writes.items() if latest[node] is not to},
        tuple(dict.fromkeys(latest[node] for node in graph.checks)),
    )


def _rewrites(*ops: Op) -> Callable[[Rewrite], Rewrite]:
    def register(rewrite: Rewrite) -> Rewrite:
        for op in ops:
            _REWRITES[op].append(rewrite)
        return rewrite

    return register


@_rewrites(cast, reshape, broadcast)
def drop_unchanged_type(node: Node) -> Node | None:
    """These ops change only the type. Values have no identity here, so a copy is its source."""
    return node.inputs[0] if node.inputs[0].type == node.type else None


@_rewrites(reshape, broadcast)
def keep_last_shape(node: Node) -> Node | None:
    """Either op, applied twice, depends only on the final shape."""
    (inner,) = node.inputs
    return Node(node.op, *inner.inputs, **node.attrs) if inner.op is node.op else None


@_rewrites(permute)
def merge_permutes(node: Node) -> Node | None:
    """Two axis shuffles are one, and the shuffle that moves nothing is none."""
    (inner,), axes = node.inputs, node.attrs["to"]
    if axes == tuple(range(len(axes))):
        return inner
    if inner.op is not permute:
        return None
    return Node(permute, *inner.inputs, to=tuple(inner.attrs["to"][axis] for axis in axes))


@_rewrites(permute)
def transpose_factors(node: Node) -> Node | None:
    """(aᵀ b)ᵀ is bᵀ a, with the same sums. A weight's gradient then comes out in its own layout."""
    (inner,), axes = node.inputs, node.attrs["to"]
    if inner.op is not matmul or axes != transposed(2) or inner.inputs[0].op is not permute:
        return None
    return Node(matmul, *(Node(permute, factor, to=axes) for factor in reversed(inner.inputs)))


@_rewrites(update)
def drop_write_back(node: Node) -> Node | None:
    """`x[k] += y` ends by writing `x[k]` over itself, which changes nothing."""
    base, value = node.inputs
    for op, to in reversed(node.attrs["path"]):
        if value.op is not op or value.attrs["to"] != to:
            return None
        (value,) = value.inputs
    return base if value is base else None


@_rewrites(update)
def overwrite_whole(node: Node) -> Node | None:
    """A write to every element, in order, leaves nothing of the old version."""
    base, value = node.inputs
    shape = base.shape
    for op, to in node.attrs["path"]:
        if op is reshape:
            shape = to
        elif op is not select or to != tuple((0, size, 1) for size in shape):
            return None
    return Node(reshape, Node(broadcast, value, to=shape), to=base.shape)


@_rewrites(accumulate)
def accumulate_in_place(node: Node) -> Node | None:
    """The gradient of a part of an array is zero elsewhere, so only that part need be added."""
    for total, term in (node.inputs, node.inputs[::-1]):
        if term.op is update and _is_zeros(term.inputs[0]):
            path = term.attrs["path"]
            part = Node(accumulate, follow(path, total, Node), term.inputs[1])
            return Node(update, total, part, path=path)
        if term.op is scatter and term.attrs["add"] and _is_zeros(term.inputs[0]):
            return Node(scatter, total, *term.inputs[1:], add=True)
    return None


def _is_zeros(node: Node) -> bool:
    node = node.inputs[0] if node.op is broadcast else node
    return node.op is constant and not any(node.attrs["data"])


@_rewrites(result)
def choose_between_scalars(node: Node) -> Node | None:
    """Where neither arm computes a scalar, but only hands one on, no branch is needed for it."""
    (branch,) = node.inputs
    if branch.op is not cond or node.shape:
        return None
    choices = []
    for arm in branch.regions:
        value = arm.outputs[node.attrs["index"]]
        if value.inputs or (value.op is not constant and value not in arm.inputs):
            return None
        choices.append(
            value.on(()) if value.op is constant else branch.inputs[1 + arm.inputs.index(value)]
        )
    return Node(where, branch.inputs[0], *choices)
