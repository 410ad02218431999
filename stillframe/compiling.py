"""`to_static`."""

import functools
import inspect
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar, overload

from stillframe.kernels.cpu.threads import thread_count
from stillframe.nn import Layer
from stillframe.runtime import backends
from stillframe.tracer import markers
from stillframe.tracer.cache import compiled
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
    thread_count()  # a bad setting is the user's error, which tracing would take for one of ours
    again = functools.partial(
        to_static, backend=backend, full_graph=full_graph, input_spec=input_spec
    )
    if function is None:
        return again
    if isinstance(function, staticmethod | classmethod):
        return type(function)(again(function.__func__))
    if input_spec is not None:
        is_layer = isinstance(function, Layer)
        described = type(function).forward if is_layer else function
        options = options._replace(declared=Declaration.of(described, input_spec, is_layer))
    if isinstance(function, Layer):
        return _compiled_layer(getattr(type(function), "_uncompiled", function), options)
    return _compiled_function(function, options)


def _compiled_function(function: Any, options: Options) -> Any:
    wrapper = compiled(_uncompiled(function), options)
    if inspect.isfunction(function) and _named(function) is not function:
        return wrapper  # as under a decorator: the name will be the wrapper's, and pickle uses that
    return _Unnamed(wrapper, function, options)


def _named(function: Any) -> Any:
    """What pickle would find under the function's name."""
    found = sys.modules.get(function.__module__)
    for name in function.__qualname__.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found


class _Unnamed(functools.partial[Any]):
    """A compiled function whose name belongs to the original, so it is pickled as a recipe.

    A real function cannot say how it is pickled. In all else this passes for one.
    """

    __slots__ = ("_recipe",)
    _recipe: tuple[Any, Options]

    def __new__(cls, wrapper: Any, function: Any, options: Options) -> "_Unnamed":
        self = super().__new__(cls, wrapper)
        self._recipe = function, options
        functools.update_wrapper(self, wrapper)
        self.__wrapped__ = wrapper.__wrapped__  # type: ignore[attr-defined]
        return self

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return types.FunctionType

    def __getattr__(self, name: str) -> Any:
        return getattr(self.func, name)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if _named(self) is self:  # after `f = to_static(f)`
            return self.__qualname__
        return _compiled_function, self._recipe

    def __repr__(self) -> str:
        return repr(self.func)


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
