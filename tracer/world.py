"""The world outside a trace. Reading it adds guards; writing it adds effects, and an overlay."""

from __future__ import annotations

import collections
import dataclasses
import reprlib
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import numpy as np

from stillframe.runtime.array import Array
from stillframe.runtime.modes import Untraceable
from stillframe.tracer.code.frames import Frame
from stillframe.tracer.finalisers import Finalisers
from stillframe.tracer.history import History
from stillframe.tracer.kinds import is_a
from stillframe.tracer.objects import has_plain_attributes, is_record, read_field, stores_plainly
from stillframe.tracer.outside import Outside
from stillframe.tracer.script import Script, is_plain_name, tuple_of
from stillframe.tracer.values import (
    CONTAINERS,
    MISSING,
    SCALARS,
    SINGLETONS,
    FreeRange,
    Generator,
    Ref,
    Rows,
    builtin_base,
    is_named,
    is_nan,
    is_self_contained,
    same_constant,
    unsupported,
)

_FEW_KEYS = 256  # that are copied, so that a guard can look a free key up
_FEW_WRITES = 8  # whose keys are compared with another by guards


class Effect(NamedTuple):
    template: str  # a statement, with {} for each value
    values: tuple[Any, ...]


class Birth(NamedTuple):
    object: Any  # kept alive, so that its id stays its own
    step: int
    clock: int


class World:
    def __init__(self, script: Script, history: History) -> None:
        self.script, self.history = script, history
        self.outside: dict[int, Outside] = {}
        self.born: dict[int, Birth] = {}
        # Generators that run code when dropped. A break would hold one for longer than Python
        # does, so if one has to be real, Python runs the code that makes it and uses it.
        self.cleaning_up: set[Frame] = set()
        self.effects: list[Effect] = []
        self.overwritable: dict[int, dict[Any, int]] = {}  # effects that a later write replaces
        self.step = 0  # counts the instructions that a break could stop at
        self.clock = 0  # counts all of them
        self.arms: list[Arm] = []
        self.deferrable: set[int] = set()  # new dicts that no view or iterator looks into
        self.looked_into: set[int] = set()  # new lists that have been read
        self.collected: dict[int, Callable[[], None]] = {}  # those with `Rows`, and its `pinned`
        self.finalisers = Finalisers(script)

    def array_input(self, ref: Ref) -> Array | None:
        """The traced array for a Ref, if its value is an array of a kind that we trace."""
        raise NotImplementedError

    # Reading

    def read(self, value: Any, expression: str, label: str, lazy: bool = False) -> Ref:
        """A lazy read is one that earlier guards have shown cannot fail."""
        if lazy:
            return Ref(value, expression, label, self.script)
        return Ref(value, self.script.read(expression, label), label, None)

    def use(self, value: Any) -> Any:
        """Guard on a Ref enough to work with it. Only a free number or string stays a Ref."""
        if type(value) is not Ref:
            return value.pinned() if type(value) in (FreeRange, Rows) else value
        if value.used is MISSING:
            value.used = self._open(value)
        return value.used

    def _open(self, ref: Ref) -> Any:
        value, kind, script = ref.value, type(ref.value), self.script
        if kind in SCALARS and kind not in (bool, np.bool_):
            if ref.free or issubclass(kind, np.generic) or self.history.varies(ref.label, value):
                self.require_type(ref)
                return ref
            return self.pin(ref)
        if is_self_contained(value):
            return self.pin(ref)
        if kind is tuple or kind is slice:
            return self._open_immutable(ref)
        if is_named(value):
            known = script.identity(value)
            alive = "" if known[0] == "c" else " is not None"  # a dead weak reference gives None
            script.require(f"{ref.expr} is {known}{alive}", f"{ref.label} is {_show(value)}")
            return self.adopt(value, ref.label)
        known_before = self.outside.get(id(value))
        if known_before is not None:
            first = known_before.ref
            if ref.expr != first.expr:
                script.require(f"{ref.expr} is {first.expr}", f"{ref.label} is {first.label}")
            return first.used
        self.require_type(ref)
        array = self.array_input(ref)
        self.outside[id(value)] = entry = Outside(ref)
        if array is not None:
            self.outside[id(array)] = entry
        return value if array is None else array

    def _open_immutable(self, ref: Ref) -> Any:
        """These are copied at once. The original may also be a constant in the traced code."""
        self.require_type(ref)
        if type(ref.value) is slice:
            parts = ((getattr(ref.value, name), f".{name}") for name in ("start", "stop", "step"))
            return slice(*(self.read(v, ref.expr + dot, ref.label + dot, True) for v, dot in parts))
        entry = Outside(ref)
        entry.contents = self._copy(entry, tuple)
        if entry.contents:
            self.outside[id(entry.contents)] = entry
        return entry.contents

    def require_type(self, ref: Ref) -> type:
        kind = type(ref.value)
        if not ref.trusted:
            meaning = f"{ref.label} is a {kind.__name__}"
            self.script.require(f"type({ref.expr}) is {self.script.identity(kind)}", meaning)
        return kind

    def pin(self, value: Any) -> Any:
        """The real value of a free number or string, which the translation is then limited to."""
        if type(value) is not Ref:
            return value
        real, expr, script = value.value, value.expr, self.script
        known, kind = script.constant(real), type(real)
        if kind in SINGLETONS or kind is bool:
            condition = f"{expr} is {known}"
        elif kind in (int, str):
            condition = f"type({expr}) is {kind.__name__} and {expr} == {known}"
        else:
            condition = f"{expr} is {known} or {script.constant(same_constant)}({expr}, {known})"
        script.require(condition, f"{value.label} == {_show(real)}")
        value.used = real
        return real

    def adopt(self, value: Any, label: str) -> Any:
        """Take an object from outside as a constant of the translation."""
        if id(value) not in self.outside:
            ref = Ref(value, self.script.identity(value), label, None)
            ref.used = value
            self.outside[id(value)] = Outside(ref)
        return value

    def adopt_globals(self, scope: dict[str, Any]) -> dict[str, Any]:
        self.adopt(scope, str(scope.get("__name__", "globals()")))
        return scope

    def entry(self, value: Any) -> Outside | None:
        """None for what the traced code made. A class is from outside unless we saw it made."""
        if id(value) not in self.outside and is_a(value, type) and id(value) not in self.born:
            self.adopt(value, value.__qualname__)
        return self.outside.get(id(value))

    def made(self, value: Any) -> Any:
        if id(value) not in self.born:
            is_timely = type(value) is Generator and value.frame in self.cleaning_up
            self.born[id(value)] = Birth(value, 0 if is_timely else self.step, self.clock)
        return value

    # Fields: slots, cell contents, and the attributes of builtin objects

    def field(self, instance: Any, name: str, trusted: bool = False) -> Any:
        """Its value, or MISSING."""
        for arm in reversed(self.arms):
            if (id(instance), name, False) in arm.writes:
                return arm.writes[id(instance), name, False][1]
        entry = self.entry(instance)
        if entry is None:
            return read_field(instance, name)
        if name not in entry.fields:
            ref, value = entry.ref, read_field(instance, name)
            expression, label = self._field_expression(ref, name, value), _field_label(ref, name)
            if value is MISSING:
                self.script.require(
                    f"{expression} is {self.script.constant(MISSING)}", f"{label} is unset"
                )
                return MISSING
            entry.fields[name] = entry.seen[f".{name}"] = self.read(value, expression, label)
            entry.fields[name].trusted = trusted
        return entry.fields[name]

    def _field_expression(self, ref: Ref, name: str, value: Any) -> str:
        if value is not MISSING and is_plain_name(name) and has_plain_attributes(type(ref.value)):
            return f"{ref.expr}.{name}"
        return f"{self.script.constant(read_field)}({ref.expr}, {name!a})"

    def set_field(self, instance: Any, name: str, value: Any) -> None:
        """MISSING deletes it."""
        if self._held_by_arm(instance, name, False, value):
            return
        entry = self.entry(instance)
        base = builtin_base(type(instance))
        change = base.__delattr__ if value is MISSING else base.__setattr__
        arguments = (instance, name) if value is MISSING else (instance, name, value)
        if entry is None:
            change(*arguments)
            return
        old = read_field(instance, name)
        expression = (
            None if entry.has_guarded(f".{name}") else self._field_expression(entry.ref, name, old)
        )
        self.finalisers.dropping(old, expression, _field_label(entry.ref, name))
        entry.fields[name] = value
        if value is not MISSING and is_plain_name(name) and has_plain_attributes(type(instance)):
            self.log(instance, f"{{}}.{name} = {{}}", instance, value, replaces=name)
        else:
            self.log_call(change, *arguments)

    def instance_dict(self, instance: Any) -> dict[str, Any] | None:
        if not type(instance).__dictoffset__:
            return None
        real: dict[str, Any] = object.__getattribute__(instance, "__dict__")
        entry = self.entry(instance)
        if entry is None:
            self.born.setdefault(id(real), self.born.get(id(instance), Birth(real, 0, 0)))
            return real
        known = self.outside.get(id(real))
        if known is None or known.owner is not instance:
            expression = f"{entry.ref.expr}.__dict__"
            if not has_plain_attributes(type(instance)):  # a guard must not run the user's hook
                expression = f"{self.script.constant(read_field)}({entry.ref.expr}, '__dict__')"
            ref = self.read(real, expression, entry.ref.label, lazy=True)
            ref.trusted = True
            if known is None:  # registering must not force the read
                ref.used, self.outside[id(real)] = real, Outside(ref, owner=instance)
            else:
                self.use(ref)
        return real

    # Dicts, one key at a time

    def item(self, mapping: Any, key: Any, expression: str | None = None) -> Any:
        """The value for a key from `key()`, or a free one; MISSING if there is none."""
        for arm in reversed(self.arms):
            if (id(mapping), self.pin(key), True) in arm.writes:
                return arm.writes[id(mapping), self.pin(key), True][1]
        entry = self.entry(mapping)
        if entry is None or entry.contents is not None:
            return self._known_item(mapping if entry is None else entry.contents, key)
        if self.can_compare(entry, key):
            for written, value in reversed(entry.pending):
                if self.is_same_key(written, key):
                    return value
        elif entry.pending:
            key = self.pin(key)
            if any(type(written) is Ref for written in entry.items):
                entry.items = {self.pin(written): value for written, value in entry.pending}
            if key in entry.items:
                return entry.items[key]
        return self._original_item(entry, key, expression)

    def _known_item(self, items: dict[Any, Any], key: Any) -> Any:
        if not self.can_look_up(key, dict.keys(items)):
            return dict.get(items, self.pin(key), MISSING)
        values = list(dict.values(items))
        is_table = all(type(value) in (int, float, str) and value == value for value in values)
        table = dict(zip(dict.keys(items), values if is_table else range(len(values))))
        lookup = f"{self.script.constant(table)}.get({key.expr})"
        found = self.read(table.get(key.value), lookup, f"{{...}}[{key.label}]")
        if found.value is None or not is_table:
            return MISSING if self.pin(found) is None else values[found.value]
        self.require_type(found)
        return found

    def can_look_up(self, key: Any, keys: Collection[Any]) -> bool:
        """Whether it is a free key that a guard can find in a copy of these."""
        is_small = type(key) is Ref and len(keys) <= _FEW_KEYS
        return is_small and all(map(is_self_contained, keys)) and self.is_free_key(key)

    def is_free_key(self, key: Any) -> bool:
        """NaN is not one, as it matches only the very same object."""
        if type(key) is not Ref or self.use(key) is not key or is_nan(key.value):
            return False
        if is_a(key.value, float | complex | np.inexact):
            self.script.require(f"{key.expr} == {key.expr}", f"{key.label} is not NaN")
        return True

    def can_compare(self, entry: Outside, key: Any) -> bool:
        """Whether `is_same_key` can tell this key from each that is pending."""
        if not 0 < len(entry.pending) <= _FEW_WRITES:
            return False
        keys = key, *(written for written, _ in entry.pending)
        return all(is_self_contained(each) or self.is_free_key(each) for each in keys)

    def is_same_key(self, a: Any, b: Any) -> bool:
        (first, left), (second, right) = (self._outside_key(each) or ((), "") for each in (a, b))
        same = first in {second}
        if Ref in (type(a), type(b)) and left != right:
            test = f"{left} {'in' if same else 'not in'} {{{right}}}"
            self.script.require(test, f"two keys are {'equal' if same else 'different'}")
        return same

    def _original_item(self, entry: Outside, key: Any, expression: str | None = None) -> Any:
        mapping, found = entry.ref.value, self._outside_key(key)
        if found is None:
            return MISSING
        real, text = found
        entry.asked.add(real if type(real) is str else None)
        value, exact = dict.get(mapping, real, MISSING), type(mapping) is dict
        label = f"{entry.ref.label}[{key.label if type(key) is Ref else _show(real)}]"
        if entry.owner is not None or dict.get(mapping, "__name__") is entry.ref.label:
            label = f"{entry.ref.label}.{real}"
        if value is MISSING or not exact:
            test = (
                f"{text} in {entry.ref.expr}"
                if exact
                else f"dict.__contains__({entry.ref.expr}, {text})"
            )
            absent = value is MISSING
            self.script.require(
                f"not {test}" if absent else test, f"{label} is {'absent' if absent else 'present'}"
            )
            if absent:
                return MISSING
        direct = "{}[{}]" if exact else "dict.get({}, {})"
        entry.seen[text] = self.read(
            value, expression or direct.format(entry.ref.expr, text), label
        )
        return entry.seen[text]

    def _outside_key(self, key: Any) -> tuple[Any, str] | None:
        """A key's real value and expression; None if it is new, so that no old dict has it."""
        if type(key) is Ref:
            return key.value, key.expr
        if is_self_contained(key):
            return key, self.script.constant(key)
        if type(key) is frozenset:
            raise unsupported("a frozenset of objects as a key")
        if is_a(key, tuple):
            parts = [self._outside_key(part) for part in key]
            found = [part for part in parts if part is not None]
            whole = tuple(real for real, _ in found), tuple_of([text for _, text in found])
            return whole if len(found) == len(parts) else None
        entry = self.entry(key)
        if entry is None and (is_named(key) or is_record(type(key))):
            return key, self.script.constant(key)
        return None if entry is None else (entry.ref.value, entry.ref.expr)

    def set_item(self, mapping: Any, key: Any, value: Any) -> None:
        """MISSING deletes it."""
        if self._held_by_arm(mapping, key, True, value):
            return
        entry = self.entry(mapping)
        if entry is not None:
            self._dropping_item(entry, key)
        elif id(mapping) in self.deferrable and not self.arms and self.is_free_key(key):
            entry = self._defer(mapping)
        if entry is None or entry.contents is not None:
            _store(mapping if entry is None else entry.contents, self.pin(key), value)
        else:
            entry.pending.append((key, value))
            entry.items[key] = value
        if entry is None:
            return
        base, owner = builtin_base(type(mapping)), entry.owner
        if value is MISSING:
            self.log_call(base.__delitem__, mapping, key)
        elif (
            owner is not None
            and type(key) is str
            and is_plain_name(key)
            and stores_plainly(owner, key)
        ):
            self.log(mapping, f"{{}}.{key} = {{}}", owner, value, replaces=key)
        elif type(mapping) is base:
            self.log(mapping, "{}[{}] = {}", mapping, key, value, replaces=key)
        else:
            self.log_call(base.__setitem__, mapping, key, value)

    def _defer(self, mapping: dict[Any, Any]) -> Outside:
        """A new dict cannot hold a free key, so the guards make it, and effects then fill it."""
        fresh = self.script.read(f"{{}}  # {len(self.script.lines)}", "a new dict")
        ref, items = Ref(mapping, fresh, "{...}", None), mapping.copy()
        ref.used, self.outside[id(mapping)] = mapping, Outside(ref, may_drop=True)
        mapping.clear()
        for key, value in items.items():
            self.set_item(mapping, key, value)
        return self.outside[id(mapping)]

    def _dropping_item(self, entry: Outside, key: Any) -> None:
        found = None if entry.may_drop else self._outside_key(key)
        if found is not None:
            real, text = found
            old = None if entry.has_guarded(text) else f"dict.get({entry.ref.expr}, {text})"
            self.finalisers.dropping(
                dict.get(entry.ref.value, real), old, f"{entry.ref.label}[{_show(real)}]"
            )

    # Whole containers

    def contents(self, container: Any) -> Any:
        """A real container of the tracer's values. Changes to it must be logged."""
        if any(id(container) == written for arm in self.arms for written, _, _ in arm.writes):
            raise Untraceable("branch-effect", "an arm writes to a dict and then reads all of it")
        entry = self.entry(container)
        if entry is None:
            if id(container) in self.collected:
                self.collected[id(container)]()
            if id(container) in self.born:
                self.looked_into.add(id(container))
            return container
        if entry.contents is None:
            base = tuple if is_a(container, tuple) else builtin_base(type(container))
            entry.contents = self._copy(entry, base)
            for key, value in entry.pending:
                if is_a(container, dict):
                    _store(entry.contents, self.pin(key), value)
                else:
                    (set.discard if value is MISSING else set.add)(entry.contents, self.pin(key))
            if type(entry.contents) is not tuple:
                self.outside[id(entry.contents)] = entry
        return entry.contents

    def _copy(self, entry: Outside, base: Any) -> Any:
        ref, real = entry.ref, entry.ref.value
        if base not in CONTAINERS:
            raise unsupported(f"looking inside a {base.__name__} from outside")
        if type(real) is dict and not real:
            self.script.require(f"not {ref.expr}", f"{ref.label} is empty")
            return {}
        listed = ref
        if type(real) not in (list, tuple):
            text = f"tuple({self.script.constant(base.__iter__)}({ref.expr}))"
            listed = self.read(tuple(base.__iter__(real)), text, f"list({ref.label})")
        count = len(listed.value)
        if not ref.trusted or base is not tuple:
            self.script.require(f"len({listed.expr}) == {count}", f"len({ref.label}) == {count}")
        name = listed.label if issubclass(base, dict | set | frozenset) else ref.label
        items = [
            self.read(item, f"{listed.expr}[{at}]", f"{name}[{at}]", lazy=True)
            for at, item in enumerate(listed.value)
        ]
        for item in items:
            item.free = ref.free
        for start, removed, added in entry.splices:
            items[start : start + removed] = added
        if issubclass(base, dict):
            pairs = [(key, self._original_item(entry, key)) for key in map(self.key, items)]
            if base is collections.defaultdict:
                return base(self.use(self.field(real, "default_factory")), pairs)
            return base(pairs)
        if base is collections.deque:
            return base(items, self.pin(self.field(real, "maxlen")))
        if base in (list, tuple):
            return base(items)
        entry.items = dict.fromkeys(map(self.key, items))  # a copy of a set may be in another order
        return base(entry.items)

    def key(self, value: Any) -> Any:
        """A real object that hashes and compares as the value would."""
        value = self.pin(self.use(value))
        kind: Any = type(value)
        if is_nan(value):
            raise unsupported("NaN as a key, which matches only the very same object,")
        if is_self_contained(value) or is_named(value):
            return value
        if is_record(kind):
            return self._record_key(value)
        if kind is frozenset or (kind.__hash__ is tuple.__hash__ and builtin_base(kind) is tuple):
            parts: Iterable[Any] = map(self.key, self.contents(value))
            return builtin_base(kind).__new__(kind, parts)
        is_tensor = is_a(value, Array) and hasattr(value, "requires_grad")
        by_identity = kind.__hash__ is object.__hash__ and kind.__eq__ is object.__eq__
        if not (by_identity or (is_tensor and not value._storage.twins)):
            raise unsupported(f"hashing a {kind.__name__}")
        entry = self.entry(value)
        if entry is not None:
            entry.distinct = True
        return value

    def _record_key(self, record: Any) -> Any:
        for name in (each.name for each in dataclasses.fields(record)):
            namespace = self.instance_dict(record)
            held = self.field(record, name) if namespace is None else self.item(namespace, name)
            part = MISSING if held is MISSING else self.key(held)
            if not all(map(_is_constant, part if type(part) is tuple else (part,))):
                raise unsupported(f"hashing a {type(record).__name__} that holds other objects")
            if self.entry(record) is None:
                object.__setattr__(record, name, part)
        return record

    # Effects

    def changing(self, target: Any) -> None:
        """An object is about to change in a way that an arm of a branch cannot undo."""
        if self.arms and self.predates_arm(target):
            raise Untraceable(
                "branch-effect",
                f"a captured branch or loop changes a {type(target).__name__}",
                "compute a value inside it, and store that afterwards",
            )

    def log(self, target: Any, template: str, *values: Any, replaces: Any = MISSING) -> None:
        self.outside[id(target)].distinct = True
        earlier = self.overwritable.setdefault(id(target), {})
        if replaces is MISSING or type(replaces) is Ref:
            earlier.clear()
        elif replaces in earlier:
            first = self.effects[earlier[replaces]]  # whose key a dict keeps: 1.0, say, for 1
            self.effects[earlier[replaces]] = Effect(
                first.template, (*first.values[:-1], values[-1])
            )
            return
        else:
            earlier[replaces] = len(self.effects)
        self.effects.append(Effect(template, values))

    def log_call(self, method: Any, target: Any, /, *args: Any, **kwargs: Any) -> None:
        arguments = ["{}"] * (1 + len(args)) + ["**{}"] * bool(kwargs)
        template = f"{self.script.constant(method)}({', '.join(arguments)})"
        self.log(target, template, target, *args, *[kwargs][: bool(kwargs)])

    def held(self, target: Any, slot: tuple[int, Any, bool]) -> Any:
        """What `target` now has for a key of `Arm.writes`."""
        return (self.item if slot[2] else self.field)(target, slot[1])

    def hold(self, target: Any, slot: tuple[int, Any, bool], value: Any) -> None:
        if value is not self.held(target, slot):
            (self.set_item if slot[2] else self.set_field)(target, slot[1], value)

    def predates_arm(self, target: Any) -> bool:
        birth = self.born.get(id(target))
        return birth is None or birth.clock <= self.arms[-1].clock or id(target) in self.outside

    def _held_by_arm(self, target: Any, key: Any, is_item: bool, value: Any) -> bool:
        if not self.arms or not self.predates_arm(target):
            return False
        self.arms[-1].writes[id(target), self.pin(key), is_item] = target, value
        return True


class Arm(NamedTuple):
    """An arm of a captured branch, or a pass of a rolled loop. Its writes wait here."""

    site: tuple[int, int]
    depth: int
    clock: int
    writes: dict[tuple[int, Any, bool], tuple[Any, Any]]  # (id, key, is_item): (target, value)
    on_append: Callable[[list[Any], Any], Any] | None = None  # to an older list, in a loop


def _field_label(ref: Ref, name: str) -> str:
    return ref.label if name == "cell_contents" else f"{ref.label}.{name}"


def _is_constant(value: Any) -> bool:
    return is_self_contained(value) or is_named(value)


def _store(mapping: Any, key: Any, value: Any) -> None:
    base = builtin_base(type(mapping))
    if value is MISSING:
        base.__delitem__(mapping, key)
    else:
        base.__setitem__(mapping, key, value)


def _show(value: Any) -> str:
    if is_self_contained(value):
        return reprlib.repr(value)
    anonymous = f"<{type(value).__name__}>"
    return getattr(value, "__name__", anonymous) if is_named(value) else anonymous
