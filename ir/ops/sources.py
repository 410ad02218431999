"""Ops that make an array from nothing."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stillframe.ir.op import Op, Value
from stillframe.ir.types import INDEX, ArrayType, DType


def literal(array: NDArray[Any]) -> dict[str, Any]:
    """The attributes of a `constant`. Bytes keep -0.0 apart from 0.0, and NaN equal to itself."""
    return {"type": ArrayType(array.dtype, array.shape), "data": array.tobytes()}


def literal_value(type: ArrayType, data: bytes) -> NDArray[Any]:
    return np.frombuffer(data, type.dtype).reshape(tuple(map(int, type.shape)))


def scalar(like: Value, value: Any, dtype: DType) -> Value:
    return constant.like(like, **literal(np.array(value, dtype)))


constant = Op(
    name="constant",
    infer=lambda type, data: type,
    array=lambda xp, type, data: xp.array(literal_value(type, data)),
    show=lambda type, data: None if type.shape else str(literal_value(type, data)),
)

iota = Op(
    name="iota",
    infer=lambda count: ArrayType(INDEX, (count,)),
    array=lambda xp, count: xp.arange(count, dtype=INDEX),
)

size_value = Op(
    name="size_value",
    infer=lambda size: ArrayType(INDEX, ()),
    array=lambda xp, size: xp.array(size, INDEX),
    show=lambda size: f"({size})",
)
