"""Saved values that are computed again when the backward pass needs them."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from stillframe.ir.autodiff import Walk
from stillframe.ir.graph import Node, next_serial
from stillframe.ir.op import Op
from stillframe.ir.ops.views import afresh
from stillframe.runtime import devices, modes
from stillframe.runtime.saving import SavedValue


def save(tensor: Any) -> SavedValue | Recipe:
    return _recipe_of(tensor) or SavedValue(tensor)


def _recipe_of(tensor: Any) -> Recipe | None:
    recipe: Recipe | None = tensor._recipe
    is_current = recipe is not None and recipe.version == tensor._storage.version
    return recipe if is_current and tensor._recompute and not tensor._storage.exposed else None


class _Ingredient(SavedValue):
    """The gradient itself may not need it, so a write to it is no error: it is copied first."""

    __slots__ = ("__weakref__",)

    def __init__(self, tensor: Any) -> None:
        super().__init__(tensor)
        if not tensor._traced:
            self.storage.keepers = self.storage.keepers or weakref.WeakSet()
            self.storage.keepers.add(self)

    def keep(self) -> None:
        self.data, self.storage = devices.copy(super().restore()._data, "K"), None

    def restore(self, walk: object = None) -> Any:
        if self.storage is None:
            return self.kind(self.data)
        if type(self.data) is Node:  # which no write can change
            if self.storage.version == self.version:
                super().restore()
            return _afresh(self.kind(self.data))
        return super().restore()


def _afresh(value: Any) -> Any:
    """Or the compiler would find that it has the results of the same work already."""
    return afresh(value, to=next_serial()) if value._traced else value


class Recipe:
    """How a flagged Tensor was computed, from other recipes and from values that are kept."""

    def __init__(self, op: Op, operands: Sequence[Any], attrs: Mapping[str, Any], out: Any) -> None:
        self.op, self.attrs, self.version = op, attrs, out._storage.version
        self.sources = [_recipe_of(each) or _Ingredient(each) for each in operands]
        self.serial, self.block = next_serial(), modes.recompute_block()
        self.ends_block = False
        for source in self.sources:
            if isinstance(source, Recipe) and source.block != self.block:
                source.ends_block = True

    def restore(self, walk: Walk) -> Any:
        """The walk will soon want the rest of this block, and later the end of each earlier one."""
        uses: dict[Recipe, int] = {self: 1}
        pending = [self]
        while pending:
            recipe = pending.pop()
            for source in () if recipe in walk.recomputed else recipe.sources:
                if isinstance(source, Recipe):
                    pending += [] if source in uses else [source]
                    uses[source] = uses.get(source, 0) + 1
        values: dict[Recipe, Any] = {}

        def take(source: Any) -> Any:
            if not isinstance(source, Recipe):
                return source.restore()
            uses[source] -= 1
            return values[source] if uses[source] else values.pop(source)

        for recipe in sorted(uses, key=lambda each: each.serial):
            if recipe in walk.recomputed:
                values[recipe] = walk.recomputed[recipe]
                values[recipe] = values[recipe] if recipe is self else _afresh(values[recipe])
                continue
            operands = [take(source) for source in recipe.sources]
            values[recipe] = operands[0]._apply(recipe.op, operands, recipe.attrs)
            if recipe.block == self.block or recipe.ends_block:
                walk.keep(recipe, values[recipe])
        return values[self].detach()
