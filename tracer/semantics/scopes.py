"""Globals, cells and imports; making functions and classes."""

import abc
import builtins
import sys
from types import CellType, FunctionType, ModuleType
from typing import Any

from stillframe.runtime.modes import Untraceable
from stillframe.tracer.code import operations
from stillframe.tracer.interpreter import Tracer, handles
from stillframe.tracer.kinds import is_a
from stillframe.tracer.semantics.attributes import attribute
from stillframe.tracer.semantics.lookup import class_attribute, defines, type_of
from stillframe.tracer.semantics.scalars import plain
from stillframe.tracer.values import (
    MISSING,
    Super,
    is_builtin_type,
    is_named,
    is_own_module,
    natively,
    unsupported,
    would_raise,
)

FRAME_READERS = (locals, vars, dir, eval, exec, breakpoint, super, sys._getframe)


@handles(operations.load_name)
def _load_name(t: Tracer, name: str, *scopes: dict[str, Any]) -> Any:
    if len(scopes) == 1 and is_own_module(scopes[0].get("__name__")):
        # Our own modules never rebind their functions, classes and imports.
        value = scopes[0].get(name, vars(builtins).get(name, MISSING))
        if is_named(value):
            return t.adopt(value, name)
    for scope in scopes:
        value = t.item(scope, name)
        if value is not MISSING:
            return value
    value = t.item(t.adopt(operations.builtins_of(scopes[-1]), "builtins"), name)
    if value is MISSING:
        raise would_raise(f"{name} is not defined")
    return value


@handles(operations.delete_name)
def _delete_name(t: Tracer, name: str, scope: dict[str, Any]) -> None:
    if t.item(scope, name) is MISSING:
        raise would_raise(f"{name} is not defined")
    t.set_item(scope, name, MISSING)


@handles(globals)
def _globals(t: Tracer) -> Any:
    return t.frames[-1].globals


@handles(operations.new_cell)
def _new_cell(t: Tracer, *content: Any) -> CellType:
    return CellType(*content)


@handles(operations.load_cell)
def _load_cell(t: Tracer, cell: Any, name: str, is_free: bool) -> Any:
    value = t.field(t.use(cell), "cell_contents")
    if value is MISSING:
        raise would_raise(f"{name} is unbound")
    return value


@handles(operations.import_name)
def _import_name(t: Tracer, scope: Any, name: str, level: Any, names: Any) -> Any:
    """Importing what is already loaded only looks it up."""
    modules, names = t.adopt(sys.modules, "sys.modules"), plain(t, names)
    if plain(t, level) != 0 or not is_a(t.use(t.item(modules, name)), ModuleType):
        raise unsupported(f"loading the module {name}")
    module = t.item(modules, name if names else name.partition(".")[0])
    if any(attribute(t, module, each) is MISSING for each in names or ()):
        raise unsupported(f"loading from the module {name}")
    return module


@handles(operations.import_from)
def _import_from(t: Tracer, module: Any, name: str) -> Any:
    value = attribute(t, module, name)
    if value is MISSING:
        raise unsupported(f"loading the module {name}")
    return value


@handles(operations.make_function)
def _make_function(t: Tracer, scope: dict[str, Any], code: Any, *parts: Any) -> FunctionType:
    given = dict(zip(parts[::2], map(t.use, parts[1::2])))
    if "__closure__" in given:
        given["__closure__"] = tuple(map(t.use, given["__closure__"]))
    if "__annotations__" in given:
        flat = given["__annotations__"]
        given["__annotations__"] = dict(zip(map(t.key, flat[::2]), flat[1::2]))
    return operations.make_function(
        scope, t.use(code), *(x for pair in given.items() for x in pair)
    )


@handles(super)
def _super(t: Tracer, owner: Any = MISSING, instance: Any = MISSING, /) -> Super:
    if owner is MISSING:
        frame = t.frames[-1]
        code = frame.program.code
        first = code.co_varnames[0] if code.co_argcount else None
        if "__class__" not in code.co_freevars or first not in frame.locals:
            raise would_raise("super() is outside a method")
        owner, instance = (
            _load_cell(t, frame.locals["__class__"], "__class__", True),
            frame.locals[first],
        )
        if first in code.co_cellvars:
            instance = _load_cell(t, instance, first, False)
    owner, instance = t.use(owner), t.use(instance)
    orders = type_of(t, instance).__mro__ + (instance.__mro__ if is_a(instance, type) else ())
    if instance is MISSING or owner not in orders:
        raise would_raise("super() needs an instance or a subclass of its first argument")
    return Super(owner, instance)


@handles(locals, dir, eval, exec, breakpoint, sys._getframe)
def _read_frame(t: Tracer, *args: Any, **kwargs: Any) -> None:
    raise Untraceable("frame", "this call reads the real frame, so Python runs the rest of it")


@handles(builtins.__build_class__)
def _build_class(t: Tracer, body: Any, name: Any, /, *bases: Any) -> type:
    """Only classes whose making runs no code: the tracer creates them natively."""
    parents = tuple(map(t.use, bases))
    for parent in parents:
        hook = class_attribute(t, parent, "__init_subclass__") if is_a(parent, type) else None
        if type(parent) not in (type, abc.ABCMeta) or hook is not vars(object)["__init_subclass__"]:
            raise unsupported("a class statement with a metaclass or __init_subclass__")
    frame = t.invoke(body, (), {})
    frame.namespace = namespace = t.made({})
    t.finish(frame)
    for key, value in namespace.items():
        if key.startswith("__"):
            namespace[key] = plain(t, value) if key == "__slots__" else t.pin(t.use(value))
        kind = type_of(t, value)
        if not is_builtin_type(kind) and defines(t, value, "__set_name__"):
            raise unsupported("a class statement with __set_name__")
    kind = t.made(natively(type, plain(t, name), parents, namespace))
    return kind  # type: ignore[no-any-return]
