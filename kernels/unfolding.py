"""Matrices that are reshaped windows, as in a convolution. A product can read them in place."""

from typing import NamedTuple

import numpy as np

from stillframe.ir.ops.views import Path
from stillframe.ir.sizes import Size, example, product
from stillframe.kernels.loops import Region

_NARROWEST, _SHALLOWEST = 12, 24


class Unfolded(NamedTuple):
    """The transposed matrices: their elements, and where each row and each column starts."""

    region: Region
    rows: bytes
    columns: bytes


def is_worth_turning(m: Size, depth: Size, n: Size) -> bool:
    """Whether to compute (m, depth) @ (depth, n) as its transpose, which spares copying the second.

    It is then the first that is copied, and `m` that has to fill vectors.
    """
    return _NARROWEST <= example(m) < example(n) and example(depth) >= _SHALLOWEST


def transposed(windows: Region, path: Path) -> Unfolded | None:
    """`path` is a reshape and then permutes. None unless it merges only axes of known layout."""
    (_, shape), *permutes = path
    axes = [(size, stride) for size, stride in zip(windows.shape, windows.strides) if size != 1]
    groups: list[list[tuple[Size, Size]]] = []
    for size in shape:
        groups.append([])
        while product([each for each, _ in groups[-1]]) != size:
            if not axes:
                return None
            groups[-1].append(axes.pop(0))
    for _, order in permutes:
        groups = [groups[axis] for axis in order]
    *batch, columns, rows = groups
    is_known = all(isinstance(each, int) for axis in (*rows, *columns) for each in axis)
    if not is_known or any(len(group) > 1 for group in batch):
        return None
    kept = [axis for group in (*batch, rows, columns) for axis in group or [(1, 0)]]
    sizes, strides = zip(*kept)
    region = Region(windows.buffer, sizes, strides, windows.offset)
    return Unfolded(region, _offsets(rows), _offsets(columns))


def _offsets(axes: list[tuple[Size, Size]]) -> bytes:
    grids = np.ix_(*(np.arange(example(size)) * example(stride) for size, stride in axes))
    return np.asarray(sum(grids), np.int64).tobytes()
