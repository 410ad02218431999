"""`to_static` and `explain`."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar, overload

from stillframe.ir import printer
from stillframe.ir.graph import Graph
from stillframe.nn import Layer
from stillframe.runtime import backends
from stillframe.tracer import markers
from stillframe.tracer.cache import compiled, translation_cache
from stillframe.tracer.reports import GraphBreak
from stillframe.tracer.sites import Options
from stillframe.tracer.specs import Declaration, InputSpec

_Callable = TypeVar("_Callable", bound=Callable[..., Any])


_Specs: TypeAlias = Sequence[InputSpec | None] | None


@overload
def to_static(
    function: _Callable,
    backend: str | None = None,
    full_graph: bool = False,
    input_spec: _Specs = None,
) -> _Callable: ...


@overload
def to_static(
    function: None = None,
    backend: str | None = None,
    full_graph: bool = False,
    input_spec: _Specs = None,
) -> Callable[[_Callable], _Callable]: ...


def to_static(
    function: Any = None,
    backend: str | None = None,
    full_graph: bool = False,
    input_spec: _Specs = None,
) -> Any:
    """A function, method or Layer that does what `function` does, as compiled code.

    `backend` is "native" (the default) or "array", which runs the graph op by op. With
    `full_graph`, anything that would run in Python raises `GraphBreakError` instead.
    `input_spec` declares the arguments, in order; a call that contradicts it is an error.
    """
    options = Options("native" if backend is None else backend, bool(full_graph))
    if options.backend not in backends.BACKENDS:
        raise ValueError(f'unknown backend {backend!r}: use "native" or "array"')
    again = functools.partial(
        to_static, backend=backend, full_graph=full_graph, input_spec=input_spec
    )
    if function is None:
        return again
    if isinstance(function, staticmethod | classmethod):
        return type(function)(again(function.__func__))
    if input_spec is not None:
        described = type(function).forward if isinstance(function, Layer) else function
        options = options._replace(declared=Declaration.of(described, input_spec))
    if isinstance(function, Layer):
        return _compiled_layer(getattr(type(function), "_uncompiled", function), options)
    return compiled(_uncompiled(function), options)


def _uncompiled(function: Any) -> Any:
    is_wrapper = inspect.isfunction(function) and function.__code__ in markers.TRANSPARENT_CODES
    return function.__wrapped__ if is_wrapper else function


def _compiled_layer(layer: Layer, options: Options) -> Layer:
    """A second face of the layer: the same attributes, in a subclass that is called compiled."""
    kind = type(layer)
    members = {
        name: compiled(getattr(kind, name), options, owner=layer)
        for name in ("__call__", "forward")
    }
    members |= {
        "__module__": kind.__module__,
        "_uncompiled": layer,
        "__reduce_ex__": lambda self, protocol: (_compiled_layer, (layer, options)),
    }
    twin: Layer = object.__new__(type(kind.__name__, (kind,), members))
    twin.__dict__ = layer.__dict__
    return twin


@dataclass(frozen=True, repr=False)
class Explanation:
    graphs: list[Graph]
    graph_breaks: list[GraphBreak]

    def to_dot(self) -> str:
        """The graphs as Graphviz source."""
        return printer.to_dot(self.graphs)

    def kernel_sources(self, device: str = "cpu") -> list[str]:
        """The generated code of each graph: LLVM IR for "cpu"."""
        return [backends.source(graph, device) for graph in self.graphs]

    def __repr__(self) -> str:
        graphs, breaks = len(self.graphs), len(self.graph_breaks)
        summary = f"{graphs} graph{'s' * (graphs != 1)}, {breaks} graph break{'s' * (breaks != 1)}"
        return "\n\n".join([summary, *map(str, self.graph_breaks), *map(str, self.graphs)])


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Call `function` once, compiled afresh, and report its graphs and why it broke."""
    with translation_cache() as cache:
        to_static(function, backend="array")(*args, **kwargs)
    return Explanation(cache.graphs, cache.graph_breaks)
