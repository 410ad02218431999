"""Functions of ours that compile themselves, where eager calls would be slowest.

Whether one does depends on its arguments alone, never on how often it has run, so a program rounds
the same way each time. The user's cache and its counts see nothing of it.
"""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

from stillframe.runtime.compiled_step import CompiledStep
from stillframe.tracer import markers
from stillframe.tracer.cache import compiled, unread_cache
from stillframe.tracer.sites import Options

_Function = TypeVar("_Function", bound=Callable[..., Any])
_OPTIONS = Options("native", full_graph=False, is_quiet=True)


def compiled_if(
    is_worthwhile: Callable[[Any], bool], per_instance: bool = False
) -> Callable[[_Function], _Function]:
    """The test gets the first argument, which `per_instance` gives translations of its own."""

    def decorate(function: _Function) -> _Function:
        versions: dict[int, Any] = {}

        def choose(*args: Any, **kwargs: Any) -> Any:
            if not args or not is_worthwhile(args[0]):
                return function(*args, **kwargs)
            owner = args[0] if per_instance else function
            if id(owner) not in versions:
                versions[id(owner)] = compiled(function, _OPTIONS, own_cache=unread_cache())
                weakref.finalize(owner, versions.pop, id(owner), None)
            return versions[id(owner)](*args, **kwargs)

        return cast(_Function, markers.like(function, choose))

    return decorate


def is_native_result(x: Any) -> bool:
    """Whether it is a Tensor that came, with a gradient, out of native code."""
    edge = getattr(x, "_edge", None)
    return edge is not None and type(edge.step) is CompiledStep and edge.step.is_native


markers.TRANSPARENT_CODES.append(compiled_if(bool)(print).__code__)
