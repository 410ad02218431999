"""What saved programs and ONNX files are both made from."""

import inspect
from collections.abc import Sequence
from typing import Any

from stillframe.nn import Layer
from stillframe.tracer.cache import describe
from stillframe.tracer.exporting import Standalone, export
from stillframe.tracer.specs import InputSpec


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
