"""The graph side of the end of a trace: which nodes come out, and the arrays made of them."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np

from stillframe.ir.autodiff import Result
from stillframe.ir.graph import Graph, Node, parameter, reachable
from stillframe.ir.ops.sources import size_value
from stillframe.ir.ops.views import follow_array
from stillframe.ir.sizes import Symbol, Symbolic, leaves_in, symbols_in
from stillframe.runtime import devices
from stillframe.runtime.array import Array, Storage
from stillframe.runtime.compiled_step import Backward, BeforeTrace, CompiledStep
from stillframe.runtime.forms import Either
from stillframe.runtime.functions.shapes import is_row_major
from stillframe.runtime.modes import Untraceable
from stillframe.runtime.numbers import is_python
from stillframe.runtime.plain import PlainScalar
from stillframe.runtime.saving import SavedValue
from stillframe.runtime.tensor import UNREAD, Tensor
from stillframe.tracer.interpreter import Tracer
from stillframe.tracer.kinds import is_a
from stillframe.tracer.script import tuple_of


class Outputs:
    def __init__(self, t: Tracer, backend: str) -> None:
        self.t, self.inputs, self.backend = t, t.inputs, backend
        self.constant = t.script.constant
        self.nodes: list[Node] = []
        self.before: list[str] = []  # statements to run before the graph
        self.after: list[str] = []
        self._arrays: dict[int, tuple[Any, str]] = {}
        self._symbols: set[Symbol] = set()
        self._defined: set[int] = set()
        self._roots: dict[Any, str] = {}  # by storage: something real that shows all of it
        self._on_tape: list[tuple[Tensor, str]] = []
        self.written = [
            each for storage, each in self.inputs.arrays.items() if storage.data is not each.node
        ]

    def name(self, array: Any) -> str:
        """An expression for the array, valid after `finish`."""
        entry = self.t.outside.get(id(array))
        if entry is not None:
            return entry.ref.expr
        if id(array) not in self._arrays:
            array._value()
            self._arrays[id(array)] = array, f"t{len(self._arrays)}"
            for _, other in array._storage.same_as:
                self.name(other)
            if is_a(array, Tensor) and array._grad is not None:
                self.name(array._grad)
        return self._arrays[id(array)][1]

    def size(self, size: Symbolic) -> str:
        """Likewise for a size. The graph gives out the values of its local symbols."""
        for symbol in leaves_in(size):
            if symbol.rank and symbol not in self._symbols:
                self._symbols.add(symbol)
                output = self._output(Node(size_value, size=Symbolic.of(symbol)))
                self.after.append(f"{symbol.name} = {output}.item()")
        return str(size)

    def finish(self) -> Graph:
        """Define every array that was named, bring the inputs up to date, and return the graph."""
        changed = list(self.inputs.changed.values())
        for tensor in changed:
            if tensor._grad is not None and tensor._grad is not UNREAD:
                self.name(tensor._grad)
        self._define_arrays()
        for array, _, ref, _ in self.written:
            if is_a(array, Tensor):
                self.after.append(f"{ref.expr}._storage.version += 1")
                if array._edge is not None and not is_a(array._edge.step, BeforeTrace):
                    self._require_root(ref)
                    self._on_tape.append((array, ref.expr))
        if self._on_tape:
            self._attach_backward()
        for tensor in changed:
            ref = self.t.outside[id(tensor)].ref
            if "_recompute" in vars(tensor):
                self.after.append(f"{ref.expr}.recompute = {tensor._recompute}")
            if tensor._leaf != ref.value._leaf:
                self.after.append(f"{ref.expr}.requires_grad = {tensor._leaf}")
        made = (array for array, _ in self._arrays.values() if is_a(array, Tensor))
        for tensor in (*changed, *(tensor for tensor in made if tensor._grad is not None)):
            if tensor._grad is not UNREAD:
                grad = "None" if tensor._grad is None else self.name(tensor._grad)
                if tensor._grad_present is not None:
                    grad += f" if {self._output(tensor._grad_present._value())} else None"
                self.after.append(f"{self.name(tensor)}._grad = {grad}")
        return self._graph()

    def _require_root(self, ref: Any) -> None:
        is_view = ref.value._base is not None
        condition = f"{ref.expr}._base is{' not' * is_view} None"
        self.t.script.require(condition, f"{ref.label} is{' not' * (not is_view)} a view")
        if is_view:
            cause = f"a gradient must flow through a write to {ref.label}, which is a view"
            raise Untraceable(
                "view-gradient", cause, "pass the whole tensor, and slice it inside", 0
            )

    def _graph(self) -> Graph:
        writes = {each.node: each.array._value() for each in self.written}
        roots = (*self.nodes, *writes, *writes.values(), *self.inputs.checks)
        used = set(reachable(roots, lambda node: node.op is not parameter)[1])
        sources = {each.node: each.data for each in self.inputs.arrays.values()}
        sources |= {node: expression for expression, node in self.inputs.numbers.items()}
        self.arguments = {node: source for node, source in sources.items() if node in used}
        return Graph(tuple(self.arguments), tuple(self.nodes), writes, tuple(self.inputs.checks))

    def _output(self, node: Node) -> str:
        self.nodes.append(node)
        return f"o{len(self.nodes) - 1}"

    # Arrays

    def _define_arrays(self) -> None:
        sharing: defaultdict[Any, list[Any]] = defaultdict(list)
        for array, _ in self._arrays.values():
            sharing[array._storage].append(array)
        for storage in sharing:
            storage.check_leaving(lambda twin: twin.is_input or twin in sharing)
        self._alone = {
            id(arrays[0])
            for storage, arrays in sharing.items()
            if len(arrays) == 1
            and not (storage.is_input or storage.same_as or storage in self._roots)
        }
        # Those that show a whole storage go first, and the others become views of them.
        for array, _ in sorted(self._arrays.values(), key=lambda each: len(each[0]._path)):
            self._define(array)

    def _define(self, array: Any) -> str:
        if id(array) in self._defined or id(array) in self.t.outside:
            return self.name(array)
        self._defined.add(id(array))
        name, storage = self.name(array), array._storage
        if getattr(array, "_start", None) is not None:
            raise Untraceable(
                "grad-break", "the graph breaks inside a function given to grad()", at=0
            )
        if is_a(array, PlainScalar):
            self.after.append(f"{name} = {self._scalar(array)}")
        elif id(array) in self._alone and is_row_major(array) and not _is_broadcast(array):
            self._define_fresh(array, name)
        elif is_a(array, Tensor) and array._base is not None:
            hops = self._text(array._path[len(array._base._path) :])
            self.after.append(f"{name} = {self._define(array._base)}._alias({hops}, True)")
            self.after += [f"{name}._recompute = True"] * array._recompute
        elif not (array._path or storage.is_input or storage in self._roots):
            self._define_fresh(array, name)
            self._roots[storage] = name
            for condition, other in storage.same_as:
                alias = self._define(other)
                self.after.append(f"if {self._output(condition._value())}: {name} = {alias}")
        elif is_a(array, Tensor):
            self.after.append(f"{name} = {self._root(array)}._alias({self._text(array._path)})")
            self._copy_tape_state(array, name)
        else:
            operands = self._text(array._path), self.constant(np), self._root(array)
            self.after.append(f"{name} = {self.constant(follow_array)}({', '.join(operands)})")
        return name

    def _scalar(self, scalar: PlainScalar) -> str:
        if is_a(scalar, Either):
            is_weak = self._output(scalar.is_weak._value())
            return f"{self._scalar(scalar.weak)} if {is_weak} else {self._scalar(scalar.strong)}"
        fetch = "" if self.inputs.device in (None, devices.CPU) else ".get()"
        return self._output(scalar._value()) + fetch + (".item()" if is_python(scalar) else "[()]")

    def _define_fresh(self, array: Any, name: str) -> None:
        data = self._output(array._value())
        if not is_a(array, Tensor):
            self.after.append(f"{name} = {data}")
            return
        new, kind, storage = map(self.constant, (object.__new__, Tensor, Storage))
        own = f"{name}_new"  # `name` may be rebound to an array that a branch passed through
        self.after += [f"{name} = {own} = {new}({kind})", f"{own}._data = {data}"]
        self.after += [f"{own}._storage = storage = {new}({storage})", f"storage.data = {data}"]
        self._copy_tape_state(array, own)

    def _copy_tape_state(self, tensor: Tensor, name: str) -> None:
        for flag in ("_leaf", "_untracked_view", "_recompute"):
            if getattr(tensor, flag):
                self.after.append(f"{name}.{flag} = True")
        if tensor._edge is not None:
            self._on_tape.append((tensor, name))

    def _root(self, array: Any) -> str:
        storage = array._storage
        if storage.is_input:
            return self.inputs.arrays[storage].ref.expr
        if storage not in self._roots:
            whole = array._new(storage.data)
            whole._storage, whole._seen = storage, storage.version
            self._define(whole)
        return self._roots[storage]

    def _text(self, value: Any) -> str:
        """An expression for a path, whose sizes may be symbolic."""
        if is_a(value, Symbolic):
            return self.size(value)
        if not any(symbols_in(value)):
            return self.constant(value)
        items = tuple_of([self._text(item) for item in value])
        return items if type(value) is tuple else f"{self.constant(type(value))}{items}"

    # The tape

    def _attach_backward(self) -> None:
        device = self.inputs.device or devices.CPU
        backward = Backward([tensor for tensor, _ in self._on_tape], self.backend, device)
        edges = []
        for end in backward.ends:
            tensor = end.step.tensor if is_a(end, Result) else end  # type: ignore[attr-defined]
            if id(tensor) in self.t.outside and tensor._leaf is False:
                edges.append(self._early(f"{self.name(tensor)}._tape_edge()"))
            else:
                edges.append(self._define(tensor))
        by_reference = {
            each.node: each.ref.expr
            for storage, each in self.inputs.arrays.items()
            if storage in backward.restored and storage.data is each.node
        }
        saved = [
            self._early(f"{self.constant(SavedValue)}({by_reference[node]})")
            if node in by_reference
            else self._output(node)
            for node in backward.saved
        ]
        sizes = [self.size(Symbolic.of(symbol)) for symbol in backward.symbols]
        parts = ", ".join(map(tuple_of, (edges, saved, sizes)))
        if len(backward.failures) < len(self._on_tape):
            plan = self.constant(backward)
            self.after.append(f"step = {self.constant(CompiledStep)}({plan}, {parts})")
        for position, (_, name) in enumerate(self._on_tape):
            failing = backward.failures.get(position)
            edge = f"{self.constant(Result)}(step, {position})"
            self.after.append(
                f"{name}._edge = {self.constant(Result(failing, 0)) if failing else edge}"
            )

    def _early(self, expression: str) -> str:
        self.before.append(f"e{len(self.before)} = {expression}")
        return f"e{len(self.before) - 1}"


def _is_broadcast(array: Array) -> bool:
    return any(op.name == "broadcast" for op, _ in array._path)
