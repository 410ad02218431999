"""Deep comparison of values, to rounding."""

import types
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from stillframe.runtime import devices
from stillframe.runtime.tensor import Tensor

# By the size of a real element. Fused code reorders sums and has its own exp and tanh.
_TOLERANCES = {2: 1e-2, 4: 2e-5}
_DOUBLE_TOLERANCE = 1e-11


def assert_same(actual: Any, expected: Any, where: str) -> None:
    """Raise an AssertionError that says where inside `where` the two first differ."""
    _compare(actual, expected, where, {})


def _compare(actual: Any, expected: Any, where: str, seen: dict[tuple[int, int], Any]) -> None:
    if actual is expected or (id(actual), id(expected)) in seen:
        return
    seen[id(actual), id(expected)] = actual, expected  # held, so that their ids are not reused
    _equal(_type_name(actual), _type_name(expected), f"type({where})")
    if isinstance(expected, Tensor):
        for name in ("device", "requires_grad"):
            _equal(getattr(actual, name), getattr(expected, name), f"{where}.{name}")
        # Through copies, because numpy() changes how the tape treats a Tensor's memory.
        _compare_arrays(actual.detach().copy().numpy(), expected.detach().copy().numpy(), where)
        _compare(actual.grad, expected.grad, f"{where}.grad", seen)
    elif devices.is_array(expected):
        found, wanted = (devices.move(each, devices.CPU) for each in (actual, expected))
        _compare_arrays(found, wanted, where)
    elif isinstance(expected, np.generic | float | complex):
        _compare_arrays(np.asarray(actual), np.asarray(expected), where)
    elif isinstance(expected, Mapping):
        _equal(list(actual), list(expected), f"list({where})")
        for key in expected:
            _compare(actual[key], expected[key], f"{where}[{key!r}]", seen)
    elif isinstance(expected, list | tuple | deque):
        _equal(len(actual), len(expected), f"len({where})")
        for at, (a, b) in enumerate(zip(actual, expected)):
            _compare(a, b, f"{where}[{at}]", seen)
    elif isinstance(expected, type | types.FunctionType):
        _equal(actual.__qualname__, expected.__qualname__, where)
    elif isinstance(expected, set | str | int) or not _has_attributes(expected):
        _equal(actual, expected, where)
    else:
        if isinstance(expected, BaseException):
            _compare(actual.args, expected.args, f"{where}.args", seen)
        found, wanted = _attributes(actual), _attributes(expected)
        _equal(sorted(found), sorted(wanted), f"vars({where})")
        for name in wanted:
            _compare(found[name], wanted[name], f"{where}.{name}", seen)


def _type_name(value: object) -> str:
    """A class that the function defines is a new object in each run, so names are compared."""
    return f"{type(value).__module__}.{type(value).__qualname__}"


def _has_attributes(value: object) -> bool:
    return hasattr(value, "__dict__") or bool(getattr(value, "__slots__", ()))


def _attributes(value: object) -> dict[str, Any]:
    slots = {
        name: getattr(value, name)
        for base in type(value).__mro__
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType) and hasattr(value, name)
    }
    return {**getattr(value, "__dict__", {}), **slots}


def _equal(actual: Any, expected: Any, where: str) -> None:
    if actual != expected:
        raise AssertionError(f"{where} is {actual!r} when compiled, but {expected!r} when eager")


def _compare_arrays(actual: Any, expected: Any, where: str) -> None:
    _equal(actual.dtype, expected.dtype, f"{where}.dtype")
    _equal(actual.shape, expected.shape, f"{where}.shape")
    message = f"{where} differs: ACTUAL is compiled, DESIRED is eager"
    if expected.dtype.kind not in "fc":
        np.testing.assert_array_equal(actual, expected, message)
        return
    tolerance = tolerance_of(expected.dtype)
    absolute = tolerance * scale_of(expected)
    np.testing.assert_allclose(actual, expected, tolerance, absolute, err_msg=message)


def tolerance_of(dtype: np.dtype[Any]) -> float:
    return _TOLERANCES.get(np.finfo(dtype).dtype.itemsize, _DOUBLE_TOLERANCE)


def scale_of(expected: Any) -> float:
    """After cancellation, an element's error follows the size of its terms and not its own."""
    sizes = np.abs(np.asarray(expected)[np.isfinite(expected)].astype(np.complex128))
    return max(float(np.median(sizes[sizes > 0])) if sizes.any() else 0.0, 0.1)
