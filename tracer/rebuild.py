"""Writes the code that makes real objects from the tracer's values."""

from __future__ import annotations

import collections
import functools
import operator
import types
from collections.abc import Callable
from typing import Any

from stillframe.ir.sizes import Symbolic
from stillframe.runtime.array import Array
from stillframe.runtime.modes import Untraceable
from stillframe.runtime.numbers import Number
from stillframe.runtime.plain import PlainArray, PlainScalar
from stillframe.tracer.code.operations import make_function
from stillframe.tracer.interpreter import Tracer
from stillframe.tracer.kinds import is_a
from stillframe.tracer.objects import is_record, read_field
from stillframe.tracer.outputs import Outputs
from stillframe.tracer.script import tuple_of
from stillframe.tracer.values import (
    CONTAINERS,
    MISSING,
    Bound,
    Generator,
    Ref,
    Remade,
    Rows,
    Super,
    builtin_base,
    is_builtin_type,
    is_named,
    is_self_contained,
)

_SEQUENCES: tuple[Any, ...] = [], (), "", "é", b"", range(0)
_POSITIONED: set[type] = {*(type(iter(each)) for each in _SEQUENCES), type(reversed([]))}
_FUNCTION_PARTS = "__defaults__ __kwdefaults__ __name__ __qualname__ __doc__ __module__".split()
_FUNCTION_PARTS.append(
    "__annotate__" if hasattr(make_function, "__annotate__") else "__annotations__"
)


class Rebuilder:
    """A mutable object is made empty and filled later, so cycles need no care."""

    def __init__(self, t: Tracer, outputs: Outputs) -> None:
        self.t, self.outputs, self.constant = t, outputs, t.script.constant
        self.lines: list[str] = []
        self.after_effects: list[str] = []
        self._names: dict[int, tuple[Any, str]] = {}
        self._unfilled: collections.deque[Callable[[], None]] = collections.deque()
        for frame in t.frames:  # the code after a break is tied to these very globals
            if (scope := self(frame.globals)) != self.constant(frame.globals):
                condition = f"{scope} is {self.constant(frame.globals)}"
                t.script.require(condition, "the function is from the same namespace")

    def __call__(self, value: Any) -> str:
        """An expression for the value, valid once `finish` has been called."""
        if type(value) is Ref:
            return value.expr
        if type(value) is Symbolic:
            return self.outputs.size(value)
        if is_self_contained(value):
            return self.constant(value)
        entry = self.t.entry(value)
        if entry is not None:
            return entry.ref.expr
        if is_a(value, Array):
            return self.outputs.name(value)
        if id(value) not in self._names:
            if is_named(value) and not is_a(value, type) and type(value) is not object:
                return self.constant(value)
            if type(value) is object and id(value) not in self.t.born:
                return self.constant(value)
            expression = self._construct(value)
            self._names[id(value)] = value, f"r{len(self._names)}"
            self.lines.append(f"{self._names[id(value)][1]} = {expression}")
            if is_record(type(value)):  # it may be hashed next
                self._unfilled.pop()()
        return self._names[id(value)][1]

    def finish(self) -> None:
        while self._unfilled:
            self._unfilled.popleft()()

    def _tuple(self, items: Any) -> str:
        return tuple_of([self(item) for item in items])

    def _dict(self, items: dict[str, Any]) -> str:
        return f"{{{', '.join(f'{self(name)}: {self(item)}' for name, item in items.items())}}}"

    def _call(self, function: Any, *args: Any) -> str:
        return f"{self.constant(function)}({', '.join(map(self, args))})"

    def _construct(self, value: Any) -> str:
        kind: Any = type(value)
        if kind is tuple:
            return self._tuple(value)
        if kind is slice:
            return self._call(slice, value.start, value.stop, value.step)
        if is_a(value, Remade) and (recipe := value.recipe()):
            return self._call(*recipe)
        if kind is Bound:
            return self._call(types.MethodType, value.function, value.instance)
        if kind is Super:
            return self._call(super, value.owner, value.instance)
        if kind is functools.partial:
            self._unfilled.append(lambda: self._fill_attributes(value))
            start = self._call(kind, value.func, *value.args).removesuffix(")")
            return f"{start}, **{self._dict(value.keywords)})"
        if kind in (operator.itemgetter, operator.attrgetter):
            return self.constant(value)
        if kind is types.FunctionType:
            return self._function(value)
        if kind in _POSITIONED:
            start, source, *position = value.__reduce__()
            expression = self._call(start, *source)
            if position and position[0] is not None:
                if type(source[0]) is list and position[0] + (start is reversed) > len(source[0]):
                    raise self._cannot(value)  # `__setstate__` would move it back inside the list
                self._unfilled.append(
                    lambda: self.after_effects.append(f"{self(value)}.__setstate__({position[0]})")
                )
            return expression
        base = builtin_base(kind)
        if kind is Generator or base not in (
            object,
            types.SimpleNamespace,
            types.CellType,
            *CONTAINERS,
        ):
            raise self._cannot(value)
        if kind.__module__.startswith("stillframe.tracer") or self._is_attribute_dict(value):
            raise self._cannot(value)
        self._unfilled.append(lambda: self._fill(value, base))
        if base in (tuple, frozenset):
            return (
                f"{self.constant(base.__new__)}({self(kind)}, {self._tuple(base.__iter__(value))})"
            )
        return {list: "[]", dict: "{}"}.get(kind) or self._call(base.__new__, kind)

    def _is_attribute_dict(self, value: Any) -> bool:
        birth = self.t.born.get(id(value))
        return birth is not None and birth.object is not value

    def _fill(self, value: Any, base: Any) -> None:
        def emit(function: Any, *args: Any) -> None:
            self.lines.append(self._call(function, value, *args))

        if base is collections.deque:
            emit(base.__init__, tuple(base.__iter__(value)), value.maxlen)
        elif id(value) in self.t.collected:
            self.lines.append(f"{self(value)}.extend([{', '.join(map(self._items, value))}])")
        elif base in (list, set) and base.__len__(value):
            emit(base.__init__, tuple(base.__iter__(value)))
        elif issubclass(base, dict):
            for key, item in base.items(value):
                if type(value) is dict:
                    self.lines.append(f"{self(value)}[{self(key)}] = {self(item)}")
                else:
                    emit(base.__setitem__, key, item)
        slots = {types.CellType: ["cell_contents"], collections.defaultdict: ["default_factory"]}
        names = slots.get(base, [])
        for owner in type(value).__mro__:
            members = () if is_builtin_type(owner) else vars(owner).items()
            names += [name for name, each in members if type(each) is types.MemberDescriptorType]
        for name in names:
            if read_field(value, name) is not MISSING:
                emit(base.__setattr__, name, read_field(value, name))
        self._fill_attributes(value)

    def _items(self, item: Any) -> str:
        if type(item) is not Rows:
            return self(item)
        if not issubclass(item.kind, PlainScalar) or type(item.array) is not PlainArray:
            item.pinned()
        return f"*{self(item.array)}" + ".tolist()" * issubclass(item.kind, Number)

    def _fill_attributes(self, value: Any) -> None:
        attributes = read_field(value, "__dict__")
        if attributes is not MISSING and attributes:
            pairs = self._dict(attributes)
            self.lines.append(f"{self._call(read_field, value, '__dict__')}.update({pairs})")

    def _function(self, function: types.FunctionType) -> str:
        def fill() -> None:
            blank = types.FunctionType(
                function.__code__, function.__globals__, closure=function.__closure__
            )
            for name in _FUNCTION_PARTS:
                part = getattr(function, name)
                default = getattr(blank, name)
                if part is not default and (part or default or self.t.entry(part)):
                    self.lines.append(f"{self(function)}.{name} = {self(part)}")
            self._fill_attributes(function)

        self._unfilled.append(fill)
        parts = function.__code__, function.__globals__, None, None, function.__closure__
        return self._call(types.FunctionType, *parts)

    def _cannot(self, value: Any) -> Untraceable:
        """Such an object must be made for real, so the break moves back to where it was made."""
        birth = self.t.born.get(id(value))
        name = "generator" if type(value) is Generator else type(value).__name__
        cause = f"a {name} that is made here is still in use when the graph ends"
        return Untraceable(
            "escape", cause, "make it outside, or use it up", birth.step if birth else 0
        )
