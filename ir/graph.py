"""Nodes and graphs.

A node is an immutable value that points at its operands and belongs to no graph. A graph is the
nodes that its roots reach, so dead code is never in one. A region is a graph held in an attribute;
it sees outer values only through its own parameters.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from stillframe.ir import printer
from stillframe.ir.op import Op
from stillframe.ir.sizes import Shape, Symbol, leaves_in
from stillframe.ir.types import ArrayType, DType

_serials = itertools.count()

# The user's file, line and function, which the nodes made from now on take as theirs.
origin: ContextVar[tuple[str, int, str] | None] = ContextVar("origin", default=None)


def next_serial() -> int:
    """A number above that of every node made so far, and below that of every later one."""
    return next(_serials)


class Node:
    __slots__ = ("attrs", "inputs", "op", "origin", "serial", "type")

    def __init__(self, op: Op, /, *inputs: Node, **attrs: Any) -> None:
        self.op = op
        self.inputs = inputs
        self.attrs = attrs
        self.type: Any = op.infer(*(node.type for node in inputs), **attrs)
        self.serial, self.origin = next_serial(), origin.get()

    def on(self, inputs: Iterable[Node]) -> Node:
        """The same operation on other operands of the same types."""
        copy = object.__new__(Node)
        copy.op, copy.inputs, copy.attrs = self.op, tuple(inputs), self.attrs
        copy.type, copy.serial, copy.origin = self.type, next_serial(), self.origin
        return copy

    @property
    def types(self) -> tuple[ArrayType, ...]:
        """The type of each result. Most nodes have one; the others are read through `result`."""
        return (self.type,) if isinstance(self.type, ArrayType) else self.type

    @property
    def has_one_result(self) -> bool:
        return isinstance(self.type, ArrayType)

    @property
    def dtype(self) -> DType:
        dtype: DType = self.type.dtype
        return dtype

    @property
    def shape(self) -> Shape:
        shape: Shape = self.type.shape
        return shape

    @property
    def regions(self) -> tuple[Graph, ...]:
        regions: tuple[Graph, ...] = self.attrs.get("regions", ())
        return regions

    @property
    def may_fail(self) -> bool:
        return self.op.may_fail or any(region.checks for region in self.regions)

    def __repr__(self) -> str:
        return f"<{self.op}: {', '.join(map(str, self.types))}>"


def _unbound(*_: object, **__: object) -> None:
    raise AssertionError("a parameter gets its value from the caller")


# `strides` is None for row-major memory.
parameter = Op(name="parameter", infer=lambda type, strides=None: type, array=_unbound)

result = Op(
    name="result",
    infer=lambda types, index: types[index],
    array=lambda xp, results, index: results[index],
)


@dataclass(frozen=True, eq=False)
class Graph:
    """A function from arrays to fresh row-major arrays.

    `writes` gives the final value of each input that the call overwrites. `checks` are the nodes
    that may fail, or that bind a symbol for later nodes. When one fails, the call has no result
    and writes nothing.
    """

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    writes: Mapping[Node, Node] = field(default_factory=dict)
    checks: tuple[Node, ...] = ()

    @property
    def roots(self) -> tuple[Node, ...]:
        return (*self.outputs, *self.writes.values(), *self.checks)

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        """The live nodes other than parameters, in program order."""
        return tuple(reachable(self.roots, lambda node: node.op is not parameter)[0])

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        """The sizes whose values a call passes after its arrays."""
        nodes = list(self.walk())
        mentions = tuple((node.type, *node.attrs.values()) for node in nodes)
        bound = tuple(node.attrs[name] for node in nodes for name in node.op.binds)
        return tuple(sorted(set(leaves_in(mentions)) - set(leaves_in(bound))))

    def __str__(self) -> str:
        return printer.to_text(self)

    def walk(self) -> Iterator[Node]:
        """Every parameter and node, those of nested regions included."""
        yield from self.inputs
        for node in self.nodes:
            yield node
            for region in node.regions:
                yield from region.walk()


def reachable(
    roots: Iterable[Node], inside: Callable[[Node], bool]
) -> tuple[list[Node], list[Node]]:
    """The nodes that `roots` reach while staying `inside`, and the outer nodes that they touch."""
    seen: dict[Node, bool] = {}
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node not in seen:
            seen[node] = inside(node)
            if seen[node]:
                pending.extend(node.inputs)
    ordered = sorted(seen, key=lambda node: node.serial)
    return [node for node in ordered if seen[node]], [node for node in ordered if not seen[node]]


def extract(
    outputs: Sequence[Node], captured: Sequence[Node], checks: Sequence[Node] = ()
) -> Graph:
    """Copy what computes `outputs` from `captured` into a graph with a parameter for each."""
    copies = {node: Node(parameter, type=node.type) for node in captured}
    inputs = tuple(copies.values())
    copy_into(copies, (*outputs, *checks), lambda node: True)
    failing = tuple(node for node in copies.values() if node.may_fail)
    return Graph(inputs, tuple(copies[node] for node in outputs), {}, failing)


def copy_into(
    copies: dict[Node, Node], roots: Iterable[Node], inside: Callable[[Node], bool]
) -> None:
    """Add a copy of each node `inside` that `roots` need, on the replacements already there."""
    for node in reachable(roots, lambda node: node not in copies and inside(node))[0]:
        copies[node] = node.on(copies.get(each, each) for each in node.inputs)
