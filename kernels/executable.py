"""The contract that every back end keeps."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

from stillframe.ir.graph import Node
from stillframe.ir.sizes import Symbol, substitute, symbols_in

# Takes an array for each of a graph's inputs, then an int for each of its symbols. Returns a
# fresh row-major array for each output, and has written to the inputs that the graph writes.
Executable: TypeAlias = Callable[..., tuple[Any, ...]]


class GraphFailed(Exception):
    """The data made a node fail. Nothing was written, so Python can run the same code instead."""


def bound_attrs(node: Node, sizes: dict[Symbol, int]) -> dict[str, Any]:
    """A node's attributes for one run. A symbol that it binds becomes a function that sets it."""
    if not sizes and not node.op.binds:
        return node.attrs
    return {
        name: functools.partial(sizes.__setitem__, *symbols_in(value))
        if name in node.op.binds
        else substitute(value, sizes)
        for name, value in node.attrs.items()
    }
