"""Tracing a function into a graph that stands alone: no guards, no effects, and no Python."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from stillframe.ir.graph import Graph, Node, parameter, reachable
from stillframe.ir.ops.collective import collective
from stillframe.ir.ops.control import bind, require
from stillframe.ir.ops.sources import size_value
from stillframe.ir.sizes import Size, Symbol, Symbolic, leaves_in, local, substitute, symbols_in
from stillframe.ir.types import ArrayType
from stillframe.kernels.executable import GraphFailed
from stillframe.runtime import backends, devices
from stillframe.runtime.array import Array
from stillframe.runtime.forms import Form
from stillframe.runtime.modes import Untraceable, grad_mode, recording
from stillframe.runtime.numbers import Bool, is_python
from stillframe.runtime.plain import PlainArray, PlainScalar
from stillframe.runtime.tensor import Tensor
from stillframe.tracer.history import History
from stillframe.tracer.inputs import disjoint
from stillframe.tracer.interpreter import BRANCH, JOINED, Tracer
from stillframe.tracer.reports import GraphBreak, GraphBreakError, Location, locate
from stillframe.tracer.script import Script
from stillframe.tracer.semantics.scalars import plain
from stillframe.tracer.specs import InputSpec
from stillframe.tracer.values import Raised, Ref, Retrace, TooLarge

_TYPICAL = 64  # a free size that has no example
_LARGEST = 1 << 40  # with a bound, arithmetic on free sizes cannot overflow, and stays symbolic


class Slot(NamedTuple):
    """Stands for one of the graph's inputs or outputs, among arguments or in a result."""

    position: int
    kind: str  # "tensor", "array", "scalar" (NumPy's) or "number" (Python's)


@dataclass(frozen=True)
class Standalone:
    """The inputs of `graph` are the arguments' arrays, then `weights`. All are row-major.

    Each of its symbols is a size of an argument, and may be from 1 to 2**40. It checks for
    itself whatever else it needs of them.
    """

    graph: Graph
    arguments: tuple[Any, ...]  # nests of tuples, lists and dicts, with constants and Slots
    weights: dict[str, Any]  # NumPy arrays, by where the function found each
    result: Any  # a nest likewise


def export(
    function: Any,
    args: Sequence[Any],
    specs: Mapping[int, InputSpec],
    where: Location,
    named: Mapping[str, Tensor],
) -> Standalone:
    """`specs` go with `args` by position. An `InputSpec` among `args` stands for a Tensor.

    Without any, the leading size of each array is free, if the function allows that. A weight that
    is among the `named` takes its name from there.
    """
    declared = {at: x for at, x in enumerate(args) if isinstance(x, InputSpec)} | dict(specs)
    attempt = functools.partial(_export, function, args, declared, where, named)
    for least in () if declared else (1, 2):  # a leading 1 may be there to broadcast
        with contextlib.suppress(GraphBreakError):
            return attempt(least)
    return attempt(math.inf)


def _export(
    function: Any,
    args: Sequence[Any],
    specs: Mapping[int, InputSpec],
    where: Location,
    named: Mapping[str, Tensor],
    least_free: float,
) -> Standalone:
    must_roll: set[Any] = set()
    while True:
        t = _SizeTracer(Script(1), History(), None, "", must_roll)
        t.inputs.has_free_steps = False  # which no file format has
        exporter = _Exporter(t, named, least_free)
        try:
            return contextvars.copy_context().run(exporter.run, function, args, specs)
        except Retrace:
            continue
        except Untraceable as error:
            if t.may_avoid_break(error):
                continue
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


class _SizeTracer(Tracer):
    """Where Python needs the truth of a test on free sizes, a check does the job of a guard."""

    free: tuple[Symbol, ...] = ()

    def invoke(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        try:
            return super().invoke(function, args, kwargs)
        except Untraceable:
            asks = (
                any(function is each for each in (operator.truth, bool, BRANCH)) and len(args) == 1
            )
            truth = self._truth_in_example(args[0]) if asks and type(args[0]) is Bool else None
            if truth is None:
                raise
        self.inputs.expect((args[0] == truth)._value())
        if function is not BRANCH:
            return truth
        self.frames[-1].complete(truth)
        return JOINED

    def _truth_in_example(self, condition: Bool) -> bool | None:
        graph = Graph((), (condition._value(),))
        needs_data = reachable(graph.outputs, lambda node: node.op is not parameter)[1]
        if needs_data or not set(graph.symbols) <= set(self.free):
            return None
        with contextlib.suppress(GraphFailed):
            run = backends.build(graph, "array", devices.CPU)
            return bool(run(*(symbol.example for symbol in graph.symbols))[0])
        return None


class _Exporter:
    def __init__(self, t: _SizeTracer, named: Mapping[str, Tensor], least_free: float) -> None:
        self.t, self.least_free = t, least_free  # the least leading size that is taken to be free
        self.names = {_place(x): name for name, x in reversed(list(named.items()))}
        self.examples: dict[Symbol, int] = {}  # the free sizes of the real arguments
        self.given: dict[Node, Array] = {}
        self.leading: dict[int, Symbolic] = {}  # sizes that are equal in the example stay equal
        self.outputs: list[Node] = []

    def run(self, function: Any, args: Sequence[Any], specs: Mapping[int, InputSpec]) -> Standalone:
        t = self.t
        recording.set(t.inputs)
        grad_mode.set(False)
        traced = tuple(
            _map(functools.partial(self._argument, specs.get(at)), x) for at, x in enumerate(args)
        )
        slots = {id(x): Slot(at, _kind(x)) for at, x in enumerate(self.given.values())}
        arguments = _map(lambda x: slots.get(id(x), x), traced)
        returned = t.call(Ref(function, "a0", "model", None), *traced)
        result = _map(
            self._output, plain(t, returned, lambda x: x if isinstance(x, Array) else t.pin(x))
        )
        if any(node.op is collective for node in t.inputs.checks):
            raise Untraceable("collective", "the function exchanges arrays with other ranks")
        if t.effects or t.inputs.changed:
            raise Untraceable("side-effect", "the function changes a Python object or a gradient")
        self._check_examples()
        arrays = self.given | {each.node: each.array for each in t.inputs.arrays.values()}
        writes = {node: x._value() for node, x in arrays.items() if x._value() is not node}
        roots = (*self.outputs, *writes, *writes.values(), *t.inputs.checks)
        used = set(reachable(roots, lambda node: node.op is not parameter)[1])
        held = self._weights(function, used, writes)
        graph = Graph((*self.given, *held), tuple(self.outputs), writes, tuple(t.inputs.checks))
        weights = dict(held.values())
        return Standalone(backends.prepare(_standing_alone(graph)), arguments, weights, result)

    def _argument(self, spec: InputSpec | None, value: Any) -> Any:
        shape: list[Size]
        spec = value if isinstance(value, InputSpec) else spec
        if spec is not None:
            shape = [
                self._free(size) if n is None else n for n, size in zip(spec.shape, value.shape)
            ]
        elif isinstance(value, Tensor) or devices.is_array(value):
            shape = list(value.shape)
            if shape and (size := value.shape[0]) >= self.least_free:
                if size not in self.leading:
                    self.leading[size] = self._free(size)
                shape[0] = self.leading[size]
        else:
            return value
        node = Node(parameter, type=ArrayType(value.dtype, tuple(shape)))
        self.given[node] = (PlainArray if devices.is_array(value) else Tensor)(node)
        return self.given[node]

    def _free(self, size: int | None) -> Symbolic:
        """Questions that the trace cannot leave open are answered as for the example."""
        (symbol,) = symbols_in(local(1, _LARGEST))
        symbol = replace(symbol, example=size or _TYPICAL)
        self.t.free += (symbol,)
        if size:
            self.examples[symbol] = size
        return Symbolic.of(symbol)

    def _check_examples(self) -> None:
        """A free size never broadcasts, so a graph might refuse the very arguments it came from."""
        for test in (check.inputs[0] for check in self.t.inputs.checks if check.op is require):
            sizes = tuple(x.attrs["size"] for x in test.inputs if x.op is size_value)
            known = len(sizes) == 2 and self.examples.keys() >= set(leaves_in(sizes))
            if known and not test.op.array(np, *substitute(sizes, self.examples)):
                cause = "the example works only while one of its free sizes is fixed"
                raise Untraceable("free-size", cause, "fix any size of 1 that has to broadcast")

    def _output(self, value: Any) -> Any:
        """A scalar whose class depends on the path taken is given as the widest of them."""
        if not isinstance(value, Array | np.number | np.bool_):
            return value
        form = Form.of(value)
        assert form is not None
        array = form.split(value)[0]
        self.outputs.append(array._value())
        return Slot(len(self.outputs) - 1, _kind(array))

    def _weights(
        self, function: Any, used: set[Node], written: Mapping[Node, Node]
    ) -> dict[Node, tuple[str, Any]]:
        t, variables = self.t, {"a0": function}
        for line in t.script.lines.values():
            if not line.is_condition:
                exec(line.text, t.script.namespace, variables)
        sources = {
            each.node: (self._name(each.ref), each.data) for each in t.inputs.arrays.values()
        }
        sources |= {node: ("number", text) for text, node in t.inputs.numbers.items()}
        arrays = {
            node: eval(text, t.script.namespace, variables)
            for node, (_, text) in sources.items()
            if node in used
        }
        changed = [array for node, array in arrays.items() if node in written]
        if changed and not disjoint(changed, [x for n, x in arrays.items() if n not in written]):
            cause = "the function writes to an array of its own that overlaps another"
            raise Untraceable("overlap", cause, "reach that memory through one array")
        found, names = {}, set[str]()
        for node, array in arrays.items():
            name = sources[node][0]
            name = name if name not in names else f"{name}#{len(names)}"
            names.add(name)
            found[node] = name, np.array(devices.move(array, devices.CPU), order="C")
        return found

    def _name(self, ref: Ref) -> str:
        is_tensor = isinstance(ref.value, Tensor)
        return self.names.get(_place(ref.value), ref.label) if is_tensor else ref.label


def _place(tensor: Tensor) -> object:
    """What a Tensor has in common with its `detach()`."""
    return tensor._storage, tensor._path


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
