"""`to_static` and `explain`."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, overload

from stillframe.ir import printer
from stillframe.ir.graph import Graph
from stillframe.nn import Layer
from stillframe.runtime import backends
from stillframe.tracer import markers
from stillframe.tracer.cache import compiled, translation_cache
from stillframe.tracer.reports import GraphBreak
from stillframe.tracer.sites import Options

_Callable = TypeVar("_Callable", bound=Callable[..., Any])


@overload
def to_static(
    function: _Callable, backend: str | None = None, full_graph: bool = False
) -> _Callable: ...


@overload
def to_static(
    function: None = None, backend: str | None = None, full_graph: bool = False
) -> Callable[[_Callable], _Callable]: ...


def to_static(function: Any = None, backend: str | None = None, full_graph: bool = False) -> Any:
    """A function, method or Layer that does what `function` does, as compiled code.

    `backend` is "native" (the default) or "array", which runs the graph op by op. With
    `full_graph`, anything that would run in Python raises `GraphBreakError` instead.
    """
    options = Options("native" if backend is None else backend, bool(full_graph))
    if options.backend not in backends.BACKENDS:
        raise ValueError(f'unknown backend {backend!r}: use "native" or "array"')
    if function is None:
        return functools.partial(to_static, backend=backend, full_graph=full_graph)
    if isinstance(function, staticmethod | classmethod):
        return type(function)(to_static(function.__func__, backend, full_graph))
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
