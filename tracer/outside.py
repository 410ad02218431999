"""What a trace knows of the objects that existed before it, and of which are the same."""

import collections
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stillframe.ir.sizes import Size
from stillframe.tracer.kinds import is_a
from stillframe.tracer.script import Script
from stillframe.tracer.values import MISSING, Ref, is_named


class Splice(NamedTuple):
    """`sequence[start : start + removed] = items`."""

    start: Size
    removed: Size
    items: list[Any]


@dataclass(eq=False)
class Outside:
    ref: Ref
    fields: dict[str, Any] = field(default_factory=dict)  # overlay; MISSING where deleted
    contents: Any = None  # a container's private copy, once the trace has needed all of it
    pending: list[tuple[Any, Any]] = field(default_factory=list)  # writes not yet in `contents`
    items: dict[Any, Any] = field(default_factory=dict)  # a dict's pending writes, by key
    splices: list[Splice] = field(default_factory=list)  # a sequence's pending changes
    growth: Size = 0  # what those add to its length
    seen: dict[str, Ref] = field(default_factory=dict)  # what was read, by `.field` or by key
    asked: set[Any] = field(default_factory=set)  # the keys that were looked up in a dict
    owner: Any = None  # the instance, if this is its `__dict__`
    may_drop: bool = False  # none of its items has a finaliser
    distinct: bool = False  # the trace relies on this being no other object that it has seen

    def has_guarded(self, part: str) -> bool:
        """Whether the type is known of what this field or key held before the call."""
        return part in self.seen and self.seen[part].used is not MISSING


def require_distinct(script: Script, outside: Mapping[int, Outside]) -> None:
    """What was written, or used as a key, must not be another object that we have seen."""
    groups: dict[type, dict[str, bool]] = collections.defaultdict(dict)
    for entry in dict.fromkeys(outside.values()):
        named = entry if entry.owner is None else outside[id(entry.owner)]
        if not is_named(named.ref.value) and type(named.ref.value) is not tuple:
            group = groups[type(named.ref.value)]
            group[named.ref.expr] = entry.distinct or group.get(named.ref.expr, False)
    for kind, group in groups.items():
        meaning = f"the {kind.__name__} objects in use are different ones"
        if len(group) > 1 and any(group.values()):
            script.require(all_different(list(group)), meaning)
    _require_unshared_attributes(script, outside)


def _require_unshared_attributes(script: Script, outside: Mapping[int, Outside]) -> None:
    """An instance's `__dict__` may also be another's, or be in use as a plain dict."""
    by_name: dict[str, list[Outside]] = collections.defaultdict(list)
    for entry in dict.fromkeys(outside.values()):
        if is_a(entry.ref.value, dict):
            for name in dict.fromkeys((*entry.asked, *entry.items, *(entry.contents or ()))):
                if type(name) is str:
                    by_name[name].append(entry)
    suspects: dict[str, None] = {}
    for name, entries in by_name.items():
        written = any(e.distinct and (name in e.items or e.contents) for e in entries)
        if written and len(entries) > 1 and any(e.owner is not None for e in entries):
            suspects.update(dict.fromkeys(entry.ref.expr for entry in entries))
    if suspects:
        script.require(all_different(list(suspects)), "no objects share their attributes")


def all_different(expressions: list[str]) -> str:
    if len(expressions) == 2:
        return " is not ".join(expressions)
    return f"len({{{', '.join(f'id({each})' for each in expressions)}}}) == {len(expressions)}"
