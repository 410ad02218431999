"""Constants as JSON. An array is a tuple; anything else that JSON lacks is `{tag: content}`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stillframe.ir.types import DType
from stillframe.programs.limits import Invalid, need

DTYPES = {each.name: each for each in map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 u8 e f d F D".split())}
_PYTHON_TYPES = {kind.__name__: kind for kind in (bool, int, float, complex)}


def dtype_name(dtype: DType) -> str:
    need(dtype.name in DTYPES and dtype.isnative, f"the format has no dtype {dtype}")
    return dtype.name


def dtype_named(name: Any) -> DType:
    need(type(name) is str and name in DTYPES, f"the format has no dtype {name!r:.40}")
    return DTYPES[name]


def array_from(data: Any, dtype: DType) -> NDArray[Any]:
    """Native code counts on a bool being 0 or 1."""
    valid = dtype.kind != "b" or np.frombuffer(data, np.uint8).max(initial=0) <= 1
    need(valid, "a bool is neither 0 nor 1")
    return np.frombuffer(data, dtype)


def encode(value: Any, special: Callable[[Any], Any]) -> Any:
    """`special` comes first, and gives None for what it leaves to this function."""
    found, kind = special(value), type(value)
    if found is not None:
        return found
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return {"float": repr(value)}
    if kind is complex:
        return {"complex": [repr(value.real), repr(value.imag)]}
    if isinstance(value, tuple | list):
        items = [encode(item, special) for item in value]
        return items if isinstance(value, tuple) else {"list": items}
    if kind is dict:
        return {"dict": encode(tuple(value.items()), special)}
    if kind is slice:
        return {"slice": encode((value.start, value.stop, value.step), special)}
    if isinstance(value, np.dtype):
        return {"dtype": dtype_name(value)}
    if kind is type and value in _PYTHON_TYPES.values():
        return {"class": value.__name__}
    if kind is type and issubclass(value, np.number | np.bool_):
        return {"class": f"numpy.{dtype_name(np.dtype(value))}"}
    if isinstance(value, np.number | np.bool_):
        return {"scalar": [dtype_name(value.dtype), value.tobytes().hex()]}
    raise Invalid(f"a {kind.__name__} is not plain data")


def decode(data: Any, special: Callable[[str, Any], Any]) -> Any:
    """`special(tag, content)` gives None for a tag that it does not know."""
    if data is None or type(data) in (bool, int, str):
        return data
    match data:
        case list():
            return tuple(decode(item, special) for item in data)
        case {"float": str(text)}:
            return float(text)
        case {"complex": [str(real), str(imag)]}:
            return complex(float(real), float(imag))
        case {"list": list(items)}:
            return list(decode(items, special))
        case {"dict": list(pairs)}:
            return dict(decode(pairs, special))
        case {"slice": [_, _, _] as parts}:
            return slice(*decode(parts, special))
        case {"dtype": name}:
            return dtype_named(name)
        case {"class": str(name)}:
            return _PYTHON_TYPES.get(name) or dtype_named(name.removeprefix("numpy.")).type
        case {"scalar": [name, str(digits)]}:
            (scalar,) = array_from(bytes.fromhex(digits), dtype_named(name))
            return scalar
        case dict() if len(data) == 1 and (found := special(*next(iter(data.items())))) is not None:
            return found
    raise Invalid(f"{data!r:.60} is not a value that may stand here")
