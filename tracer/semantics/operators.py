"""Operators, and the builtins that only dispatch to a special method."""

import abc
import collections
import operator
import types
from typing import Any

from stillframe.runtime.array import Array
from stillframe.runtime.modes import Untraceable
from stillframe.runtime.plain import PlainArray, PlainScalar
from stillframe.tracer.code import operations
from stillframe.tracer.interpreter import Tracer, handles
from stillframe.tracer.kinds import is_a
from stillframe.tracer.semantics.lookup import (
    class_attribute,
    defines,
    refuse,
    required,
    special,
    type_of,
)
from stillframe.tracer.semantics.scalars import fold, is_scalar, plain
from stillframe.tracer.values import (
    MISSING,
    SINGLETONS,
    Bound,
    Ref,
    is_builtin_type,
    is_named,
    is_nan,
    natively,
    unsupported,
    would_raise,
)

_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()
_MIRRORS = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}


def _binary(t: Tracer, function: Any, name: str, a: Any, b: Any, in_place: bool = False) -> Any:
    a, b = t.use(a), t.use(b)
    if is_scalar(a) and is_scalar(b):
        return fold(t, function, a, b)
    forward, reflected = f"__{name}__", f"__{_MIRRORS.get(name, 'r' + name)}__"
    left, right = type_of(t, a), type_of(t, b)
    attempts = [(a, forward, b), (b, reflected, a)]
    if is_a(a, Array) or is_a(b, Array):
        attempts = _with_arrays(attempts, name)
        opts_out = t.use(class_attribute(t, right, "__array_ufunc__")) is None
        if opts_out and is_a(a, PlainArray) and not in_place:
            del attempts[0]
    elif left is right and name not in _MIRRORS:
        del attempts[1]
    elif left is not right and issubclass(right, left):
        inherited = t.use(class_attribute(t, left, reflected))
        if name in _MIRRORS or t.use(class_attribute(t, right, reflected)) is not inherited:
            attempts.reverse()
    if in_place and any(instance is a for instance, _, _ in attempts):
        attempts.insert(0, (a, f"__i{name}__", b))
        if name == "add" and left in (list, collections.deque) and defines(t, b, reflected):
            attempts.insert(0, (b, reflected, a))  # Python tries arithmetic before concatenation
    for instance, method_name, other in attempts:
        method = special(t, instance, method_name)
        result = NotImplemented if method is MISSING else t.call(method, other)
        if not _is_singleton(t, result, NotImplemented):
            return result
        if is_a(instance, PlainArray) and method is not MISSING:
            raise unsupported(f"an operator between an array and a {type_of(t, other).__name__}")
    if name in ("eq", "ne"):
        return _is(t, a, b) is (name == "eq")
    if is_builtin_type(left) and is_builtin_type(right) and not in_place:
        refuse(t, function, a, b)
    raise would_raise(f"{name} is not defined for {left.__name__} and {right.__name__}")


def _with_arrays(attempts: list[tuple[Any, str, Any]], name: str) -> list[tuple[Any, str, Any]]:
    """Numbers and sequences leave the operation to the array."""
    (a, _, b), _ = attempts
    for sequence, count in ((a, b), (b, a)):
        if name == "mul" and is_a(sequence, list | tuple | str) and is_a(count, PlainScalar):
            count._real("repeating a sequence")
    is_text = is_a(a.value if type(a) is Ref else a, str | bytes)
    if (is_scalar(a) and not is_text) or type(a) in (list, tuple):
        return attempts[1:]
    return attempts


def _register_binary(name: str, function: Any, in_place: Any = None) -> None:
    handles(function)(lambda t, a, b, /: _binary(t, function, name, a, b))
    if in_place is not None:
        handles(in_place)(lambda t, a, b, /: _binary(t, function, name, a, b, in_place=True))


for _name in _ARITHMETIC:
    _register_binary(_name, getattr(operator, f"__{_name}__"), getattr(operator, f"__i{_name}__"))
for _name in _MIRRORS:
    _register_binary(_name, getattr(operator, _name))
_register_binary("divmod", divmod)


@handles(pow)
def _pow(t: Tracer, base: Any, exp: Any, mod: Any = None) -> Any:
    return t.call(operator.pow, base, exp) if t.use(mod) is None else fold(t, pow, base, exp, mod)


def _register_unary(function: Any, *names: str, gives: type | None = None) -> None:
    """`function(x, ...)` is the first of these methods that `x` has."""

    @handles(function)
    def dispatch(t: Tracer, *args: Any, **kwargs: Any) -> Any:
        if not args or is_scalar(t.use(args[0])) or kwargs:
            return fold(t, function, *args, **kwargs)
        name = next((name for name in names if defines(t, args[0], name)), names[0])
        if len(names) == 1 and not defines(t, args[0], name):
            refuse(t, function, *args)
        rest = args[1:] or ([""] if function is format else [])
        result = t.call(required(t, args[0], name), *rest)
        if gives is not None and type_of(t, result) is not gives:
            raise would_raise(f"{name} did not return a {gives.__name__}")
        return result


for _name in ("neg", "pos", "invert", "abs"):
    _register_unary(getattr(operator, _name), f"__{_name}__")
_register_unary(abs, "__abs__")
_register_unary(round, "__round__")
_register_unary(len, "__len__", gives=int)
_register_unary(operator.index, "__index__", gives=int)
_register_unary(int, "__int__", "__index__", gives=int)
_register_unary(float, "__float__", "__index__", gives=float)
_register_unary(complex, "__complex__", "__float__", "__index__", gives=complex)
_register_unary(str, "__str__", gives=str)
_register_unary(repr, "__repr__", gives=str)
_register_unary(format, "__format__", gives=str)


@handles(bool, operator.truth)
def _truth(t: Tracer, value: Any = False, /) -> Any:
    value = t.use(value)
    if type(value) is bool:
        return value
    if is_scalar(value):
        return t.use(fold(t, bool, value))
    if is_a(value, Array):
        raise Untraceable(
            "data-dependent-branch",
            f"which way this goes depends on the value of a {value._data.type}, "
            "which exists only once the graph has run",
            "mark the function with @capture_control_flow, or use where()",
        )
    if defines(t, value, "__bool__"):
        result = t.use(t.call(required(t, value, "__bool__")))
        if type(result) is not bool:
            raise would_raise("__bool__ did not return a bool")
        return result
    return _truth(t, t.call(len, value)) if defines(t, value, "__len__") else True


@handles(operator.not_)
def _not(t: Tracer, value: Any, /) -> bool:
    return not _truth(t, value)


def _is_singleton(t: Tracer, value: Any, singleton: Any) -> bool:
    """This needs to know nothing else about a value from outside."""
    if type(value) is not Ref or value.used is not MISSING:
        return t.use(value) is singleton
    verb = "is" if value.value is singleton else "is not"
    shown = "the end" if singleton is operations.EXHAUSTED else singleton
    condition = f"{value.expr} {verb} {t.script.constant(singleton)}"
    t.script.require(condition, f"{value.label} {verb} {shown}")
    return value.value is singleton


@handles(operator.is_)
def _is(t: Tracer, a: Any, b: Any, /) -> bool:
    for value, other in ((a, b), (b, a)):
        if type(other) in SINGLETONS or other is operations.EXHAUSTED:
            return _is_singleton(t, value, other)
    a, b = t.use(a), t.use(b)
    if a is b:
        return True
    if type_of(t, a) is not type_of(t, b):
        return False
    if is_a(a, Array) and b._storage in a._storage.twins:
        raise a._storage.unresolved()
    if type(a) is Bound or type(b) is Bound:
        return False
    if type(a) is Ref or type(b) is Ref or (is_scalar(a) and type(a) is not bool and a == b):
        raise unsupported("the identity of a number or a string")
    first, second = t.entry(a), t.entry(b)
    if first is None or second is None or is_named(a):
        return False
    same = first.ref.value is second.ref.value  # one tuple may have been read twice
    verb = "is" if same else "is not"
    meaning = f"{first.ref.label} {verb} {second.ref.label}"
    t.script.require(f"{first.ref.expr} {verb} {second.ref.expr}", meaning)
    return same


@handles(operator.is_not)
def _is_not(t: Tracer, a: Any, b: Any, /) -> bool:
    return not _is(t, a, b)


@handles(operator.getitem)
def _getitem(t: Tracer, container: Any, key: Any, /) -> Any:
    container = t.use(container)
    if is_a(container, type) and not defines(t, container, "__getitem__"):
        return t.invoke(t.call(getattr, container, "__class_getitem__"), (key,), {})
    if not defines(t, container, "__getitem__"):
        refuse(t, operator.getitem, container, key)
    return t.invoke(required(t, container, "__getitem__"), (key,), {})


@handles(operator.setitem)
def _setitem(t: Tracer, container: Any, key: Any, value: Any, /) -> None:
    t.call(required(t, container, "__setitem__"), key, value)


@handles(operator.delitem)
def _delitem(t: Tracer, container: Any, key: Any, /) -> None:
    t.call(required(t, container, "__delitem__"), key)


@handles(operator.contains)
def _contains(t: Tracer, container: Any, item: Any, /) -> bool:
    if defines(t, container, "__contains__"):
        return t.truth(t.call(required(t, container, "__contains__"), item))
    return any(equal(t, each, item) for each in t.iterate(container))


@handles(operator.countOf)
def _count_of(t: Tracer, container: Any, item: Any, /) -> int:
    return sum(equal(t, each, item) for each in t.iterate(container))


@handles(operator.indexOf)
def _index_of(t: Tracer, container: Any, item: Any, /) -> int:
    for at, each in enumerate(t.iterate(container)):
        if equal(t, each, item):
            return at
    raise would_raise("the item is not in the sequence")


def equal(t: Tracer, a: Any, b: Any) -> bool:
    """As containers compare their items."""
    if is_nan(t.use(a)) and is_nan(t.use(b)):
        raise unsupported("looking for NaN, which matches only the very same object,")
    return t.use(a) is t.use(b) or t.truth(t.call(operator.eq, a, b))


@handles(slice)
def _slice(t: Tracer, *parts: Any) -> Any:
    return natively(slice, *parts)


# Types


@handles(type)
def _type(t: Tracer, value: Any, /) -> Any:
    return type_of(t, value)


@handles(callable)
def _callable(t: Tracer, value: Any, /) -> bool:
    return defines(t, value, "__call__")


@handles(operations.has_type_flag)
def _has_type_flag(t: Tracer, subject: Any, flag: int) -> bool:
    return bool(type_of(t, subject).__flags__ & flag)


@handles(isinstance)
def _isinstance(t: Tracer, value: Any, kinds: Any, /) -> Any:
    kind, kinds = type_of(t, value), t.use(kinds)
    if type(kinds) is tuple:
        return any(_isinstance(t, value, each) for each in kinds)
    if _has_own_checks(kinds):
        return kind is kinds or t.truth(t.call(required(t, kinds, "__instancecheck__"), value))
    if any("__class__" in vars(base) for base in kind.__mro__[:-1]):
        raise unsupported("isinstance() on an object that disguises its class")
    return _issubclass(t, kind, kinds)


@handles(issubclass)
def _issubclass(t: Tracer, kind: Any, kinds: Any, /) -> Any:
    kinds = t.use(kinds)
    if type(kinds) is tuple:
        return any(_issubclass(t, kind, each) for each in kinds)
    if type(kinds) is types.UnionType:
        return _issubclass(t, kind, kinds.__args__)
    if _has_own_checks(kinds):
        return t.truth(t.call(required(t, kinds, "__subclasscheck__"), kind))
    kind, kinds = plain(t, kind), plain(t, kinds)
    result = natively(issubclass, kind, kinds)
    # The answer changes when `__bases__` is set, or a virtual subclass is registered.
    can_change = is_a(kinds, abc.ABCMeta) or not any(map(is_builtin_type, (kind, kinds)))
    if can_change and kind is not kinds and id(kind) not in t.born and id(kinds) not in t.born:
        test = f"issubclass({t.script.identity(kind)}, {t.script.identity(kinds)})"
        meaning = f"{kind.__name__} is{' not' * (not result)} a {kinds.__name__}"
        t.script.require(test if result else f"not {test}", meaning)
    return result


def _has_own_checks(kinds: Any) -> bool:
    custom = (b for b in type(kinds).__mro__ if not is_builtin_type(b) and b is not abc.ABCMeta)
    return any({"__instancecheck__", "__subclasscheck__"} & vars(b).keys() for b in custom)


@handles(hash)
def _hash(t: Tracer, value: Any, /) -> Any:
    value = t.use(value)
    if is_scalar(value) or type(value) is tuple:
        return fold(t, hash, value)
    return t.call(required(t, value, "__hash__"))


@handles(id)
def _id(t: Tracer, value: Any, /) -> Any:
    """Only an object from outside has an address that will still be right when the call runs."""
    entry = t.entry(t.use(value))
    if entry is None:
        raise unsupported("id() of a new object")
    return t.read(id(entry.ref.value), f"id({entry.ref.expr})", f"id({entry.ref.label})")
