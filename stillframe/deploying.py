"""What saved programs and ONNX files are both made from."""

import inspect
import os
from collections.abc import Sequence
from typing import Any

from stillframe.nn import Layer
from stillframe.tracer.cache import describe
from stillframe.tracer.exporting import Standalone, export
from stillframe.tracer.specs import InputSpec


def check_path(name: str, path: object) -> None:
    """Before tracing, which would take a path among the examples for an argument."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(
            f"the order is {name}(fn, path, *example_args), but path is a {type(path).__name__}"
        )


def standalone(function: Any, examples: Sequence[Any]) -> Standalone:
    """The `input_spec` of a compiled function says which sizes are free."""
    is_function = inspect.isroutine(function)
    declared = getattr(function if is_function else type(function).__call__, "_declared", None)
    args, specs = list(examples), {}
    for at, name, spec in declared.specs if declared else ():
        at -= not inspect.isfunction(function)  # `self` is given already
        if at == len(args):
            args.append(spec)
        elif at < len(args) and not isinstance(args[at], InputSpec):
            spec.check(name, args[at])
            specs[at] = spec
    owner = getattr(function, "__self__", function)
    named = owner.state_dict() if isinstance(owner, Layer) else {}
    return export(function, args, specs, describe(function)[0], named)
