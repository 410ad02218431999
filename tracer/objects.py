"""Looks at real objects without running any of the user's code."""

from typing import Any

from stillframe.tracer.values import MISSING, builtin_base


def read_field(instance: Any, name: str) -> Any:
    try:
        return builtin_base(type(instance)).__getattribute__(instance, name)
    except (AttributeError, ValueError):  # an empty cell raises ValueError
        return MISSING


def is_record(kind: Any) -> bool:
    """Whether it is a frozen dataclass whose hash and equality are the generated ones."""
    if not getattr(vars(kind).get("__dataclass_params__"), "frozen", False):
        return False
    codes = (getattr(method, "__code__", None) for method in (kind.__hash__, kind.__eq__))
    return all(code is not None and code.co_filename == "<string>" for code in codes)


def has_plain_attributes(kind: type) -> bool:
    base = builtin_base(kind)
    return kind.__getattribute__ is base.__getattribute__ and kind.__setattr__ is base.__setattr__


def stores_plainly(instance: Any, name: str, reading: bool = False) -> bool:
    """Whether `instance.name` means the entry in its `__dict__`."""
    shadowed = any(
        hasattr(type(vars(base).get(name)), "__set__") for base in type(instance).__mro__
    )
    return not shadowed and (reading or has_plain_attributes(type(instance)))
