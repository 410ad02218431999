"""The axes that a loop really has, once those that every access walks as one are joined."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from stillframe.ir.sizes import Size
from stillframe.kernels.loops import Affine, Loop, Place, Position


class Axis(NamedTuple):
    """`number` is the innermost of the loop's axes that it joins."""

    number: int
    extent: Size


def accesses(loop: Loop) -> list[Affine]:
    everything = (*loop.expressions(), *(store.place for store in loop.stores))
    return [each.position for each in everything if isinstance(each, Place | Position)]


def collapse(loop: Loop) -> tuple[list[Axis], list[Axis]]:
    """Those that it keeps, and those that it folds."""
    positions = accesses(loop)

    def join(numbers: Iterable[int]) -> list[Axis]:
        axes: list[Axis] = []
        for number in numbers:
            extent = loop.shape[number]
            if extent == 1:
                continue
            if axes and all(
                at.strides[axes[-1].number] == at.strides[number] * extent for at in positions
            ):
                extent = extent * axes.pop().extent
            axes.append(Axis(number, extent))
        return axes

    return join(a for a in range(len(loop.shape)) if a not in loop.axes), join(loop.axes)


def suitability(loop: Loop, axes: Sequence[Axis]) -> int:
    """How well the loop's reads suit lanes, or threads, side by side on the last of these axes."""
    strides = [load.position.strides[axes[-1].number] for load in loop.loads()]
    return sum(1 if stride in (1, -1) else 0 if stride == 0 else -1 for stride in strides)
