"""What instructions do, as functions, where the standard library has none.

The tracer recognises these and evaluates them on its own values. They really run when one of them
is the operation at a graph break.
"""

import builtins
import importlib
import itertools
import sys
from collections.abc import Iterable, Mapping
from types import CellType, CodeType, FunctionType
from typing import Any

EXHAUSTED: Any = object()
SEQUENCE_FLAG, MAPPING_FLAG, MATCH_SELF_FLAG = 1 << 5, 1 << 6, 1 << 22  # of `type.__flags__`


def nothing() -> None:
    pass


def build_tuple(*items: Any) -> tuple[Any, ...]:
    return items


def build_list(*items: Any) -> list[Any]:
    return list(items)


def build_set(*items: Any) -> set[Any]:
    return set(items)


def build_dict(*pairs: Any) -> dict[Any, Any]:
    return dict(zip(pairs[::2], pairs[1::2]))


def build_keyed_dict(*values_then_keys: Any) -> dict[Any, Any]:
    return dict(zip(values_then_keys[-1], values_then_keys))


def build_string(*parts: str) -> str:
    return "".join(parts)


def merge_mapping(target: dict[Any, Any], other: Mapping[Any, Any], keywords: bool) -> None:
    addition = {**other}
    for name in addition.keys() & target.keys() if keywords else ():
        raise TypeError(f"got multiple values for keyword argument {name!r}")
    target.update(addition)


def unpack(iterable: Iterable[Any], before: int, after: int | None) -> tuple[Any, ...]:
    """`after` counts the targets behind a starred one, and is None if there is no star."""
    items = list(iterable if after is not None else itertools.islice(iterable, before + 1))
    if len(items) < before + (after or 0):
        expected = before if after is None else f"at least {before + after}"
        raise ValueError(f"not enough values to unpack (expected {expected}, got {len(items)})")
    if after is None:
        if len(items) > before:
            sized = sys.version_info >= (3, 14) and type(iterable) in (list, tuple, dict)
            got = f", got {len(iterable)}" if sized else ""  # type: ignore[arg-type, unused-ignore]
            raise ValueError(f"too many values to unpack (expected {before}{got})")
        return tuple(items)
    rest = len(items) - after
    return (*items[:before], items[before:rest], *items[rest:])


def builtins_of(scope: dict[str, Any]) -> dict[str, Any]:
    found = scope.get("__builtins__", builtins)
    return found if isinstance(found, dict) else vars(found)


def load_name(name: str, *scopes: dict[str, Any]) -> Any:
    for scope in (*scopes, builtins_of(scopes[-1])):
        if name in scope:
            return scope[name]
    raise NameError(f"name {name!r} is not defined", name=name)


def delete_name(name: str, scope: dict[str, Any]) -> None:
    if scope.pop(name, EXHAUSTED) is EXHAUSTED:
        raise NameError(f"name {name!r} is not defined", name=name)


def new_cell(*content: Any) -> CellType:
    return CellType(*content)


def load_cell(cell: CellType, name: str, is_free: bool) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        pass
    problem = f"variable {name!r} where it is not associated with a value"
    if is_free:
        raise NameError(f"cannot access free {problem} in enclosing scope", name=name)
    raise UnboundLocalError(f"cannot access local {problem}")


def make_function(scope: dict[str, Any], code: CodeType, *parts: Any) -> FunctionType:
    """`parts` alternates the names of attributes and their values."""
    given = dict(zip(parts[::2], parts[1::2]))
    function = FunctionType(code, scope, closure=given.pop("__closure__", None))
    for name, value in given.items():
        is_flat = name == "__annotations__" and isinstance(value, tuple)
        setattr(function, name, build_dict(*value) if is_flat else value)
    return function


def special_method(instance: Any, name: str) -> Any:
    """For `with`, which looks at the type alone."""
    for base in type(instance).__mro__:
        if name in vars(base):
            found = vars(base)[name]
            return found.__get__(instance, type(instance)) if hasattr(found, "__get__") else found
    raise TypeError(
        f"{type(instance).__name__!r} object does not support the context manager protocol"
    )


def exception_details(error: BaseException) -> tuple[Any, ...]:
    return type(error), error, error.__traceback__


def exception_matches(error: BaseException, kinds: Any) -> bool:
    kinds = kinds if isinstance(kinds, tuple) else (kinds,)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        raise TypeError("catching classes that do not inherit from BaseException is not allowed")
    return any(kind in type(error).__mro__ for kind in kinds)


def throw(*error_and_cause: Any) -> None:
    match error_and_cause:
        case (error,):
            raise error
        case (error, cause):
            raise error from cause
    raise


def advance(iterator: Any, sent: Any) -> tuple[bool, Any]:
    """One step of `yield from`: whether it has ended, and the value yielded or returned."""
    try:
        return False, next(iterator) if sent is None else iterator.send(sent)
    except StopIteration as stop:
        return True, stop.value


def import_name(scope: dict[str, Any], name: str, level: int, names: Any) -> Any:
    return builtins_of(scope)["__import__"](name, scope, None, names, level)


def import_from(module: Any, name: str) -> Any:
    if hasattr(module, name):
        return getattr(module, name)
    try:
        return importlib.import_module(f"{module.__name__}.{name}")
    except ModuleNotFoundError:
        raise ImportError(f"cannot import name {name!r} from {module.__name__!r}") from None


def has_type_flag(subject: Any, flag: int) -> bool:
    return bool(type(subject).__flags__ & flag)


# The tracer steps through those below, as it does through user code.


def call_super(function: Any, owner: type, instance: Any) -> Any:
    """`super()` with no arguments, where the name may mean something else."""
    return super(owner, instance) if function is super else function()


def load_name_or_cell(namespace: dict[str, Any], cell: CellType, name: str) -> Any:
    """In a class body, a variable of the enclosing function."""
    return namespace[name] if name in namespace else load_cell(cell, name, True)


def set_up_annotations(namespace: dict[str, Any]) -> None:
    namespace.setdefault("__annotations__", {})


def match_keys(subject: Any, keys: tuple[Any, ...]) -> tuple[Any, ...] | None:
    values = []
    for key in keys:
        value = subject.get(key, EXHAUSTED)
        if value is EXHAUSTED:
            return None
        values.append(value)
    return tuple(values)


def match_class(subject: Any, kind: Any, names: tuple[str, ...], count: int) -> Any:
    if not isinstance(subject, kind):
        return None
    values = []
    positional = getattr(kind, "__match_args__", None) if count else ()
    if positional is None and count == 1 and kind.__flags__ & MATCH_SELF_FLAG:
        values.append(subject)
    elif count > len(positional or ()):
        raise TypeError(f"{kind.__name__}() accepts fewer than {count} positional sub-patterns")
    for name in (positional or ())[:count] + names:
        value = getattr(subject, name, EXHAUSTED)
        if value is EXHAUSTED:
            return None
        values.append(value)
    return tuple(values)
