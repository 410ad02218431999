"""The C math functions, on vectors."""

from collections.abc import Callable

from stillframe.kernels.cpu.builder import Function, Value

_INSTRUCTIONS = ("sqrt", "fabs", "floor", "ceil", "trunc", "rint", "copysign")
_VECTOR_FORMS: dict[str, Callable[..., Value]] = {}


def is_vectorised(function: str) -> bool:
    return function in _INSTRUCTIONS or function in _VECTOR_FORMS


def apply(code: Function, function: str, *args: Value) -> Value:
    if function in _INSTRUCTIONS:
        return code.intrinsic(function, *args)
    args = tuple(code.unify(*args))
    if function in _VECTOR_FORMS and args[0].lanes > 1:
        return _VECTOR_FORMS[function](code, *args)
    return by_lane(code, function, *args)


def by_lane(code: Function, function: str, *args: Value) -> Value:
    """Call the C library on each lane. It is slow, and exact about special values and errors."""
    dtype, lanes = args[0].dtype, args[0].lanes
    name = function + ("f" if dtype.itemsize == 4 else "")
    if lanes == 1:
        return code.call(name, dtype, *args)
    results = code.reserve(dtype, lanes)
    with code.loop(0, lanes) as lane:
        value = code.call(name, dtype, *(code.lane(arg, lane) for arg in args))
        code.store(value, code.offset(results, lane, dtype))
    return code.load(results, dtype, lanes)
