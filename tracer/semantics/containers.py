"""Lists, tuples, dicts, sets and deques.

Their real methods run on `contents`, once the arguments are in a form that those can take. A change
to a container from outside is also logged, to be made again for real.
"""

import collections
import functools
import gc
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

from stillframe.tracer.code import operations
from stillframe.tracer.interpreter import DECLINED, Tracer, handles
from stillframe.tracer.kinds import is_a
from stillframe.tracer.semantics.formatting import formatted
from stillframe.tracer.semantics.iteration import Comparable, Steps
from stillframe.tracer.semantics.lookup import defines, methods_of, special, type_of
from stillframe.tracer.semantics.scalars import fold, is_scalar, plain
from stillframe.tracer.semantics.splices import Spliced, length_of
from stillframe.tracer.values import (
    CONTAINERS,
    MISSING,
    Raised,
    Ref,
    builtin_base,
    is_builtin_type,
    is_nan,
    natively,
    unsupported,
    would_raise,
)

_MAPPINGS: tuple[Any, ...] = {}, collections.OrderedDict()
_VIEWS = [type(view) for each in _MAPPINGS for view in (each.keys(), each.values(), each.items())]
_GROWING = ("extend", "extendleft", "__iadd__", "update", "__ior__")
_KEEPING = ("append", "extend", "__iadd__", "insert", "add", "reverse", "rotate", "move_to_end")
_COMPARISONS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")


def _pairs(t: Tracer, source: Any) -> list[tuple[Any, Any]]:
    """What `dict(source)` would be made of."""
    source = t.use(source)
    if is_a(source, dict) and builtin_base(type(source)).__iter__ is type(source).__iter__:
        return list(builtin_base(type(source)).items(t.contents(source)))
    if t.call(hasattr, source, "keys"):
        keys = t.collect(t.call(t.call(getattr, source, "keys")))
        return [(t.key(key), t.call(operator.getitem, source, key)) for key in keys]
    pairs = (t.call(operations.unpack, pair, 2, None) for pair in t.iterate(source))
    return [(t.key(key), value) for key, value in pairs]


def _keys(t: Tracer, source: Any) -> Any:
    source = t.use(source)
    if type(source) in (set, frozenset) and t.entry(source) is None:
        return source.copy()  # from a set, a set is built in another order than from a list
    return [t.key(item) for item in t.iterate(source)]


_ROLES: dict[str, Callable[[Tracer, Any], Any]] = {
    "value": lambda t, value: value,
    "used": Tracer.use,
    "index": plain,
    "key": Tracer.key,
    "items": Tracer.collect,
    "keys": _keys,
    "pairs": _pairs,
    "peer": lambda t, other: t.contents(t.use(other)),  # a container of the same kind
}

# Method: roles of its arguments, the last repeating. A leading "!" marks a change.
_READING = {"__len__": "", "__iter__": "", "__reversed__": "", "copy": ""}
_SEQUENCE = _READING | {
    "__init__": "! items index",
    "__getitem__": "index",
    "__delitem__": "! index",
    "__setitem__": "! index value",
    "__add__": "peer",
    "__iadd__": "! items",
    "__mul__": "index",
    "__rmul__": "index",
    "__imul__": "! index",
    "insert": "! index value",
    **dict.fromkeys(("append", "appendleft"), "! value"),
    **dict.fromkeys(("extend", "extendleft"), "! items"),
    **dict.fromkeys(("pop", "popleft", "clear", "reverse", "rotate"), "! index"),
}
_MAPPING = _READING | {
    **dict.fromkeys(("keys", "values", "items"), ""),
    **dict.fromkeys(("__init__", "update", "__ior__"), "! pairs"),
    **dict.fromkeys(("__or__", "__ror__"), "peer"),
    **dict.fromkeys(("popitem", "clear"), "! index"),
    "move_to_end": "! key index",
    "fromkeys": "keys value",
}
_SET = _READING | {
    "__contains__": "key",
    "pop": "!",
    "clear": "!",
    **dict.fromkeys(("add", "discard", "remove"), "! key"),
    **dict.fromkeys(("union", "intersection", "difference", "symmetric_difference"), "keys"),
    **dict.fromkeys(("issubset", "issuperset", "isdisjoint"), "keys"),
    **dict.fromkeys(("__init__", "update", "intersection_update", "difference_update"), "! keys"),
    "symmetric_difference_update": "! keys",
    **{f"__{side}{op}__": "peer" for op in ("and", "or", "sub", "xor") for side in ("", "r")},
    **{f"__i{op}__": "! peer" for op in ("and", "or", "sub", "xor")},
    **dict.fromkeys(_COMPARISONS, "peer"),
}


def _run(
    t: Tracer, descriptor: Any, container: Any, roles: str | None, args: Any, kwargs: Any
) -> Any:
    if roles is None:
        if descriptor.__name__ == "__repr__":
            is_exact = type(container) in (list, tuple, dict)
            return (formatted if is_exact else fold)(t, descriptor, container)
        raise unsupported(f"{descriptor.__objclass__.__name__}.{descriptor.__name__}()")
    listed = roles.lstrip("! ").split() or ["value"]
    if listed == ["peer"] and not _is_peer(t, descriptor, args[0]):
        return NotImplemented
    if descriptor.__name__ in _GROWING and any(_is_lazy(t, arg) for arg in args):
        if len(args) > 1 or kwargs:
            raise unsupported(f"{descriptor.__name__}() from several sources")
        # The source may look at the container, or fail part of the way.
        for item in t.iterate(args[0]):
            _run(t, descriptor, container, roles, [(item,)], {})
        return container if descriptor.__name__.startswith("__i") else None
    args = [_ROLES[role](t, arg) for arg, role in zip(args, listed + listed[-1:] * len(args))]
    kwargs = kwargs if listed == ["pairs"] else plain(t, kwargs)
    entry, extends = _unopened(t, container), descriptor.__name__ in ("extend", "__iadd__")
    if entry is not None and extends and len(args) == 1 and not (kwargs or t.arms):
        Spliced(t, entry).call(type(container).extend, *args)
        return None if descriptor.__name__ == "extend" else container
    if roles.startswith("!"):
        t.changing(container)  # first, since the guards of a read would outlast a refusal
    contents = t.contents(container)
    t.deferrable.discard(id(contents))
    if roles.startswith("!"):
        keeps = descriptor.__name__ in _KEEPING and getattr(contents, "maxlen", None) is None
        if contents is not container and not keeps:
            t.finalisers.dropping_items(t.outside[id(container)])
    frozen = [arg.copy() if roles == "! peer" else arg for arg in args]
    try:
        result = natively(descriptor, contents, *args, **kwargs)
    except Raised:
        if roles.startswith("!") and listed[0] in ("items", "pairs"):
            raise would_raise("the change may have been made in part") from None
        raise
    if roles.startswith("!") and contents is not container:
        t.log_call(descriptor, container, *frozen, **kwargs)
    return container if result is contents and descriptor.__name__[:3] == "__i" else result


def _is_lazy(t: Tracer, source: Any) -> bool:
    """Whether going through it can run the user's code."""
    kind = type_of(t, source)
    return defines(t, source, "__next__") or not (
        is_builtin_type(kind) or defines(t, source, "keys") or issubclass(kind, CONTAINERS)
    )


def _is_peer(t: Tracer, descriptor: Any, other: Any) -> bool:
    owner = descriptor.__objclass__
    kinds = (
        (set, frozenset)
        if owner in (set, frozenset)
        else dict
        if issubclass(owner, dict)
        else owner
    )
    return issubclass(type_of(t, other), kinds)


def _unopened(t: Tracer, container: Any) -> Any:
    """The entry of a container from outside, while the trace can avoid guarding on all of it."""
    entry = t.entry(container)
    exact = type(container) in (list, dict, set, collections.deque)
    return entry if exact and entry is not None and entry.contents is None else None


@methods_of(list, tuple, collections.deque)
def _sequence_method(
    t: Tracer, descriptor: Any, sequence: Any, /, *args: Any, **kwargs: Any
) -> Any:
    name, entry = descriptor.__name__, _unopened(t, sequence)
    if entry is not None and not kwargs and name != "extend":
        result = Spliced(t, entry).call(descriptor, *args)
        if result is not DECLINED:
            return result
    if name in ("__contains__", "index", "count", "remove", *_COMPARISONS):
        return _search(t, descriptor, sequence, *args)
    if name == "sort":
        ordered = t.call(sorted, t.collect(t.contents(sequence)), *args, **kwargs)
        return _sequence_method(t, list.__setitem__, sequence, slice(None), ordered)
    if name in ("__mul__", "__rmul__", "__imul__") and not is_scalar(t.use(args[0])):
        return NotImplemented
    roles = _SEQUENCE.get(name)
    if name == "__setitem__" and type(t.use(args[0])) is slice:
        roles = "! index items"
    return _run(t, descriptor, sequence, roles, args, kwargs)


def _search(t: Tracer, descriptor: Any, sequence: Any, other: Any, /, *bounds: Any) -> Any:
    name, owner = descriptor.__name__, descriptor.__objclass__

    def comparable(container: Any) -> Any:
        return owner(Comparable(t, item) for item in owner.__iter__(t.contents(t.use(container))))

    if name in _COMPARISONS:
        is_peer = _is_peer(t, descriptor, other)
        return descriptor(comparable(sequence), comparable(other)) if is_peer else NotImplemented
    search = owner.index if name == "remove" else descriptor
    try:
        found = natively(search, comparable(sequence), Comparable(t, other), *plain(t, bounds))
    except Raised:
        if all(is_scalar(t.use(each)) for each in (other, *owner.__iter__(t.contents(sequence)))):
            items = owner(plain(t, list(owner.__iter__(t.contents(sequence)))))
            natively(descriptor, items, plain(t, other), *plain(t, bounds))
        raise would_raise("the item may not be in the sequence") from None
    return _sequence_method(t, owner.__delitem__, sequence, found) if name == "remove" else found


@methods_of(dict, collections.OrderedDict, collections.defaultdict)
def _mapping_method(t: Tracer, descriptor: Any, mapping: Any, /, *args: Any, **kwargs: Any) -> Any:
    name, entry = descriptor.__name__, _unopened(t, mapping) if is_a(mapping, dict) else None
    if name in _BY_KEY and not kwargs and len(args) in _BY_KEY[name]:
        key = t.use(args[0])
        return _by_key(t, name, mapping, key if type(key) is Ref else t.key(key), *args[1:])
    if entry is not None and name == "__len__" and not (entry.pending or t.arms):
        return length_of(t, entry)
    if name in ("__eq__", "__ne__") and _is_peer(t, descriptor, args[0]):
        base = descriptor.__objclass__ if is_a(t.use(args[0]), descriptor.__objclass__) else dict
        a, b = ({k: Comparable(t, v) for k, v in _pairs(t, each)} for each in (mapping, args[0]))
        return (base(a) == base(b)) is (name == "__eq__")
    if name in _COMPARISONS:
        return NotImplemented
    if name == "fromkeys" and mapping in (dict, collections.OrderedDict):
        return natively(descriptor, mapping, _keys(t, args[0]), *args[1:])
    if name == "__init__" and descriptor.__objclass__ is collections.defaultdict and args:
        natively(t.set_field, mapping, "default_factory", t.use(args[0]))
        descriptor, args = dict.__init__, args[1:]
    if name in ("__init__", "update") and descriptor.__objclass__ is collections.OrderedDict:
        for key, value in [*(pair for arg in args for pair in _pairs(t, arg)), *kwargs.items()]:
            t.call(operator.setitem, mapping, key, value)
        return None
    return _run(
        t, descriptor, mapping, None if name == "fromkeys" else _MAPPING.get(name), args, kwargs
    )


# Methods that concern one key, with the numbers of arguments that they take.
_BY_KEY = {
    **dict.fromkeys(("__getitem__", "__contains__", "__delitem__", "__missing__"), (1,)),
    **dict.fromkeys(("get", "pop", "setdefault"), (1, 2)),
    "__setitem__": (2,),
}


def _by_key(t: Tracer, name: str, mapping: Any, key: Any, given: Any = MISSING) -> Any:
    if name == "__missing__":
        factory = t.use(t.field(mapping, "default_factory"))
        if factory is None:
            raise Raised(KeyError(t.pin(key)))
        name, given = "setdefault", t.call(factory)
    value = MISSING if name == "__setitem__" else t.item(mapping, key)
    if name == "__contains__":
        return value is not MISSING
    if value is not MISSING:
        if name in ("pop", "__delitem__"):
            t.set_item(mapping, key, MISSING)
        return None if name == "__delitem__" else value
    if name == "__getitem__" and defines(t, mapping, "__missing__"):
        return t.call(special(t, mapping, "__missing__"), key)
    if given is MISSING and name not in ("get", "setdefault"):
        raise Raised(KeyError(t.pin(key)))
    given = None if given is MISSING else given
    if name in ("__setitem__", "setdefault"):
        t.set_item(mapping, key, given)
    return None if name == "__setitem__" else given


@methods_of(*_VIEWS)
def _view_method(t: Tracer, descriptor: Any, view: Any, /, *args: Any) -> Any:
    name = descriptor.__name__
    if t.entry(view) is not None:
        raise unsupported("a view of a dict, made outside the graph,")
    if descriptor.__objclass__ is _VIEWS[0] and name in _SET and name not in _READING:
        if name == "__contains__":
            return t.key(args[0]) in view
        peer = t.use(args[0])
        return natively(descriptor, view, peer if type(peer) is _VIEWS[0] else t.call(set, peer))
    if name == "__contains__":
        return t.call(operator.contains, list(view), *args)
    return _run(t, descriptor, view, _READING.get(name), args, {})


@handles(types.MappingProxyType)
def _make_proxy(t: Tracer, mapping: Any, /) -> Any:
    return natively(types.MappingProxyType, t.use(mapping))


@methods_of(types.MappingProxyType)
def _proxy_method(t: Tracer, descriptor: Any, proxy: Any, /, *args: Any) -> Any:
    entry, (mapping,) = t.entry(proxy), gc.get_referents(proxy)
    if entry is not None:
        expression = f"{t.script.constant(gc.get_referents)}({entry.ref.expr})[0]"
        mapping = t.read(mapping, expression, entry.ref.label)
    if descriptor.__name__ not in (*_READING, *_BY_KEY, "keys", "values", "items"):
        raise unsupported(f"mappingproxy.{descriptor.__name__}()")
    return t.call(t.call(getattr, mapping, descriptor.__name__), *args)


@methods_of(set, frozenset)
def _set_method(t: Tracer, descriptor: Any, members: Any, /, *args: Any) -> Any:
    name, entry = descriptor.__name__, t.entry(members)
    if name in ("__contains__", "add", "discard") and len(args) == 1 and is_scalar(t.use(args[0])):
        item = t.use(args[0])
        if name == "__contains__":
            return _membership(t, members, item)
        if (
            _unopened(t, members)
            and not t.arms
            and (t.is_free_key(item) or not is_nan(t.pin(item)))
        ):
            t.outside[id(members)].pending.append((item, None if name == "add" else MISSING))
            return t.log_call(descriptor, members, item)
    if name == "__len__" and entry is not None and _unopened(t, members) and not entry.pending:
        return length_of(t, entry)
    if entry is not None and name in ("__iter__", "pop"):
        if name == "pop" or entry.distinct:
            raise unsupported("the order of a set from outside that has been changed")
        t.contents(members)
        return Steps(functools.partial(_next_member, entry, iter(list(entry.items))))
    return _run(t, descriptor, members, _SET.get(name), args, {})


def _next_member(entry: Any, members: Iterator[Any]) -> Any:
    if entry.distinct:
        raise would_raise("a set is changed during a loop over it")
    return next(members, MISSING)


def _membership(t: Tracer, members: Any, item: Any) -> Any:
    entry = t.entry(members)
    if (
        entry is None
        or entry.contents is not None
        or (entry.pending and not t.can_compare(entry, item))
    ):
        known = set(t.contents(members)) if type(item) is Ref else ()
        if not t.can_look_up(item, known):
            return builtin_base(type(members)).__contains__(t.contents(members), t.key(item))
        lookup = f"{item.expr} in {t.script.constant(known)}"
        return t.read(item.value in known, lookup, f"({item.label} in {{...}})")
    for written, value in reversed(entry.pending):
        if t.is_same_key(written, item):
            return value is not MISSING
    real, text = (item.value, item.expr) if type(item) is Ref else (item, t.script.constant(item))
    found = set.__contains__ if is_a(entry.ref.value, set) else frozenset.__contains__
    expression = f"{t.script.constant(found)}({entry.ref.expr}, {text})"
    return t.read(found(entry.ref.value, real), expression, f"(... in {entry.ref.label})")


@handles(operations.build_tuple)
def _build_tuple(t: Tracer, *items: Any) -> Any:
    return items


@handles(operations.build_list)
def _build_list(t: Tracer, *items: Any) -> Any:
    return list(items)


@handles(operations.build_set)
def _build_set(t: Tracer, *items: Any) -> Any:
    return set(map(t.key, items))


@handles(operations.build_dict)
def _build_dict(t: Tracer, *pairs: Any) -> Any:
    mapping = t.made({})
    t.deferrable.add(id(mapping))
    for key, value in zip(map(t.use, pairs[::2]), pairs[1::2]):
        t.set_item(mapping, key if t.is_free_key(key) else t.key(key), value)
    return mapping


@handles(operations.build_keyed_dict)
def _build_keyed_dict(t: Tracer, *values_then_keys: Any) -> Any:
    return dict(zip(plain(t, values_then_keys[-1]), values_then_keys))


@handles(operations.merge_mapping)
def _merge_mapping(t: Tracer, target: Any, other: Any, keywords: bool) -> None:
    target = t.use(target)
    if not t.call(hasattr, other, "keys"):
        raise would_raise("what follows ** must be a mapping")
    for key, value in _pairs(t, other):
        if keywords and t.item(target, key) is not MISSING:
            raise would_raise(f"the keyword argument {key} is given twice")
        t.set_item(target, key, value)
