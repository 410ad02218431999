"""Calling functions, methods, classes and other objects."""

import contextlib
import functools
import inspect
import operator
import os
import sys
import sysconfig
import types
from collections.abc import Callable, Sequence
from typing import Any

from stillframe.runtime.array import Array
from stillframe.runtime.modes import Untraceable
from stillframe.tracer import markers
from stillframe.tracer.code.decoder import decode
from stillframe.tracer.code.frames import Frame
from stillframe.tracer.code.operations import builtins_of
from stillframe.tracer.interpreter import Tracer, calls, handles
from stillframe.tracer.kinds import is_a
from stillframe.tracer.semantics import attributes
from stillframe.tracer.semantics.arrays import call_method, leaf, member
from stillframe.tracer.semantics.exceptions import exception_method
from stillframe.tracer.semantics.lookup import (
    METHODS,
    bind,
    class_attribute,
    methods_of,
    refuse,
    required,
    special,
    type_of,
)
from stillframe.tracer.semantics.scalars import fold, is_scalar, plain
from stillframe.tracer.values import (
    CONTAINERS,
    DESCRIPTORS,
    MISSING,
    Bound,
    Ref,
    builtin_base,
    is_leaf,
    is_named,
    is_ours,
    is_self_contained,
    module_of,
    natively,
    unsupported,
    would_raise,
)

# The standard modules that are language support. A call into any other is a break.
_TRACED_MODULES = frozenset(
    "abc bisect collections _collections_abc contextlib dataclasses enum functools heapq"
    " operator types typing".split()
)
_PREDICATES = ("inspect.is", "inspect._has_", "inspect._signature_is_")
_STANDARD = ("<frozen ", sysconfig.get_path("stdlib"))
_ASYNCHRONOUS = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_ITERABLE_COROUTINE
_ALLOCATED = (object, types.SimpleNamespace, *CONTAINERS)

# Functions of the standard library that are not stepped through: (t, function, *args, **kwargs).
SUBSTITUTES: dict[types.CodeType, Callable[..., Any]] = {}


@calls(types.FunctionType)
def _function(t: Tracer, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if is_leaf(function):
        if args and is_a(t.use(args[0]), Array):
            array = t.use(args[0])
            if function.__name__ == "__iter__":
                return call_method(t, "__iter__", array)
            if function.__name__.startswith("__"):
                member(array, function.__name__)
        return leaf(t, function, *args, **kwargs)
    package = module_of(function).partition(".")[0]
    if package == "numpy":
        raise unsupported(f"numpy.{function.__qualname__}")
    code = _code_of(t, function)
    if code is markers.EAGER_CODE:
        raise Untraceable("not-to-static", "the function is marked not_to_static")
    if code in SUBSTITUTES:
        return _hand_to(SUBSTITUTES[code], t, function, args, kwargs)
    if code in markers.TRANSPARENT_CODES:
        return t.invoke(t.item(t.instance_dict(function), "__wrapped__"), args, kwargs)
    is_standard = package in sys.stdlib_module_names and code.co_filename.startswith(_STANDARD)
    is_support = package in _TRACED_MODULES or f"{package}.{code.co_name}".startswith(_PREDICATES)
    if (is_standard and not is_support) or code.co_flags & _ASYNCHRONOUS:
        raise unsupported(f"{module_of(function)}.{code.co_qualname}()")
    frame = Frame(decode(code), _globals_of(t, function), _bind(t, function, code, args, kwargs))
    frame.capturing = code is markers.CAPTURING_CODE
    # A break inside another library would only cut it into useless pieces.
    installed = f"-packages{os.sep}" in code.co_filename and package not in (t.home, "stillframe")
    frame.pausable = not installed and not code.co_flags & inspect.CO_GENERATOR
    if code.co_flags & inspect.CO_GENERATOR and any(i.handler for i in frame.program.instructions):
        is_managed = t.frames and t.frames[-1].globals is vars(contextlib)
        if not is_managed:
            t.cleaning_up.add(frame)
    return frame


def _code_of(t: Tracer, function: Any) -> types.CodeType:
    code: types.CodeType = function.__code__
    entry = t.entry(function)
    if entry is not None and not is_named(function):
        condition = f"{entry.ref.expr}.__code__ is {t.script.constant(code)}"
        t.script.require(condition, f"{entry.ref.label} is the function {code.co_qualname}")
    return code


def _globals_of(t: Tracer, function: Any) -> dict[str, Any]:
    scope: dict[str, Any] = function.__globals__
    entry = t.entry(function)
    if entry is None or is_named(function):
        return t.adopt_globals(scope)
    name, meaning = module_of(function), f"{entry.ref.label} is from the same module"
    if getattr(sys.modules.get(name), "__dict__", None) is scope:
        t.script.require(f"{entry.ref.expr}.__globals__ is {t.script.constant(scope)}", meaning)
        return t.adopt_globals(scope)
    # No module holds this namespace, so the translation must not keep it alive.
    ref = t.read(scope, f"{entry.ref.expr}.__globals__", name or "globals()")
    found = f"{t.script.constant(builtins_of)}({ref.expr})"
    t.script.require(f"{found} is {t.script.constant(builtins_of(scope))}", meaning)
    return t.use(ref)  # type: ignore[no-any-return]


def _bind(
    t: Tracer, function: Any, code: types.CodeType, args: Sequence[Any], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """A new frame's locals."""
    names, count = code.co_varnames, code.co_argcount
    named = count + code.co_kwonlyargcount
    bound = dict(zip(names[:count], args))
    stars = iter(names[named:])
    if code.co_flags & inspect.CO_VARARGS:
        bound[next(stars)] = tuple(args[count:])
    elif len(args) > count:
        raise would_raise(f"{code.co_name}() got too many arguments")
    extra = None
    if code.co_flags & inspect.CO_VARKEYWORDS:
        extra = bound[next(stars)] = t.made({})
    for name, value in kwargs.items():
        target = bound if name in names[code.co_posonlyargcount : named] else extra
        if target is None or name in target:
            raise would_raise(f"{code.co_name}() got an unexpected argument {name}")
        target[name] = value
    for position, name in enumerate(names[:named]):
        if name not in bound:
            bound[name] = _default(
                t, function, name, position - count if position < count else None
            )
        elif type(bound[name]) is Ref and bound[name].label.startswith(("args[", "kwargs[")):
            bound[name].label = name if bound[name].label.endswith("]") else bound[name].label
    if code.co_freevars:
        entry = t.entry(function)
        for name, cell in zip(
            code.co_freevars, t.use(t.field(function, "__closure__", trusted=True))
        ):
            if entry is not None and type(cell) is Ref:
                cell.trusted, cell.label = True, f"{entry.ref.label}.{name}"
            bound[name] = cell
    return bound


def _default(t: Tracer, function: Any, name: str, from_end: int | None) -> Any:
    if is_ours(function):
        default = inspect.signature(function, follow_wrapped=False).parameters[name].default
        if is_self_contained(default):
            return default
    defaults = t.use(t.field(function, "__kwdefaults__" if from_end is None else "__defaults__"))
    if defaults is not None and from_end is None:
        value = t.item(defaults, name)
    else:
        value = defaults[from_end] if from_end and len(defaults or ()) >= -from_end else MISSING
    if value is MISSING:
        raise would_raise(f"the argument {name} is missing")
    return value


@calls(Bound, types.MethodType)
def _method(t: Tracer, method: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    function, instance = attributes.unbind(t, method)
    return t.invoke(function, (instance, *args), kwargs)


@calls(*DESCRIPTORS)
def _descriptor(t: Tracer, descriptor: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A method of a builtin type."""
    owner, name = descriptor.__objclass__, descriptor.__name__
    instance: Any = t.use(args[0]) if args else None
    on_class = type(descriptor) is types.ClassMethodDescriptorType
    if not args or not issubclass(instance if on_class else type_of(t, instance), owner):
        raise would_raise(f"{owner.__name__}.{name} does not apply to this object")
    if name in ("__getattribute__", "__setattr__", "__delattr__"):
        return attributes.slot(t, descriptor, instance, *args[1:])
    if name == "__class_getitem__":
        return natively(descriptor, instance, *plain(t, tuple(args[1:])))
    if is_a(instance, Array):
        return call_method(t, name, instance, *args[1:], **kwargs)
    handler = exception_method if issubclass(owner, BaseException) else METHODS.get(owner)
    if name == "__iter__" and owner in (zip, enumerate, map, filter, reversed):
        return instance
    if handler is None and name in ("__iter__", "__next__") and t.entry(instance) is None:
        return t.invoke(next, args, {}) if name == "__next__" else instance
    if handler is None:
        raise unsupported(f"{owner.__name__}.{name}()")
    return _hand_to(handler, t, descriptor, (instance, *args[1:]), kwargs)


def _hand_to(handler: Any, t: Tracer, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    try:
        return handler(t, function, *args, **kwargs)
    except TypeError as error:
        if error.__traceback__ is not None and error.__traceback__.tb_next is None:
            raise would_raise(f"these arguments of {function.__name__}() are not traced") from None
        raise


@calls(types.BuiltinFunctionType, types.MethodWrapperType)
def _builtin(t: Tracer, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    owner, name = function.__self__, function.__name__
    if name == "__new__" and args:
        return _allocate(t, owner, t.use(args[0]), args[1:])
    if owner is None or is_a(owner, types.ModuleType | type):
        if name == "print":
            remedy = "return the values, and print them outside"
            raise Untraceable("side-effect", "print() must run in order with the graph", remedy)
        raise unsupported(f"{name}()")
    instance = t.field(function, "__self__")
    base = builtin_base(type_of(t, instance))
    found = class_attribute(t, base, t.pin(t.use(t.field(function, "__name__"))))
    if type(found) not in DESCRIPTORS:
        raise unsupported(f"{name}()")
    return t.invoke(found, (instance, *args), kwargs)


def _allocate(t: Tracer, base: type, kind: Any, args: Sequence[Any]) -> Any:
    """`base.__new__(kind, ...)`."""
    known = base in _ALLOCATED or issubclass(base, BaseException)
    if issubclass(base, OSError | BaseExceptionGroup):  # these look into their arguments
        known = all(is_scalar(t.use(arg)) for arg in args)
    if not known or not is_a(kind, type) or issubclass(kind, Array):
        raise unsupported(f"making a {getattr(kind, '__name__', 'object')}")
    if class_attribute(t, kind, "__del__") is not MISSING:
        # At a break it would be held for longer than Python holds it.
        raise Untraceable("lifetime", f"a {kind.__name__} is made, and has a __del__", at=0)
    if base is tuple or base is frozenset:
        items = [
            t.collect(arg) if base is tuple else list(map(t.key, t.collect(arg))) for arg in args
        ]
        return t.note(natively(base.__new__, kind, *items))
    initial = plain(t, tuple(args), t.pin) if issubclass(base, BaseException) else ()
    return t.made(natively(base.__new__, kind, *initial))


@calls(object)
def _object(t: Tracer, instance: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if class_attribute(t, type_of(t, instance), "__call__") is MISSING:
        refuse(t, operator.call, instance)
    return t.invoke(required(t, instance, "__call__"), args, kwargs)


@methods_of(type)
def _type_method(t: Tracer, descriptor: Any, kind: type, /, *args: Any, **kwargs: Any) -> Any:
    if descriptor.__name__ != "__call__":
        return fold(t, descriptor, kind, *args, **kwargs)
    new = bind(t, class_attribute(t, kind, "__new__"), MISSING, kind)
    instance = t.call(new, kind, *args, **kwargs)
    if not issubclass(type_of(t, instance), kind):
        return instance
    initialise = special(t, instance, "__init__")
    if getattr(initialise, "function", None) is object.__init__:
        if new is object.__new__ and (args or kwargs):
            raise would_raise(f"{kind.__name__}() takes no arguments")
    elif t.use(t.call(initialise, *args, **kwargs)) is not None:
        raise would_raise("__init__() should return None")
    return instance


@methods_of(object)
def _object_method(t: Tracer, descriptor: Any, instance: Any, /, *args: Any) -> Any:
    name = descriptor.__name__
    if is_scalar(instance):
        return (
            fold(t, descriptor, instance, *map(t.use, args))
            if name == "__format__"
            else NotImplemented
        )
    if name in ("__init__", "__init_subclass__") and not args:
        return None
    if name == "__eq__":
        return t.call(operator.is_, instance, *args) or NotImplemented
    if name == "__ne__":
        equal = t.call(special(t, instance, "__eq__"), *args)
        return equal if t.use(equal) is NotImplemented else not t.truth(equal)
    if name in ("__lt__", "__le__", "__gt__", "__ge__"):
        return NotImplemented
    if name == "__str__" or (name == "__format__" and plain(t, args) == ("",)):
        return t.call(repr if name == "__str__" else str, instance)
    raise unsupported(f"object.{name}")


@methods_of(types.SimpleNamespace)
def _namespace_method(
    t: Tracer, descriptor: Any, instance: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if descriptor.__name__ in ("__eq__", "__ne__"):
        if not issubclass(type_of(t, *args), types.SimpleNamespace):
            return NotImplemented
        sides = (t.instance_dict(t.use(side)) for side in (instance, *args))
        return t.call(getattr(operator, descriptor.__name__), *sides)
    if descriptor.__name__ != "__init__" or args:
        raise unsupported(f"SimpleNamespace.{descriptor.__name__}")
    for name, value in kwargs.items():
        t.set_item(t.instance_dict(instance), name, value)
    return None


@methods_of(types.FunctionType, staticmethod)
def _forwarding_method(
    t: Tracer, descriptor: Any, instance: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if descriptor.__name__ == "__call__":
        is_wrapper = type(instance) is staticmethod
        return t.invoke(t.field(instance, "__func__") if is_wrapper else instance, args, kwargs)
    if descriptor.__name__ != "__get__" or not args:
        raise unsupported(f"{descriptor.__name__} of a function")
    return bind(t, instance, MISSING if t.use(args[0]) is None else args[0], object)


@methods_of(property)
def _property_method(t: Tracer, descriptor: Any, instance: Any, /, *args: Any) -> Any:
    name, parts = descriptor.__name__, {"getter": "fget", "setter": "fset", "deleter": "fdel"}
    if name in parts and type(instance) is property:
        old = {part: t.field(instance, part) for part in parts.values()}
        return t.call(property, **(old | {parts[name]: args[0]}))
    if name == "__set__" or (name == "__get__" and t.use(args[0]) is not None):
        function = t.field(instance, "fset" if name == "__set__" else "fget")
        return t.call(function, *args[: 2 if name == "__set__" else 1])
    raise unsupported(f"property.{name}")


def _register_wrapper(kind: type) -> None:
    @handles(kind)
    def construct(t: Tracer, *args: Any, **kwargs: Any) -> Any:
        return natively(kind, *map(t.use, args), **{k: t.use(v) for k, v in kwargs.items()})


for _kind in (property, classmethod, staticmethod):
    _register_wrapper(_kind)


@handles(types.MethodType)
def _make_method(t: Tracer, function: Any, instance: Any, /) -> Bound:
    return Bound(function, instance)


# functools and operator


@handles(functools.partial)
def _make_partial(t: Tracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not t.call(callable, function):
        raise would_raise("the first argument must be callable")
    function = t.use(function)
    if type(function) is functools.partial:  # which would be merged, unguarded, into the new one
        args = (*t.collect(t.field(function, "args")), *args)
        kwargs = t.contents(t.use(t.field(function, "keywords"))) | kwargs
        function = t.use(t.field(function, "func"))
    return functools.partial(function, *args, **kwargs)


@methods_of(functools.partial)
def _partial_method(t: Tracer, descriptor: Any, partial: Any, /, *args: Any, **kwargs: Any) -> Any:
    if descriptor.__name__ != "__call__":
        raise unsupported(f"partial.{descriptor.__name__}")
    first = t.collect(t.field(partial, "args"))
    if any(type_of(t, arg).__name__ == "_PlaceholderType" for arg in first):
        raise unsupported("a partial with placeholders")
    keywords = t.contents(t.use(t.field(partial, "keywords")))
    return t.invoke(t.field(partial, "func"), (*first, *args), {**keywords, **kwargs})


def _register_getter(kind: Any) -> None:
    handles(kind)(lambda t, *args, **named: natively(kind, *plain(t, args), **plain(t, named)))


@methods_of(operator.itemgetter, operator.attrgetter, operator.methodcaller)
def _getter_method(t: Tracer, descriptor: Any, getter: Any, target: Any = MISSING, /) -> Any:
    entry = t.entry(getter)
    kind, parts = getter.__reduce__()[:2]
    if descriptor.__name__ == "__call__" and type(kind) is functools.partial and entry is None:
        return t.invoke(t.call(getattr, target, *kind.args), parts, kind.keywords)
    if descriptor.__name__ != "__call__" or target is MISSING or kind is not type(getter):
        raise unsupported(f"this use of {type(getter).__name__}")
    if entry is not None:
        parts = t.use(t.read(parts, f"{entry.ref.expr}.__reduce__()[1]", entry.ref.label))
    if kind is operator.methodcaller:
        return t.invoke(t.call(getattr, target, parts[0]), parts[1:], {})

    def get(part: Any) -> Any:
        if kind is operator.itemgetter:
            return t.call(operator.getitem, target, part)
        return functools.reduce(
            functools.partial(t.call, getattr), plain(t, part).split("."), target
        )

    return get(parts[0]) if len(parts) == 1 else tuple(map(get, parts))


for _getter in (operator.itemgetter, operator.attrgetter, operator.methodcaller):
    _register_getter(_getter)


@handles(operator.call)
def _call(t: Tracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return t.invoke(function, args, kwargs)
