"""A large reduction over leading axes takes two stages, the first on groups of whole rows.

That stage can then share a band, and a core, with the steps that make or use those rows.
"""

from typing import NamedTuple

from stillframe.ir.sizes import Shape, example, is_local, product
from stillframe.ir.types import ArrayType

_LARGE = 100_000  # bytes
_FEWEST_TERMS, _MOST_TERMS = 16, 64  # of one partial result
_FEWEST_GROUPS = 8


class Split(NamedTuple):
    axis: int  # which becomes two in `shape`: the group, and the row within it
    shape: Shape
    first: tuple[int, ...]  # the axes of `shape` that each stage folds
    second: tuple[int, ...]


def split(operand: ArrayType, axes: tuple[int, ...]) -> Split | None:
    shape = operand.shape
    kept = [at for at, size in enumerate(shape) if at not in axes and size != 1]
    if is_local(shape) or not kept or example(product(shape)) * operand.dtype.itemsize < _LARGE:
        return None
    for axis in reversed([at for at in range(kept[0]) if shape[at] != 1]):
        size, terms = shape[axis], example(product([shape[at] for at in axes if at > axis]))
        choices = range(-(-_FEWEST_TERMS // terms), max(_MOST_TERMS // terms, 1) + 1)
        rows = next((n for n in choices if n == 1 or (type(size) is int and size % n == 0)), None)
        if rows is not None and example(product(shape[: axis + 1])) // rows >= _FEWEST_GROUPS:
            groups = size if rows == 1 else size // rows
            first = (axis + 1, *(at + 1 for at in axes if at > axis))
            second = tuple(range(axis + 1))
            return Split(axis, (*shape[:axis], groups, rows, *shape[axis + 1 :]), first, second)
    return None
