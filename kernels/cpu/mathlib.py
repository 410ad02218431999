"""The C math functions, on vectors."""

from stillframe.kernels.cpu import elementary
from stillframe.kernels.cpu.builder import Function, Value

_INSTRUCTIONS = ("sqrt", "fabs", "floor", "ceil", "trunc", "rint", "copysign", "fma")
_VECTOR_FORMS = elementary.FORMS


def is_vectorised(function: str) -> bool:
    return function in _INSTRUCTIONS or function in _VECTOR_FORMS


def apply(code: Function, function: str, *args: Value) -> Value:
    if function in _INSTRUCTIONS:
        return code.intrinsic(function, *args)
    args = tuple(code.unify(*args))
    if function in _VECTOR_FORMS and args[0].lanes > 1:
        return _by_vector(code, function, *args)
    return by_lane(code, function, *args)


def _by_vector(code: Function, function: str, *args: Value) -> Value:
    value, unusual = _VECTOR_FORMS[function](code, *args)
    if unusual is None:
        return value
    result = code.variable(value)
    with code.when(code.any(unusual), rare=True):
        # The other lanes keep their values, so that no result depends on its neighbours.
        result.set(code.where(unusual, by_lane(code, function, *args), value))
    return result.get()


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
