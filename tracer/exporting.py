"""Tracing a function into a graph that stands alone: no guards, no effects, and no Python."""

from __future__ import annotations

import contextvars
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from stillframe.ir.graph import Graph, Node, parameter, reachable
from stillframe.ir.ops.control import bind
from stillframe.ir.ops.sources import size_value
from stillframe.ir.sizes import Size, Symbolic, local
from stillframe.ir.types import ArrayType
from stillframe.runtime import backends, devices
from stillframe.runtime.array import Array
from stillframe.runtime.forms import Form
from stillframe.runtime.modes import Untraceable, grad_mode, recording
from stillframe.runtime.numbers import is_python
from stillframe.runtime.plain import PlainArray, PlainScalar
from stillframe.runtime.tensor import Tensor
from stillframe.tracer.interpreter import Tracer
from stillframe.tracer.reports import GraphBreak, GraphBreakError, Location, locate
from stillframe.tracer.script import Script
from stillframe.tracer.semantics.scalars import plain
from stillframe.tracer.specs import InputSpec
from stillframe.tracer.values import Raised, Ref, Retrace, TooLarge
from stillframe.tracer.world import History


class Slot(NamedTuple):
    """Stands for one of the graph's inputs or outputs, among arguments or in a result."""

    position: int
    kind: str  # "tensor", "array", "scalar" (NumPy's) or "number" (Python's)


@dataclass(frozen=True)
class Standalone:
    """The inputs of `graph` are the arguments' arrays, then `weights`. All are row-major.

    Each of its symbols is a size of an argument, and may be anything from 1 up. It checks for
    itself whatever else it needs of them.
    """

    graph: Graph
    arguments: tuple[Any, ...]  # nests of tuples, lists and dicts, with constants and Slots
    weights: dict[str, Any]  # NumPy arrays, by where the function found each
    result: Any  # a nest likewise


def export(
    function: Any, args: Sequence[Any], specs: Mapping[int, InputSpec], where: Location
) -> Standalone:
    """`specs` go with `args` by position. An `InputSpec` among `args` stands for a Tensor.

    Without any, the leading size of each array is free, if the function allows that.
    """
    declared = {id(x): x for x in args if isinstance(x, InputSpec)}
    declared |= {id(args[at]): spec for at, spec in specs.items()}
    try:
        return _export(function, args, where, declared or None)
    except GraphBreakError:
        if declared:
            raise
        return _export(function, args, where, {})


def _export(
    function: Any, args: Sequence[Any], where: Location, specs: dict[int, InputSpec] | None
) -> Standalone:
    must_roll: set[Any] = set()
    while True:
        t = Tracer(Script(1), History(), None, "", must_roll)
        try:
            return contextvars.copy_context().run(_Exporter(t, specs).run, function, args)
        except Retrace:
            continue
        except Untraceable as error:
            problem = error
        except Raised as raised:
            problem = Untraceable("error", f"the function raises {raised.error!r}")
        except (TooLarge, RecursionError) as error:
            problem = Untraceable("too-large", f"the function is too large: {error}")
        place = locate(problem.frames or t.frames, where)
        consequence = "A function that is saved or exported must be one graph."
        raise GraphBreakError(
            GraphBreak(*place, problem.kind, problem.cause, problem.remedy, consequence)
        )


class _Exporter:
    def __init__(self, t: Tracer, specs: dict[int, InputSpec] | None) -> None:
        self.t, self.specs = t, specs  # by the id of an argument; None to free each leading size
        self.given: dict[Node, Array] = {}
        self.leading: dict[int, Symbolic] = {}  # sizes that are equal in the example stay equal
        self.outputs: list[Node] = []

    def run(self, function: Any, args: Sequence[Any]) -> Standalone:
        t = self.t
        recording.set(t.inputs)
        grad_mode.set(False)
        traced = _map(self._argument, tuple(args))
        slots = {id(x): Slot(at, _kind(x)) for at, x in enumerate(self.given.values())}
        arguments = _map(lambda x: slots.get(id(x), x), traced)
        returned = t.call(Ref(function, "a0", "model", None), *traced)
        result = _map(
            self._output, plain(t, returned, lambda x: x if isinstance(x, Array) else t.pin(x))
        )
        if t.effects or t.inputs.changed:
            raise Untraceable("side-effect", "the function changes a Python object or a gradient")
        arrays = self.given | {each.node: each.array for each in t.inputs.arrays.values()}
        writes = {node: x._value() for node, x in arrays.items() if x._value() is not node}
        roots = (*self.outputs, *writes, *writes.values(), *t.inputs.checks)
        used = set(reachable(roots, lambda node: node.op is not parameter)[1])
        held = {node: each for node, each in self._weights(function).items() if node in used}
        graph = Graph((*self.given, *held), tuple(self.outputs), writes, tuple(t.inputs.checks))
        weights = dict(held.values())
        return Standalone(backends.prepare(_standing_alone(graph)), arguments, weights, result)

    def _argument(self, value: Any) -> Any:
        shape: list[Size]
        if self.specs and id(value) in self.specs:
            shape = [local(1) if size is None else size for size in self.specs[id(value)].shape]
        elif isinstance(value, Tensor) or devices.is_array(value):
            shape = list(value.shape)
            if self.specs is None and shape:
                shape[0] = self.leading.setdefault(value.shape[0], local(1))
        else:
            return value
        node = Node(parameter, type=ArrayType(value.dtype, tuple(shape)))
        self.given[node] = (PlainArray if devices.is_array(value) else Tensor)(node)
        return self.given[node]

    def _output(self, value: Any) -> Any:
        if not isinstance(value, Array) and not isinstance(value, np.generic):
            return value
        form = Form.of(value)
        assert form is not None
        array = form.split(value)[0]
        self.outputs.append(array._value())
        return Slot(len(self.outputs) - 1, _kind(array))

    def _weights(self, function: Any) -> dict[Node, tuple[str, Any]]:
        t, found = self.t, {}
        variables = {"a0": function}
        for line in t.script.lines.values():
            if not line.is_condition:
                exec(line.text, t.script.namespace, variables)
        sources = {each.node: (each.ref.label, each.data) for each in t.inputs.arrays.values()}
        sources |= {node: ("number", text) for text, node in t.inputs.numbers.items()}
        names: set[str] = set()
        for node, (label, text) in sources.items():
            name = label if label not in names else f"{label}#{len(names)}"
            names.add(name)
            array = devices.move(eval(text, t.script.namespace, variables), devices.CPU)
            found[node] = name, np.array(array, order="C")
        return found


def _standing_alone(graph: Graph) -> Graph:
    """With row-major inputs, and the values that it was traced with for the model's own sizes."""
    copies = {node: Node(parameter, type=node.type) for node in graph.inputs}
    checks = [
        Node(bind, Node(size_value, size=symbol.example), symbol=Symbolic.of(symbol))
        for symbol in graph.symbols
        if not symbol.rank
    ]
    for node in graph.nodes:
        copies[node] = node.on(copies[each] for each in node.inputs)
    return Graph(
        tuple(copies[node] for node in graph.inputs),
        tuple(copies[node] for node in graph.outputs),
        {copies[target]: copies[value] for target, value in graph.writes.items()},
        (*checks, *(copies[node] for node in graph.checks)),
    )


def _kind(array: Array) -> str:
    if isinstance(array, PlainScalar):
        return "number" if is_python(array) else "scalar"
    return "tensor" if isinstance(array, Tensor) else "array"


def _map(function: Any, value: Any) -> Any:
    if type(value) is dict:
        return {key: _map(function, item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(_map(function, item) for item in value)
    return function(value)
