"""Array types, and the arithmetic of shapes and strides."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from stillframe.ir.sizes import Shape, Size, equal, is_local, product

DType: TypeAlias = np.dtype[Any]

BOOL: DType = np.dtype(np.bool_)
INDEX: DType = np.dtype(np.int64)


class ArrayType(NamedTuple):
    dtype: DType
    shape: Shape

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


def broadcast_shapes(*shapes: Shape) -> Shape:
    result: list[Size] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size != 1 and not equal(size, result[axis]):
                listed = " ".join(map(str, shapes))
                raise ValueError(f"operands could not be broadcast together with shapes {listed}")
            elif size != 1 and is_local(result[axis]) and not is_local(size):
                result[axis] = size
    return tuple(result)


def same_shape(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(map(equal, a, b))


def check_broadcasts_to(shape: Shape, target: Shape) -> None:
    pairs = zip(reversed(shape), reversed(target))
    if len(shape) > len(target) or not all(a == 1 or equal(a, b) for a, b in pairs):
        raise ValueError(f"could not broadcast input array from shape {shape} into shape {target}")


def dense_strides(shape: Shape) -> Shape:
    """Row-major strides. Like every stride in the IR, they count elements."""
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def is_dense(shape: Shape, strides: Shape) -> bool:
    return all(n == 1 or a == b for n, a, b in zip(shape, strides, dense_strides(shape)))


def restride(shape: Shape, strides: Shape, new_shape: Shape) -> Shape | None:
    """Strides that show the same memory in `new_shape`, or None where that takes a copy."""
    if 0 in shape or is_dense(shape, strides):
        return dense_strides(new_shape)
    old = [(size, stride) for size, stride in zip(shape, strides) if size != 1]
    if is_local((shape, new_shape)):
        return _restride_by_form(old, new_shape)
    result: list[Size] = []
    covered: Size = 1  # of the run of old axes that is being split, innermost first
    run: Size = 1
    step: Size = 1
    for size in reversed(new_shape):
        if size != 1 and equal(covered, run):
            (run, step), covered = old.pop(), 1
        result.append(step * covered)
        covered = covered * size
        while covered > run:
            outer, stride = old.pop()
            if not equal(stride, step * run):
                return None
            run = run * outer
    return tuple(reversed(result))


def _restride_by_form(old: list[tuple[Size, Size]], new_shape: Shape) -> Shape | None:
    """The same with no guard, so None may also mean that it takes a copy at only some sizes."""
    result: list[Size] = []
    covered: Size = 1
    run, step = old.pop() if old else (1, 1)
    for size in reversed(new_shape):
        while old and old[-1][1] == step * run:
            run = run * old.pop()[0]
        if old and covered == run:
            (run, step), covered = old.pop(), 1
        result.append(step * covered)
        covered = covered * size
    return None if old else tuple(reversed(result))
