"""The contract that every back end keeps."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from stillframe.ir.graph import Node
from stillframe.ir.sizes import Symbol, substitute

# Takes an array for each of a graph's inputs, then an int for each of its symbols. Returns a
# fresh row-major array for each output, and has written to the inputs that the graph writes.
Executable: TypeAlias = Callable[..., tuple[Any, ...]]


class GraphFailed(Exception):
    """The data made a node fail. Nothing was written, so Python can run the same code instead."""


def bound_attrs(node: Node, sizes: Mapping[Symbol, int]) -> dict[str, Any]:
    """A node's attributes for one call."""
    return {k: substitute(v, sizes) for k, v in node.attrs.items()} if sizes else node.attrs
