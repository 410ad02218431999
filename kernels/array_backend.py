"""Runs a graph op by op on NumPy or CuPy. Native code is tested against this."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from stillframe.ir.graph import Graph, Node, result
from stillframe.ir.op import View
from stillframe.ir.ops.control import loop
from stillframe.ir.ops.indexing import scatter
from stillframe.ir.ops.views import select, update
from stillframe.ir.sizes import Symbol, substitute
from stillframe.kernels.executable import FAULTS, GraphFailed, bound_attrs, warn_of


class ArrayProgram:
    def __init__(self, graph: Graph, xp: Any, spare: Collection[int] = ()) -> None:
        """`spare` lists the inputs that nothing else will read, so they may be overwritten."""
        self.graph, self.xp = graph, xp
        self.detached: set[Node] = set()
        owner, last_use, last_reader = self._lifetimes()
        # A small view that outlives a write to its array is copied, so the array need not be.
        written: dict[Node, int] = {}
        for node in graph.nodes:
            if node.regions or node.op in (update, scatter):
                written |= dict.fromkeys(node.inputs[: None if node.regions else 1], node.serial)
        for view in graph.nodes:
            end = last_use[view].serial if last_use[view] else math.inf
            if view.op is select and view.serial < written.get(owner[view], 0) <= end:
                self.detached.add(view)
        owner, last_use, last_reader = self._lifetimes()
        self.dying: defaultdict[Node | None, list[Node]] = defaultdict(list)
        for value, user in last_use.items():
            self.dying[user].append(value)
        borrowed = {node for at, node in enumerate(graph.inputs) if at not in spare}

        def is_own(node: Node) -> bool:
            return owner[node] is node and node not in borrowed

        def may_overwrite(node: Node, operand: Node) -> bool:
            alone = sum(owner[other] is operand for other in node.inputs) == 1
            return is_own(operand) and last_reader[operand] is node and alone

        def region(node: Node, body: Graph) -> ArrayProgram:
            if node.op is loop:  # which copies what it carries
                return ArrayProgram(body, xp, range(node.attrs["carried"]))
            captured = enumerate(node.inputs[1:])
            return ArrayProgram(body, xp, [at for at, x in captured if may_overwrite(node, x)])

        self.regions = {n: [region(n, r) for r in n.regions] for n in graph.nodes if n.regions}
        self.in_place = {
            node
            for node in graph.nodes
            if node.op in (update, scatter) and may_overwrite(node, node.inputs[0])
        }
        self.results = (*graph.outputs, *graph.writes.values())
        uses = Counter(self.results)
        self.needs_copy = [not is_own(node) or uses[node] > 1 for node in self.results]

    def _lifetimes(self) -> tuple[dict[Node, Node], dict[Node, Any], dict[Node, Any]]:
        """Whose memory each value shows; its last use; and each owner's, through any view."""
        graph = self.graph
        owner = {node: node for node in graph.inputs}
        last_use: dict[Node, Node | None] = {}
        last_reader: dict[Node, Node | None] = {}
        for node in graph.nodes:
            shares = isinstance(node.op, View) or (node.op is result and not node.inputs[0].regions)
            owner[node] = owner[node.inputs[0]] if shares and node not in self.detached else node
            for operand in (node, *node.inputs):
                last_use[operand] = last_reader[owner[operand]] = node
        for root in graph.roots:
            last_use[root] = last_reader[owner[root]] = None
        return owner, last_use, last_reader

    def __call__(self, *args: Any) -> tuple[Any, ...]:
        graph, faults = self.graph, set[str]()
        try:  # A call that fails must not have warned either.
            with np.errstate(all="call", under="ignore", call=lambda text, _: faults.add(text)):
                results = self.run(dict(zip(graph.symbols, args[len(graph.inputs) :])), args)
        except Exception as error:
            raise GraphFailed from error
        if faults:
            warn_of([kind for kind, text in FAULTS.items() if text in faults], repeatable=True)
        for target, value in zip(graph.writes, results[len(graph.outputs) :]):
            args[graph.inputs.index(target)][...] = value
        return tuple(results[: len(graph.outputs)])

    def run(self, sizes: dict[Symbol, int], args: Sequence[Any]) -> Sequence[Any]:
        xp, values = self.xp, dict(zip(self.graph.inputs, args))
        for node in self.graph.nodes:
            attrs = bound_attrs(node, sizes)
            if node in self.regions:
                attrs = attrs | {"regions": [_Region(r, sizes) for r in self.regions[node]]}
            elif node in self.in_place:
                attrs = attrs | {"in_place": True}
            value = node.op.array(xp, *(values[operand] for operand in node.inputs), **attrs)
            if not isinstance(node.op, View) and node.has_one_result:
                value = xp.asarray(value, order="C")
            values[node] = value.copy() if node in self.detached else value
            for dead in self.dying.get(node, ()):
                del values[dead]
        copies = zip(self.results, self.needs_copy)
        return [values[node].copy() if copy else values[node] for node, copy in copies]


class _Region(NamedTuple):
    program: ArrayProgram
    sizes: dict[Symbol, int]

    @property
    def output_types(self) -> Any:
        types = tuple(node.type for node in self.program.graph.outputs)
        return substitute(types, self.sizes)

    def __call__(self, *args: Any) -> Sequence[Any]:
        return self.program.run(self.sizes, args)
