"""Getting and setting attributes, after the data model."""

import functools
import itertools
import types
from typing import Any

import numpy as np

from stillframe.runtime.array import Array
from stillframe.runtime.forms import Either
from stillframe.runtime.modes import Untraceable
from stillframe.runtime.plain import DeviceArray
from stillframe.runtime.tensor import Tensor
from stillframe.tracer.code import operations
from stillframe.tracer.interpreter import Tracer, handles
from stillframe.tracer.kinds import is_a
from stillframe.tracer.objects import stores_plainly
from stillframe.tracer.script import is_plain_name
from stillframe.tracer.semantics.arrays import leaf, member
from stillframe.tracer.semantics.exceptions import TRACEBACK, require_no_outer_error
from stillframe.tracer.semantics.lookup import (
    bind,
    class_attribute,
    defines,
    methods_of,
    required,
    special,
    type_of,
)
from stillframe.tracer.semantics.scalars import fold, is_scalar
from stillframe.tracer.values import (
    CONTAINERS,
    DESCRIPTORS,
    FIELDS,
    MISSING,
    SCALARS,
    Bound,
    Generator,
    Raised,
    Super,
    is_builtin_type,
    natively,
    unsupported,
    would_raise,
)

_ITERABLES: tuple[Any, ...] = [], (), "", range(0), set(), {}, {}.values(), {}.items()

# C types whose attributes are found in the ordinary way, and whose fields are safe to read.
_ORDINARY = (
    *(object, type, slice, property, classmethod, staticmethod, BaseException, functools.partial),
    *(types.FunctionType, types.BuiltinFunctionType, types.CellType, types.ModuleType),
    *(types.SimpleNamespace, types.GeneratorType, np.ufunc, range, *CONTAINERS, *SCALARS),
    *(types.MappingProxyType, zip, enumerate, map, filter, reversed, *DESCRIPTORS),
    *(kind for name, kind in vars(itertools).items() if type(kind) is type and name[0] != "_"),
    *(type(iter(each)) for each in _ITERABLES),
    type(reversed([])),
    *map(type, ({}.keys(), {}.values(), {}.items())),
)


def attribute(t: Tracer, instance: Any, name: str) -> Any:
    """The attribute, or MISSING."""
    instance = t.use(instance)
    while type(instance) is Either:  # a Python number has other attributes than NumPy's
        t.inputs.expect((~instance.is_weak)._value())
        instance = instance.strong
    if type(instance) is Super:
        return _inherited(t, instance, name)
    if type(instance) in (Bound, types.MethodType):
        parts = dict(zip(("__func__", "__self__"), unbind(t, instance)))
        return parts[name] if name in parts else attribute(t, parts["__func__"], name)
    if instance is TRACEBACK:
        raise unsupported("a traceback")
    own = _in_plain_sight(t, instance, name)
    if own is not MISSING:
        return own
    try:
        hook = class_attribute(t, type_of(t, instance), "__getattribute__")
        if type(hook) in DESCRIPTORS:
            value = generic(t, instance, name, hook.__objclass__)
        else:
            value = t.call(hook, instance, name)
    except Raised as raised:
        if not _is_absence(t, raised) or not defines(t, instance, "__getattr__"):
            raise
        value = MISSING
    if value is MISSING and defines(t, instance, "__getattr__"):
        return t.call(special(t, instance, "__getattr__"), name)
    return value


def unbind(t: Tracer, method: Any) -> tuple[Any, Any]:
    if type(method) is Bound:
        return method.function, method.instance
    return t.field(method, "__func__"), t.field(method, "__self__")


def _in_plain_sight(t: Tracer, instance: Any, name: str) -> Any:
    """The commonest case. Its guard is `instance.name` itself, so the class needs none."""
    entry = t.outside.get(id(instance))
    if entry is None or is_a(instance, type | Array) or not type(instance).__dictoffset__:
        return MISSING
    hook: Any = type(instance).__getattribute__
    if (
        type(hook) not in DESCRIPTORS
        or hook.__objclass__ not in _ORDINARY
        or not is_plain_name(name)
    ):
        return MISSING
    namespace = t.instance_dict(instance)
    if (
        namespace is None
        or name not in namespace
        or not stores_plainly(instance, name, reading=True)
    ):
        return MISSING
    # On an instance that lacks the entry, `instance.name` must not run the user's code.
    classes = [vars(base) for base in type(instance).__mro__ if not is_builtin_type(base)]
    if any("__getattr__" in each or hasattr(type(each.get(name)), "__get__") for each in classes):
        return MISSING
    return t.item(namespace, name, f"{entry.ref.expr}.{name}")


def generic(t: Tracer, instance: Any, name: str, owner: type) -> Any:
    """`owner.__getattribute__`, giving MISSING for an absent attribute."""
    is_ours = is_scalar(instance) or is_a(instance, Array)
    if not (is_ours or owner in _ORDINARY or issubclass(owner, BaseException)):
        raise unsupported(f"an attribute of a {owner.__name__}")
    kind = type_of(t, instance)
    found = class_attribute(t, kind, name)
    if found is not MISSING and defines(t, found, "__set__") and defines(t, found, "__get__"):
        return bind(t, found, instance, kind)
    if is_a(instance, type):
        own = class_attribute(t, instance, name)
        own = own if own is MISSING else bind(t, own, MISSING, instance)
    elif is_a(instance, Tensor) and (not hasattr(Tensor, name) or _is_private(name)):
        own = _tensor_extra(t, instance, name)
    elif is_ours:
        own = (
            fold(t, getattr, instance, name)
            if kind.__dictoffset__ and found is MISSING
            else MISSING
        )
    else:
        namespace = t.instance_dict(instance)
        own = MISSING if namespace is None else t.item(namespace, name)
        is_lacking = own is MISSING and found is MISSING and owner is types.ModuleType
        if is_lacking and t.item(namespace, "__getattr__") is not MISSING:
            raise unsupported(f"the module attribute {name}, which is made on demand,")
    return own if own is not MISSING or found is MISSING else bind(t, found, instance, kind)


def _is_private(name: str) -> bool:
    return name.startswith("_") and not name.endswith("__")


def _tensor_extra(t: Tracer, tensor: Tensor, name: str) -> Any:
    """An attribute that a user has put on a Tensor."""
    if _is_private(name):
        raise unsupported(f"the private attribute {name} of a Tensor")
    entry = t.entry(tensor)
    if entry is None:
        for other in tensor._alternatives():
            if hasattr(type(other), name) or _tensor_extra(t, other, name) is not MISSING:
                raise tensor._storage.unresolved()
        return MISSING
    if name not in vars(entry.ref.value):
        absent = f"{t.script.constant(name)} not in {entry.ref.expr}.__dict__"
        t.script.require(absent, f"{entry.ref.label}.{name} is absent")
        return MISSING
    expression = f"{entry.ref.expr}.__dict__[{t.script.constant(name)}]"
    return t.read(vars(entry.ref.value)[name], expression, f"{entry.ref.label}.{name}")


def _inherited(t: Tracer, proxy: Super, name: str) -> Any:
    instance = t.use(proxy.instance)
    on_class = is_a(instance, type) and proxy.owner in instance.__mro__
    kind = instance if on_class else type_of(t, instance)
    found = MISSING if name == "__class__" else class_attribute(t, kind, name, after=proxy.owner)
    if found is MISSING and hasattr(super(Super, proxy), name):
        raise unsupported(f"the attribute {name} of super()")
    return found if found is MISSING else bind(t, found, MISSING if on_class else instance, kind)


@methods_of(*FIELDS)
def _field(t: Tracer, method: Any, descriptor: Any, instance: Any, /, *rest: Any) -> Any:
    instance = t.use(instance)
    if method.__name__ != "__get__" or rest:
        raise unsupported(f"{method.__name__} of a builtin descriptor")
    name = descriptor.__name__
    if name == "__class__":
        return type_of(t, instance)
    if is_a(instance, Array):
        found = member(instance, name)
        if not is_a(found, property):
            raise unsupported(f"the attribute {name} of an array")
        return leaf(t, found.fget, instance)
    if is_scalar(instance):
        return fold(t, getattr, instance, name)
    if name == "__dict__" and not is_a(instance, type):
        return t.instance_dict(instance)
    if name == "__traceback__" and t.entry(instance) is None:
        return TRACEBACK
    if name == "__context__" and t.entry(instance) is None and instance.__context__ is None:
        require_no_outer_error(t)  # what the caller is handling would be the context
    computed = type(descriptor) is types.GetSetDescriptorType
    if (
        name == "__dict__"
        or type(instance) is Generator
        or (computed and descriptor.__objclass__ not in _ORDINARY)
    ):
        raise unsupported(f"the attribute {name} of a {descriptor.__objclass__.__name__}")
    return t.field(instance, name)


def _is_absence(t: Tracer, raised: Raised) -> bool:
    return issubclass(type_of(t, raised.error), AttributeError)


def absent(t: Tracer, instance: Any, name: str) -> Exception:
    instance = t.use(instance)
    if is_a(instance, type | types.ModuleType | Super | DeviceArray):
        return would_raise(f"there is no attribute {name}")
    kind = type_of(t, instance)
    shown = f"numpy.{kind.__name__}" if kind.__module__ == "numpy" else kind.__name__
    return Raised(AttributeError(f"{shown!r} object has no attribute {name!r}", name=name))


def _as_name(t: Tracer, name: Any) -> str:
    name = t.pin(t.use(name))
    if type(name) is not str:
        raise would_raise("an attribute's name must be a string")
    return name


@handles(getattr)
def _getattr(t: Tracer, instance: Any, name: Any, default: Any = MISSING, /) -> Any:
    name = _as_name(t, name)
    try:
        value = attribute(t, instance, name)
    except Raised as raised:
        if default is MISSING or not _is_absence(t, raised):
            raise
        return default
    if value is MISSING and default is MISSING:
        raise absent(t, instance, name)
    return default if value is MISSING else value


@handles(hasattr)
def _hasattr(t: Tracer, instance: Any, name: Any, /) -> bool:
    return _getattr(t, instance, name, operations.EXHAUSTED) is not operations.EXHAUSTED


@handles(setattr)
def _setattr(t: Tracer, instance: Any, name: Any, value: Any, /) -> None:
    t.call(required(t, instance, "__setattr__"), name, value)


@handles(delattr)
def _delattr(t: Tracer, instance: Any, name: Any, /) -> None:
    t.call(required(t, instance, "__delattr__"), name)


@handles(vars)
def _vars(t: Tracer, *instance: Any) -> Any:
    if len(instance) != 1:
        raise Untraceable("frame", "vars() reads the real frame")
    return _getattr(t, instance[0], "__dict__")


@handles(operations.special_method)
def _special_method(t: Tracer, instance: Any, name: str) -> Any:
    return required(t, instance, name)


def slot(t: Tracer, descriptor: Any, instance: Any, name: Any, value: Any = MISSING, /) -> Any:
    """A C type's `__getattribute__`, `__setattr__` or `__delattr__`."""
    name, owner = _as_name(t, name), descriptor.__objclass__
    if descriptor.__name__ == "__getattribute__":
        value = generic(t, instance, name, owner)
        if value is MISSING:
            raise absent(t, instance, name)
        return value
    if (
        is_a(instance, Tensor)
        and name in ("grad", "requires_grad", "recompute")
        and value is not MISSING
    ):
        return leaf(t, getattr(Tensor, name).fset, instance, value)
    special_kind = is_a(instance, Array | Bound | Super | Generator) or is_scalar(instance)
    if special_kind or not (owner in _ORDINARY or issubclass(owner, BaseException)):
        raise unsupported(f"changing an attribute of a {type_of(t, instance).__name__}")
    found = class_attribute(t, type(instance), name)
    if found is not MISSING and (defines(t, found, "__set__") or defines(t, found, "__delete__")):
        _set_through(t, t.use(found), instance, value)
    elif is_a(instance, type):
        _set_on_class(t, instance, name, value)
    else:
        namespace = t.instance_dict(instance)
        if namespace is None or (value is MISSING and t.item(namespace, name) is MISSING):
            raise (
                absent(t, instance, name) if namespace is not None else would_raise("no such slot")
            )
        t.set_item(namespace, name, value)
    return None


def _set_through(t: Tracer, descriptor: Any, instance: Any, value: Any) -> None:
    arguments = (instance,) if value is MISSING else (instance, value)
    method = class_attribute(t, type(descriptor), "__delete__" if value is MISSING else "__set__")
    if method is not MISSING and type(method) not in DESCRIPTORS:
        t.call(method, descriptor, *arguments)
    elif is_a(descriptor, property):
        t.call(t.field(descriptor, "fdel" if value is MISSING else "fset"), *arguments)
    elif type(descriptor) not in FIELDS or descriptor.__name__ in ("__class__", "__dict__"):
        raise unsupported(f"setting an attribute through a {type(descriptor).__name__}")
    elif value is MISSING and t.field(instance, descriptor.__name__) is MISSING:
        raise would_raise(f"{descriptor.__name__} is not set")
    elif descriptor.__objclass__ is types.CellType or not is_builtin_type(descriptor.__objclass__):
        t.set_field(instance, descriptor.__name__, value)
    elif t.entry(instance) is not None:
        raise unsupported(f"setting {descriptor.__name__} of a {type(instance).__name__}")
    elif value is not TRACEBACK:
        t.changing(instance)
        natively(t.set_field, instance, descriptor.__name__, t.pin(t.use(value)))


def _set_on_class(t: Tracer, kind: type, name: str, value: Any) -> None:
    t.changing(kind)
    entry = t.entry(kind)
    if value is MISSING or name.startswith("__") or is_builtin_type(kind):
        raise unsupported(f"this change to the class {kind.__name__}")
    if entry is None:
        type.__setattr__(kind, name, value)
    else:
        old = f"{entry.ref.expr}.__dict__.get({t.script.constant(name)})"
        t.finalisers.dropping(vars(kind).get(name), old, f"{entry.ref.label}.{name}")
        entry.items[name] = value
        t.log_call(type.__setattr__, kind, name, value)
