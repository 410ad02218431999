"""Runs a graph op by op on NumPy or CuPy. Native code is tested against this."""

import functools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from stillframe.ir.graph import Graph, Node, result
from stillframe.ir.op import View
from stillframe.ir.ops.indexing import scatter
from stillframe.ir.ops.views import update
from stillframe.ir.sizes import Symbol
from stillframe.kernels.executable import GraphFailed, bound_attrs


class ArrayProgram:
    def __init__(self, graph: Graph, xp: Any) -> None:
        self.graph, self.xp = graph, xp
        self.regions = {
            n: [ArrayProgram(r, xp) for r in n.regions] for n in graph.nodes if n.regions
        }
        owner = {node: node for node in graph.inputs}  # whose memory a value shows
        last_use: dict[Node, Node | None] = {}
        last_reader: dict[Node, Node | None] = {}  # of an owner's memory, through any view
        for node in graph.nodes:
            shares = isinstance(node.op, View) or node.op is result
            owner[node] = owner[node.inputs[0]] if shares else node
            for operand in (node, *node.inputs):
                last_use[operand] = last_reader[owner[operand]] = node
        for root in graph.roots:
            last_use[root] = last_reader[owner[root]] = None
        self.dying: defaultdict[Node | None, list[Node]] = defaultdict(list)
        for value, user in last_use.items():
            self.dying[user].append(value)

        def is_own(node: Node) -> bool:
            return owner[node] is node and node not in graph.inputs

        self.in_place = {
            node
            for node in graph.nodes
            if node.op in (update, scatter)
            and is_own(node.inputs[0])
            and last_reader[node.inputs[0]] is node
            and all(owner[other] is not node.inputs[0] for other in node.inputs[1:])
        }
        self.results = (*graph.outputs, *graph.writes.values())
        uses = Counter(self.results)
        self.needs_copy = [not is_own(node) or uses[node] > 1 for node in self.results]

    def __call__(self, *args: Any) -> tuple[Any, ...]:
        graph = self.graph
        try:
            results = self._run(dict(zip(graph.symbols, args[len(graph.inputs) :])), *args)
        except Exception as error:
            raise GraphFailed from error
        for target, value in zip(graph.writes, results[len(graph.outputs) :]):
            args[graph.inputs.index(target)][...] = value
        return tuple(results[: len(graph.outputs)])

    def _run(self, sizes: Mapping[Symbol, int], *args: Any) -> Sequence[Any]:
        xp, values = self.xp, dict(zip(self.graph.inputs, args))
        for node in self.graph.nodes:
            attrs = bound_attrs(node, sizes)
            if node in self.regions:
                attrs = {"regions": [functools.partial(r._run, sizes) for r in self.regions[node]]}
            elif node in self.in_place:
                attrs = attrs | {"in_place": True}
            value = node.op.array(xp, *(values[operand] for operand in node.inputs), **attrs)
            if not isinstance(node.op, View) and node.types[:1] == (node.type,):
                value = xp.asarray(value, order="C")
            values[node] = value
            for dead in self.dying.get(node, ()):
                del values[dead]
        copies = zip(self.results, self.needs_copy)
        return [values[node].copy() if copy else values[node] for node, copy in copies]
