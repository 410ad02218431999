"""`export_onnx`: traces the function, names its inputs and outputs, and writes the file."""

import inspect
import os
from collections.abc import Iterator
from typing import Any

from stillframe.deploying import check_path, standalone
from stillframe.files import write_atomically
from stillframe.ir.sizes import Size, symbols_in
from stillframe.ir.types import INDEX
from stillframe.onnx_export.builder import Builder, NoForm, Origin
from stillframe.onnx_export.lowering import lower
from stillframe.tracer.cache import describe
from stillframe.tracer.exporting import Slot, Standalone
from stillframe.tracer.reports import GraphBreak, GraphBreakError


def export_onnx(fn: Any, path: str | os.PathLike[str], *example_args: Any) -> None:
    """Write `fn`, a function or a Layer, and the weights that it reads as one ONNX file.

    The leading size of each array is free, unless `InputSpec`s say which sizes are. What cannot
    be exported raises `GraphBreakError` with the line at fault, and leaves `path` as it was.
    """
    try:
        from stillframe.onnx_export.encoding import encode
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "export_onnx needs the onnx package: pip install onnx", name=error.name
        ) from error
    check_path("export_onnx", path)
    program = standalone(fn, example_args)
    _check_pure(fn, program)
    builder, size_names = _build(fn, program)
    try:
        data = encode(builder, getattr(fn, "__name__", type(fn).__name__), size_names)
    except NoForm as problem:
        what, origin = (*problem.args, None)[:2]
        remedy = "compute it outside the exported function, or from other ops"
        raise _refusal(fn, origin, "no-onnx-form", f"{what} has no ONNX form", remedy) from None
    write_atomically(path, data)


def _refusal(fn: Any, origin: Origin, kind: str, reason: str, remedy: str) -> GraphBreakError:
    place = origin if origin and origin[1] else describe(getattr(fn, "forward", fn))[0][:3]
    consequence = "The function cannot be exported."
    return GraphBreakError(GraphBreak(*place, None, kind, reason, remedy, consequence))


def _check_pure(fn: Any, program: Standalone) -> None:
    graph = program.graph
    names = dict(zip(graph.inputs, [*_input_names(fn, program), *program.weights]))
    for target, value in graph.writes.items():
        reason = f"this writes to `{names[target]}`, and an ONNX model keeps no state"
        remedy = "return the new value instead, or call eval() on a Layer that is training"
        raise _refusal(fn, value.origin, "side-effect", reason, remedy)
    if not graph.outputs:
        raise _refusal(fn, None, "no-result", "the function returns no array", "")


def _build(fn: Any, program: Standalone) -> tuple[Builder, dict[Size, str]]:
    b, graph = Builder(), program.graph
    inputs = [b.input(x.type, name) for name, x in zip(_input_names(fn, program), graph.inputs)]
    size_names: dict[Size, str] = {}
    for value, node in zip(inputs, graph.inputs):
        for axis, size in enumerate(node.shape):
            if not isinstance(size, int) and size not in size_names:
                size_names[size] = f"{value.name}_{axis}"
                (symbol,) = symbols_in(size)
                shape = b.emit("Shape", value, dtype=INDEX)
                b.symbols[symbol] = b.emit("Gather", shape, b.const(axis))
    b.free.update(b.symbols)
    weights = [b.stored(array, name) for name, array in program.weights.items()]
    outputs = lower(b, graph, inputs + weights)
    b.origin = None
    for name, at in _slots("output", program.result):
        b.output(outputs[at], graph.outputs[at].type, name)
    return b, size_names


def _input_names(fn: Any, program: Standalone) -> list[str]:
    try:
        given = inspect.signature(getattr(fn, "forward", fn)).bind(*program.arguments).arguments
    except (TypeError, ValueError):  # it has no signature to go by
        given = {"input": program.arguments}
    found = {at: path for name, value in given.items() for path, at in _slots(name, value)}
    return [found[at] for at in sorted(found)]


def _slots(name: str, nest: Any) -> Iterator[tuple[str, int]]:
    """The path to each array in a nest, and its position in the graph."""
    if isinstance(nest, Slot):
        yield name, nest.position
    elif isinstance(nest, dict | tuple | list):
        for key, item in nest.items() if isinstance(nest, dict) else enumerate(nest):
            yield from _slots(f"{name}.{key}", item)
