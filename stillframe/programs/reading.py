"""From an untrusted description to a graph that is safe to compile.

The graph is built again node by node. Every symbol is a fresh one, with only the bounds that follow
from what binds it, so no name, type or promise in the file reaches a back end unchecked.
"""

import contextvars
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stillframe.ir.graph import Graph, Node, parameter, result
from stillframe.ir.op import OPS
from stillframe.ir.ops.collective import collective
from stillframe.ir.ops.control import bind, cond, loop, require
from stillframe.ir.ops.indexing import positions
from stillframe.ir.ops.library import Operand
from stillframe.ir.ops.sources import size_value
from stillframe.ir.ops.views import Hop, Span, select
from stillframe.ir.sizes import (
    Size,
    Symbol,
    Symbolic,
    always,
    larger,
    leaves_in,
    local,
    product,
    smaller,
    symbols_in,
    wrapped,
)
from stillframe.ir.types import ArrayType, same_shape
from stillframe.programs import limits, rules
from stillframe.programs.bounds import RELATIONS, Bounds, Condition, check_terms, is_size
from stillframe.programs.limits import Invalid, need
from stillframe.programs.plain_data import array_from, decode, dtype_named
from stillframe.runtime import backends
from stillframe.runtime.modes import recording
from stillframe.tracer.exporting import Slot, Standalone

_MOST_PASSES = 1 << 56  # years of running
_FORMULAS: dict[str, Any] = {
    "min": smaller,
    "max": larger,
    "wrap": wrapped,
    "floordiv": lambda a, b: a // b,
}


class Verified(NamedTuple):
    program: Standalone
    conditions: tuple[Condition, ...]  # on the arguments' sizes; the graph may run only under them


def read(description: Any, tensors: Mapping[str, NDArray[Any]]) -> Verified:
    reader = _Reader(description, tensors)
    return contextvars.Context().run(reader.run)


def _item(items: Sequence[Any], at: Any, what: str) -> Any:
    need(type(at) is int and 0 <= at < len(items), f"there is no {what} {at!r:.20}")
    return items[at]


def _op(name: Any) -> Any:
    need(
        type(name) is str and name in OPS and OPS[name] not in (parameter, collective),
        f"no op is {name!r:.40}",
    )
    return OPS[name]


def _no_tags(tag: str, content: Any) -> None:
    return None


def _is_padded(node: Node) -> bool:
    """Whether it ends in memory that nothing has written."""
    return node.op is result and node.inputs[0].op is positions and node.attrs["index"] == 0


class _Reader:
    def __init__(self, description: Any, tensors: Mapping[str, NDArray[Any]]) -> None:
        self.description, self.tensors, self.table = description, tensors, description["symbols"]
        self.bounds = Bounds()
        self.scope: dict[int, Size] = {}  # by place in the table
        self.derived: dict[int, Size] = {}  # the formulas, for as long as the scope stays the same
        self.visible: set[Symbol] = set()  # the scope's symbols, and those that it shadows
        self.counts: dict[Size, Node] = {}  # for a number of positions, the node that found them
        self.node_count = self.depth = 0

    def run(self) -> Verified:
        description, bounds = self.description, self.bounds
        recording.set(bounds)
        types = [self.input(each) for each in description["inputs"]]
        names = description["weights"]
        need(len(set(names)) == len(names) <= len(types), "its weights do not match its inputs")
        count = len(types) - len(names)
        weights = {name: self.weight(name, type) for name, type in zip(names, types[count:])}
        graph = self.graph(description["graph"], types)
        recording.set(None)
        graph = backends.prepare(graph)
        arguments = _nest(description["arguments"], types[:count], ("tensor", "array"))
        need(type(arguments) is tuple, "its arguments are not a list")
        kinds = "tensor", "array", "scalar", "number"
        returned = _nest(description["result"], [node.type for node in graph.outputs], kinds)
        conditions = (*bounds.before_call, *filter(None, map(self.condition, graph.checks)))
        return Verified(Standalone(graph, arguments, weights, returned), conditions)

    def condition(self, check: Node) -> Condition | None:
        """A check that the caller can make too, and explain."""
        test = check.inputs[0] if check.op is require else check
        if test.op.name not in RELATIONS or any(x.op is not size_value for x in test.inputs):
            return None
        left, right = (each.attrs["size"] for each in test.inputs)
        return Condition(left, test.op.name, right) if self.bounds.is_given((left, right)) else None

    def input(self, data: Any) -> ArrayType:
        for extent in data["type"][1]:
            if type(extent) is not int and (at := self.place(extent)) not in self.scope:
                (fresh,), typical = symbols_in(local(1, limits.ELEMENTS)), self.table[at]
                symbol = dataclasses.replace(fresh, example=min(max(typical, 2), 1 << 20))
                self.bounds.given.add(symbol)
                self.declare(at, Symbolic.of(symbol), limits.ELEMENTS)
                self.bounds.at_least(limits.ELEMENTS, self.scope[at], "")
        found: ArrayType = self.special("type", data["type"])
        self.bounds.shape(found.shape)
        return found

    def weight(self, name: str, expected: ArrayType) -> NDArray[Any]:
        need(name in self.tensors, f"the weight {name!r:.80} is missing")
        array, (dtype, shape) = self.tensors[name], expected
        stored = (np.finfo(dtype).dtype, (*shape, 2)) if dtype.kind == "c" else expected
        need((array.dtype, array.shape) == stored, f"the weight {name!r:.80} is not {expected}")
        array = array_from(array.reshape(-1).view(np.uint8), dtype).reshape(
            array.shape[: len(shape)]
        )
        return np.require(array, requirements=("C", "A", "W"))

    # Symbols

    def place(self, data: Any) -> int:
        """Where in the table a symbol is that is about to get its value."""
        match data:
            case {"size": [[1, at]]} if type(_item(self.table, at, "symbol")) is int:
                return int(at)
        raise Invalid(f"{data!r:.60} is not a symbol")

    def declare(self, at: int, size: Symbolic, reach: int) -> None:
        (symbol,) = symbols_in(size)
        self.scope[at], self.derived, self.bounds.reaches[symbol] = size, {}, reach
        self.visible.add(symbol)

    def symbol(self, at: Any) -> Size:
        entry = _item(self.table, at, "symbol")
        if type(entry) is int:
            need(at in self.scope, f"symbol {at} is used where it has no value")
            return self.scope[at]
        if at not in self.derived:
            function, a, b = decode(entry, self.special)
            need(function in _FORMULAS and is_size(a) and is_size(b), f"symbol {at} is no formula")
            self.bounds.fit(a)
            self.bounds.fit(b)
            if function == "floordiv":
                self.bounds.at_least(b, 1, "a divisor is not positive")
            self.derived[at] = _FORMULAS[function](a, b)
        return self.derived[at]

    def size(self, terms: Any) -> Size:
        need(len(terms) <= limits.TERMS, f"it is too large: a size has over {limits.TERMS} terms")
        total: Size = 0
        for factor, *places in terms:
            need(type(factor) is int and len(places) <= limits.RANK, "a size has a bad term")
            symbols = tuple(map(self.symbol, places))
            check_terms(symbols)
            total = total + product(symbols) * factor
            self.bounds.check_length(total)
        factors = [factor for _, factor in total.terms] if isinstance(total, Symbolic) else [total]
        need(all(map(is_size, factors)), "a size does not fit 64 bits")
        return total

    # Attributes

    def value(self, data: Any) -> Any:
        value = decode(data, self.special)
        if type(value) is tuple:
            check_terms(value)
        return value

    def special(self, tag: str, content: Any) -> Any:
        match tag, content:
            case "size", list():
                return self.size(content)
            case "type", [dtype, list(shape)]:
                return ArrayType(dtype_named(dtype), self.value(shape))
            case "span", list():
                return Span(*self.value(content))
            case "hop", [name, to]:
                return Hop(_op(name), self.value(to))
            case "bytes", str():
                return bytes.fromhex(content)
            case "tensor", str() if content in self.tensors:
                return self.tensors[content].tobytes()
            case "call", [list(args), {"dict": _} as kwargs, list(floats)]:
                call = rules.PureCall(decode(args, _operand), decode(kwargs, _operand))
                call.floats = decode(floats, _no_tags)
                return call
        return None

    # Graphs

    def graph(self, data: Any, types: Sequence[ArrayType]) -> Graph:
        self.node_count += len(types) + len(data["nodes"])
        need(self.node_count <= limits.NODES, f"it is too large: it has over {limits.NODES} nodes")
        values = [Node(parameter, type=type) for type in types]
        inputs = tuple(values)
        with self.bounds.region() as checks:
            for name, operands, attrs in data["nodes"]:
                op = _op(name)
                try:
                    values.append(
                        self.node(op, [_item(values, a, "value") for a in operands], attrs)
                    )
                except (ValueError, TypeError, IndexError) as error:
                    raise Invalid(f"value {len(values)} ({op}): {error}") from None

            def root(at: Any) -> Node:
                node: Node = _item(values, at, "value")
                need(node.has_one_result and not _is_padded(node), f"value {at} is no result")
                return node

            outputs = tuple(map(root, data["outputs"]))
            writes = {_item(inputs, target, "input"): root(at) for target, at in data["writes"]}
            for target, value in writes.items():
                need(same_shape(target.shape, value.shape), f"{value} is written to {target}")
        return Graph(inputs, outputs, writes, tuple(dict.fromkeys(checks)))

    def region(self, data: Any, operands: Sequence[Node], *index: Any) -> Graph:
        """`index` is what `declare` takes, for a loop."""
        need(self.depth < limits.NESTING, f"it is too large: it nests over {limits.NESTING} deep")
        outer = self.scope, self.visible, self.depth
        self.scope, self.visible, self.depth = dict(self.scope), set(self.visible), self.depth + 1
        if index:
            self.declare(*index)
        graph = self.graph(data, [operand.type for operand in operands])
        (self.scope, self.visible, self.depth), self.derived = outer, {}
        for output in graph.outputs:
            need(self.visible.issuperset(leaves_in(output.shape)), "a size escapes its region")
            for symbol in symbols_in(output.shape):  # its divisors were checked only in there
                self.check_divisors(symbol)
        return graph

    def check_divisors(self, symbol: Symbol) -> None:
        for inner in symbols_in(symbol.formula):
            self.check_divisors(inner)
        if symbol.formula and symbol.formula.function == "floordiv":
            self.bounds.at_least(symbol.formula.b, 1, "a divisor is not positive")

    def node(self, op: Any, operands: list[Node], data: Any) -> Node:
        if op in (bind, cond, loop):
            fine = all(x.has_one_result and not _is_padded(x) for x in operands)
            need(fine, "an operand is not an array")
            method: Any = self.bind if op is bind else self.cond if op is cond else self.loop
            return self.bounds.check(method(operands, **data))
        need(not op.binds and "regions" not in data, "the format has no form for it")
        attrs = {name: self.value(value) for name, value in data.items()}
        for found in filter(_is_padded, operands):
            counted = [n for n, node in self.counts.items() if node is found.inputs[0]]
            is_cut = op is select and any(attrs["to"] == (Span(0, n, 1),) for n in counted)
            need(is_cut, "it reads more positions than were found")
        return rules.make(self.bounds, op, operands, attrs)

    def bind(self, operands: list[Node], symbol: Any) -> Node:
        (value,), size, reach = operands, local(), 2**63
        if value.op is result and (source := value.inputs[0]).op is positions:
            size, reach = local(0, source.inputs[0].shape[0]), limits.ELEMENTS
            self.counts[size] = source
        self.declare(self.place(symbol), size, reach)
        return Node(bind, value, symbol=size)

    def cond(self, operands: list[Node], regions: Any) -> Node:
        need(len(regions) == 2, "it must have two arms")
        node = Node(cond, *operands, regions=tuple(self.region(r, operands[1:]) for r in regions))
        for _, shape in node.types:
            self.bounds.shape(shape)
        return node.on(operands)

    def loop(
        self, operands: list[Node], regions: Any, carried: Any, count: Any, index: Any, passes: Any
    ) -> Node:
        (data,), count, reach = regions, self.value(count), _MOST_PASSES
        if count is not None:
            need(is_size(count), "its count is not a size")
            self.bounds.fit(count)
            reach = min(reach, self.bounds.reach(count))
        position = local(0, None if count is None else count - 1)
        body = self.region(data, operands, self.place(index), position, reach)
        most = min(len(operands), len(body.outputs) - 1)
        need(type(carried) is int and 0 <= carried <= most, "it carries values that it lacks")
        for output in body.outputs:
            self.bounds.shape(output.shape)
        is_sure = count is None or always(count - 1)  # to run at least once
        total = local(int(is_sure), count if is_sure else None)
        sizes = {"count": count, "index": position, "passes": total}
        node = Node(loop, *operands, regions=(body,), carried=carried, **sizes)
        self.declare(self.place(passes), total, reach)
        return node


def _operand(tag: str, content: Any) -> Operand | None:
    return Operand(content) if tag == "operand" and type(content) is int else None


def _nest(data: Any, types: Sequence[ArrayType], kinds: Sequence[str]) -> Any:
    """Arguments or a result, in which each of `types` has one slot."""
    seen = []

    def slot(tag: str, content: Any) -> Slot | None:
        if tag != "slot":
            return None
        position, kind = content
        shape = _item(types, position, "slot").shape
        need(kind in kinds[: 2 if shape else None], f"slot {position} is no {kind!r:.20}")
        seen.append(position)
        return Slot(position, kind)

    nest = decode(data, slot)
    need(sorted(seen) == list(range(len(types))), "its slots do not match its graph")
    return nest
