"""The contract that every back end keeps."""

import functools
import sys
import warnings
from collections.abc import Callable, Collection
from typing import Any, TypeAlias

import numpy as np

from stillframe.ir.graph import Node
from stillframe.ir.sizes import Symbol, substitute, symbols_in

# Takes an array for each of a graph's inputs, then an int for each of its symbols. Returns a
# fresh row-major array for each output, and has written to the inputs that the graph writes.
Executable: TypeAlias = Callable[..., tuple[Any, ...]]

FAULTS = {"divide": "divide by zero", "over": "overflow", "invalid": "invalid value"}


class GraphFailed(Exception):
    """The data made a node fail. Nothing was written, so Python can run the same code instead."""


def bound_attrs(node: Node, sizes: dict[Symbol, int]) -> dict[str, Any]:
    """A node's attributes for one run. A symbol that it binds becomes a function that sets it."""
    if not sizes and not node.op.binds:
        return node.attrs
    return {
        name: functools.partial(sizes.__setitem__, next(symbols_in(value)))
        if name in node.op.binds
        else substitute(value, sizes)
        for name, value in node.attrs.items()
    }


def array_form(node: Node, xp: Any, sizes: dict[Symbol, int]) -> Callable[..., None]:
    """`run(*operands, *results)`, for a node that a back end has no code for."""
    is_ufunc, count = getattr(node.op, "ufunc", None) is not None, len(node.inputs)
    compute = functools.partial(node.op.array, xp, **bound_attrs(node, sizes))
    has_one_result = node.has_one_result

    def run(*arrays: Any) -> None:
        try:
            if is_ufunc:
                getattr(xp, node.op.name)(*arrays[:count], out=arrays[count])
            elif has_one_result:
                xp.copyto(arrays[count], compute(*arrays[:count]), "no")
            else:
                for result, value in zip(arrays[count:], compute(*arrays[:count])):
                    xp.copyto(result, value, "no")
        except Exception as error:
            raise GraphFailed from error

    return run


def warn_of(faults: Collection[str], repeatable: bool) -> None:
    """Warn as NumPy would have, once for each kind, from the line that called the function."""
    modes: Any = np.geterr()
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("stillframe."):
        level, frame = level + 1, frame.f_back
    try:
        for kind, message in FAULTS.items():
            if kind in faults and modes[kind] == "warn":
                warnings.warn(f"{message} encountered in compiled code", RuntimeWarning, level)
    except RuntimeWarning as error:
        if repeatable:  # a filter made it an error, which should come from the user's own line
            raise GraphFailed from error
        raise
