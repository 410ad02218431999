"""The ONNX form of each op that is not elementwise and holds no region."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stillframe.ir.graph import Node
from stillframe.ir.ops.library import Operand
from stillframe.ir.ops.sources import constant, literal_value
from stillframe.ir.ops.views import Key, Span, broadcast, select
from stillframe.ir.sizes import Shape, product, symbols_in
from stillframe.ir.types import BOOL, INDEX, ArrayType
from stillframe.onnx_export.builder import FLAG, NUMBER, Builder, NoForm, Value


def _bind(b: Builder, node: Node, value: Value) -> Value:
    (symbol,) = symbols_in(node.attrs["symbol"])
    b.symbols[symbol] = value
    return value


def _sorted(b: Builder, node: Node, x: Value, axis: int) -> tuple[Value, Value]:
    """The values and their positions. TopK is stable, but has no place for NaN."""

    def order_of(key: Value) -> Value:
        order, count = b.fresh(INDEX), b.sizes([node.shape[axis]])
        b.step("TopK", [key, count], b.fresh(key.dtype), order, axis=axis, largest=0)
        return order

    def taken(values: Value, order: Value) -> Any:
        return b.emit("GatherElements", values, order, axis=axis)

    if x.dtype.kind == "f":
        is_nan = b.emit("IsNaN", x, dtype=BOOL)
        order = order_of(b.cast(b.where(is_nan, math.inf, x), np.promote_types(x.dtype, "f")))
        order = taken(order, order_of(taken(b.cast(is_nan, INDEX), order)))
    else:
        order = order_of(b.cast(x ^ 2**63 if x.dtype == np.uint64 else x, INDEX))
    return taken(x, order), order


def _library(b: Builder, node: Node, *operands: Value) -> Any:
    function, given = node.attrs["function"], node.attrs["arguments"]
    if function == "cumsum" and isinstance(given.args[0], Operand):
        axis = given.args[1] if len(given.args) > 1 else given.kwargs.get("axis")
        x = b.reshape(b.cast(operands[0], node.dtype), node.shape)  # flat, if there is no axis
        return _running_sum(b, x, axis or 0)
    if function in ("sort", "argsort") and given.args[:1] == [Operand(0)]:
        options = dict(zip(("axis", "kind", "order"), given.args[1:])) | given.kwargs
        if options.keys() <= {"axis", "kind", "stable"} and options.get("axis", -1) is not None:
            values, order = _sorted(b, node, operands[0], int(options.get("axis", -1)))
            return values if function == "sort" else order
    if any(each.op is not constant for each in node.inputs):
        raise NoForm(f"np.{function}")
    known = [literal_value(**each.attrs) for each in node.inputs]
    made = node.op.array(np, *known, **node.attrs)  # such as np.eye(3)
    return b.stored(np.asarray(made)) if node.has_one_result else [*map(b.stored, made)]


# Views


def _select(b: Builder, node: Node, x: Value) -> Any:
    key: Key = node.attrs["to"]
    entries = zip((entry for entry in key if entry is not None), node.inputs[0].shape)
    for axis, (entry, size) in reversed(list(enumerate(entries))):
        if not isinstance(entry, Span):
            x = b.emit("Gather", x, b.size(entry), axis=axis)
        elif entry.step < 0:  # Slice would read a bound of -1 as the last element
            places = b.iota(entry.length) * entry.step + b.size(entry.start)
            x = b.emit("Gather", x, places, axis=axis)
        elif entry != (0, size, 1):
            bounds = entry.start, entry.start + entry.length * entry.step, axis, entry.step
            x = b.emit("Slice", x, *(b.sizes([each]) for each in bounds))
    kept = (entry for entry in key if entry is None or isinstance(entry, Span))
    return b.unsqueeze(x, *(axis for axis, entry in enumerate(kept) if entry is None))


def _windows(b: Builder, node: Node, x: Value) -> Any:
    axis, size, stride, dilation = node.attrs["to"]
    offsets = b.const(np.arange(size)[:, None] * dilation)
    return b.emit("Gather", x, offsets + b.iota(node.shape[axis + 1]) * stride, axis=axis)


def _update(b: Builder, node: Node, x: Value, y: Value) -> Any:
    """Take the same views of an array of positions, to learn where each element goes."""
    margins = _margins(node)
    if margins is not None:
        fill = b.const(literal_value(**node.inputs[0].inputs[0].attrs), x.dtype)
        return b.widened(lambda y, fill: b.emit("Pad", y, b.sizes(margins), fill), y, fill)
    count = product(node.shape)
    view, places = node, b.reshape(b.iota(count), node.shape)
    for op, to in node.attrs["path"]:
        view = Node(op, view, to=to)
        places = FORMS[op.name](b, view, places)
    written = [product(view.shape)]
    places, y = b.reshape(places, written), b.reshape(b.expand(y, view.shape), written)
    return b.reshape(b.emit("ScatterElements", b.reshape(x, [count]), places, y), node.shape)


def _margins(node: Node) -> Shape | None:
    """If an update only puts a block into a uniform array, the room before it and after it."""
    (base, block), path = node.inputs, node.attrs["path"]
    uniform = base.op is broadcast and base.inputs[0].op is constant and not base.inputs[0].shape
    if not uniform or len(path) != 1 or path[0].op is not select or not block.shape:
        return None
    key = path[0].to
    if not all(isinstance(entry, Span) and entry.step == 1 for entry in key):
        return None
    if block.shape != tuple(span.length for span in key):
        return None
    after = (size - span.start - span.length for size, span in zip(base.shape, key))
    return (*(span.start for span in key), *after)


# Positions that are data


def _picked(indices: Sequence[Node]) -> Shape:
    """The type rule has compared these sizes already, so any that is not 1 will do."""
    rank = max(len(index.shape) for index in indices)
    padded = ((1,) * (rank - len(index.shape)) + index.shape for index in indices)
    return tuple(next((n for n in sizes if n != 1), 1) for sizes in zip(*padded))


def _gather(b: Builder, node: Node, x: Value, *indices: Value) -> Any:
    if len(indices) == 1:
        return b.emit("Gather", x, *indices)
    shape, used = node.inputs[0].shape, len(indices)
    rows = b.reshape(x, (product(shape[:used]), *shape[used:]))
    return b.emit("Gather", rows, _flat_index(b, indices, shape))


def _flat_index(b: Builder, indices: Sequence[Value], shape: Shape) -> Any:
    place = indices[0]
    for index, size in zip(indices[1:], shape[1:]):
        place = place * b.size(size) + index
    return place


def _scatter(b: Builder, node: Node, x: Value, y: Value, *indices: Value) -> Any:
    picked, rest = _picked(node.inputs[2:]), node.shape[len(indices) :]
    count, rows, width = product(picked), product(node.shape[: len(indices)]), product(rest)
    places = b.reshape(_flat_index(b, indices, node.shape), [count])
    x, y = b.reshape(x, (rows, width)), b.reshape(b.expand(y, picked + rest), (count, width))
    if not node.attrs["add"] and count != 1:
        # ONNX leaves open which write to one place stays, so make them all write the last value.
        nobody = b.expand(b.const(0), [rows])
        last = b.emit("ScatterElements", nobody, places, b.iota(count), reduction="max")
        y = b.emit("Gather", y, b.emit("Gather", last, places))
    places = b.expand(b.unsqueeze(places, 1), (count, width))
    how = "add" if node.attrs["add"] else "none"
    out = b.widened(lambda x, y: b.emit("ScatterElements", x, places, y, reduction=how), x, y)
    return b.reshape(out, node.shape)


def _positions(b: Builder, node: Node, mask: Value) -> list[Value]:
    found = b.emit("Squeeze", b.emit("NonZero", mask, dtype=INDEX), b.const([0]))
    padding = b.sizes(node.inputs[0].shape) - b.emit("Shape", found)
    padded = b.emit("Concat", found, b.emit("Expand", b.const(0), padding), axis=0)
    return [padded, b.emit("Size", found)]


# Reductions


def _reduce(op: str, b: Builder, node: Node, x: Value) -> Any:
    axes = node.attrs["axes"]
    return b.widened(lambda x: b.emit(op, x, b.const(axes)), x) if axes else x


def _running_sum(b: Builder, x: Value, axis: int) -> Any:
    return b.widened(lambda x: b.emit("CumSum", x, b.const(axis)), x)


def _sum(b: Builder, node: Node, x: Value) -> Any:
    """onnxruntime reduces integers through float64, so they take the end of a running sum."""
    if x.dtype.kind not in "iu":
        return _reduce("ReduceSum", b, node, x)
    x = b.cast(x, INDEX)
    for axis in node.attrs["axes"]:
        along = b.const([axis])
        x = b.emit("Pad", x, b.const([0, 1]), b.const(0), along)  # the axis may be empty
        x = b.emit("Gather", _running_sum(b, x, axis), b.const([-1]), axis=axis)
    return b.cast(x, node.dtype)


def _product(b: Builder, node: Node, x: Value) -> Any:
    """For the same reason, integers are multiplied in a loop."""
    if x.dtype.kind not in "iu":
        return _reduce("ReduceProd", b, node, x)
    shape = list(node.inputs[0].shape)
    for axis in node.attrs["axes"]:
        count, shape[axis] = shape[axis], 1
        type = ArrayType(x.dtype, tuple(shape))
        with b.nested() as body:
            index, again, total = map(b.input, (NUMBER, FLAG, type))
            b.output(again, FLAG)
            b.output(total * b.emit("Gather", x, b.unsqueeze(index, 0), axis=axis), type)
        ones, x = b.expand(b.const(1, x.dtype), shape), b.fresh(x.dtype)
        b.step("Loop", [b.size(count), b.const(True, BOOL), ones], x, body=body)
    return x


def _extreme(op: str, b: Builder, node: Node, x: Value) -> Any:
    if x.dtype == np.uint64:  # with the top bit flipped, they are in the same order as int64
        return _reduce(op, b, node, x ^ 2**63) ^ 2**63
    found = _reduce(op, b, node, x)
    if x.dtype.kind != "f":
        return found
    nans = b.cast(b.emit("IsNaN", x, dtype=BOOL), x.dtype)  # which a runtime may pass over
    return b.where(_reduce("ReduceMax", b, node, nans) > 0, math.nan, found)


# By name: (builder, node, *operands) -> a value, or a list with one for each result.
FORMS: dict[str, Callable[..., Any]] = {
    "constant": lambda b, node: b.const(literal_value(**node.attrs), node.dtype),
    "iota": lambda b, node: b.iota(node.attrs["count"]),
    "size_value": lambda b, node: b.size(node.attrs["size"]),
    "bind": _bind,
    "library": _library,
    "select": _select,
    "permute": lambda b, node, x: b.emit("Transpose", x, perm=node.attrs["to"]),
    "broadcast": lambda b, node, x: b.expand(x, node.shape),
    "reshape": lambda b, node, x: b.reshape(x, node.shape),
    "afresh": lambda b, node, x: x,
    "windows": _windows,
    "update": _update,
    "concatenate": lambda b, node, *xs: b.emit("Concat", *xs, axis=node.attrs["axis"]),
    "gather": _gather,
    "scatter": _scatter,
    "positions": _positions,
    "sum": _sum,
    "prod": _product,
    "max": functools.partial(_extreme, "ReduceMax"),
    "min": functools.partial(_extreme, "ReduceMin"),
    "cumsum": lambda b, node, x: _running_sum(b, x, node.attrs["axis"]),
    "matmul": lambda b, node, x, y: b.widened(functools.partial(b.emit, "MatMul"), x, y),
}
