"""What the back ends take for granted of a node, beyond what its type rule checks.

Most rules go by an attribute's name or an op's class, so a new op needs none of its own unless
native code reads memory for it in a new way.
"""

import functools
import inspect
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from stillframe.ir.graph import Node, result
from stillframe.ir.op import Op, View
from stillframe.ir.ops.control import require
from stillframe.ir.ops.elementwise import compose
from stillframe.ir.ops.indexing import check_index, gather, positions, scatter
from stillframe.ir.ops.library import library
from stillframe.ir.ops.reductions import matmul
from stillframe.ir.ops.sources import constant
from stillframe.ir.ops.views import Hop, Span, follow_strides, part, reshape, select, update
from stillframe.ir.sizes import Size, at_least
from stillframe.ir.types import BOOL, INDEX, ArrayType, dense_strides
from stillframe.programs.bounds import Bounds, is_size
from stillframe.programs.limits import need
from stillframe.programs.plain_data import array_from, dtype_name
from stillframe.runtime.functions.library import LIBRARY, _Call

_FUNCTIONS = frozenset(
    entry.args[0] if isinstance(entry, functools.partial) else function.__name__
    for function, entry in LIBRARY.items()
)
_ATTRIBUTES = frozenset("add axes axis count data dtype path size to type".split())


class PureCall(_Call):
    """Whatever its arguments ask for, with `out` for instance, it cannot write to an operand."""

    def call(self, xp: Any, function: str, arrays: Sequence[Any]) -> Any:
        views = [np.asarray(array).view() for array in arrays]
        for view in views:
            view.flags.writeable = False
        return super().call(xp, function, views)


def make(bounds: Bounds, op: Op, operands: Sequence[Node], attrs: dict[str, Any]) -> Node:
    """The node, after all the checks that it needs at run time."""
    taken = _ATTRIBUTES.intersection(_parameters(op)[: len(operands)])
    need(not taken, "an operand stands where an attribute should")
    for name, value in attrs.items():
        need(_fits(op, operands, name, value), f"its {name} cannot be {value!r:.60}")
    need(_accepts(op, operands), f"it cannot take {[x.type for x in operands]!s:.200}")
    if op is check_index:
        bounds.shape((attrs["size"],))
    elif op in (gather, scatter):
        split, shape = len(op.grads), operands[0].shape
        need(0 < len(operands) - split <= len(shape), "it has the wrong number of indices")
        indices = enumerate(operands[split:])
        operands = [*operands[:split], *(_checked(bounds, i, shape[a], a) for a, i in indices)]
    elif op is update:
        _check_path(bounds, operands[0], attrs["path"])
    node = Node(op, *operands, **attrs)
    for dtype, shape in node.types:
        dtype_name(dtype)
        bounds.shape(shape)
    if op is constant:
        need(all(type(n) is int for n in node.shape), "its shape is not fixed")
        count = array_from(attrs["data"], node.dtype).size
        need(count == math.prod(node.shape), f"it has {count} elements, and the type {node.type}")
    elif isinstance(op, View) and op is not reshape:  # whose type rule says all
        _check_index_map(node, op)
    return bounds.check(node.on(operands))


@functools.cache
def _parameters(op: Op) -> list[str]:
    """Those of its type rule that an operand could fill."""
    parameters = inspect.signature(op.infer).parameters.values()
    return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]


def _is_axis(value: Any, operands: Sequence[Node]) -> bool:
    return type(value) is int and 0 <= value < len(operands[0].shape)


def _fits(op: Op, operands: Sequence[Node], name: str, value: Any) -> bool:
    match name:
        case "axis":  # `check_index` has it only for its message
            return type(value) is int if op is check_index else _is_axis(value, operands)
        case "axes" if type(value) is tuple:
            return all(_is_axis(a, operands) for a in value) and len(set(value)) == len(value)
        case "index":
            return type(value) is int and 0 <= value < len(operands[0].types)
        case "size" | "count":
            return is_size(value)
        case "dtype":
            return isinstance(value, np.dtype)
        case "type" if op is library and type(value) is tuple:
            return bool(value) and all(type(each) is ArrayType for each in value)
        case "to" if op is part:
            return value in ("real", "imag")
        case "to" if op is select:
            return type(value) is tuple and all(map(_is_entry, value))
        case "to":
            return value is None or (type(value) is tuple and all(map(is_size, value)))
        case "path":
            return type(value) is tuple and all(type(hop) is Hop for hop in value)
        case "function":
            need(value in _FUNCTIONS, f"np.{value!s:.40} is not among the library's functions")
    kinds = {"add": bool, "arguments": PureCall, "axes": tuple, "data": bytes, "type": ArrayType}
    return name not in kinds or type(value) is kinds[name]


def _is_entry(entry: Any) -> bool:
    if type(entry) is Span:
        return all(map(is_size, entry)) and type(entry.step) is int and entry.step != 0
    return entry is None or is_size(entry)


def _accepts(op: Op, operands: Sequence[Node]) -> bool:
    if any(operand.has_one_result == (op is result) for operand in operands):
        return False
    dtypes = [] if op is result else [operand.dtype for operand in operands]
    if op is require or op is check_index:
        return dtypes == [BOOL if op is require else INDEX]
    if op is positions:
        return dtypes == [BOOL] and len(operands[0].shape) == 1
    if op is compose:
        return len(set(dtypes)) == 1 and dtypes[0].char in "fd"
    if op is part:
        return dtypes[0].kind == "c"
    return op is not matmul or all(len(operand.shape) >= 2 for operand in operands)


def _checked(bounds: Bounds, index: Node, extent: Size, axis: int) -> Node:
    source = index
    while isinstance(source.op, View):
        source = source.inputs[0]
    if source.op is check_index and source.attrs["size"] == extent:
        return index
    return make(bounds, check_index, [index], {"size": extent, "axis": axis})


def _check_path(bounds: Bounds, base: Node, path: tuple[Hop, ...]) -> None:
    view = base
    for op, to in path:
        need(isinstance(op, View) and op is not part, f"it cannot write through {op}")
        view = make(bounds, op, [view], {"to": to})
    layout = follow_strides(path, base.shape, dense_strides(base.shape))
    need(layout is not None, "its path takes a copy")


def _check_index_map(node: Node, op: View) -> None:
    """The map is affine, so it stays inside the operand if its lowest and highest corners do."""
    shape, rank = node.inputs[0].shape, len(node.shape)
    units = ([int(a == b) for a in range(rank)] for b in range(-1, rank))
    origin, *moved = (op.index(unit, shape, node.attrs["to"]) or () for unit in units)
    need(len(origin) == len(shape), "its index map does not fit its operand")
    for axis, extent in enumerate(shape):
        low = high = origin[axis]
        for position, length in zip(moved, node.shape):
            step = position[axis] - origin[axis]
            need(type(step) is int, "its index map has a step that is not fixed")
            low, high = low + min(step, 0) * (length - 1), high + max(step, 0) * (length - 1)
        inside = at_least(low, 0) and at_least(extent - 1, high)
        need(inside, f"it reaches outside axis {axis} of {node.inputs[0].type}")
