"""Joins reductions along rows with their neighbours, so that each element is visited once."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from stillframe.ir.sizes import example
from stillframe.kernels.axes import collapse, suitability
from stillframe.kernels.loops import (
    Buffer,
    Loop,
    Program,
    Step,
    Store,
    memory_of,
    rewrite_blocks,
    users_of,
)

_SHORTEST_ROW = 32  # over shorter ones a plain loop does better by itself, as it joins them
_MOST_FOLDS, _LARGEST = 4, 100  # and expressions, in one loop


def join_folds(program: Program) -> None:
    users = users_of(program)
    rewrite_blocks(program.steps, lambda steps: _joined(steps, users))


def _joined(steps: Sequence[Step], users: Counter[Buffer]) -> list[Step]:
    held: list[Step] = []
    for step in steps:
        last = held[-1] if held else None
        if isinstance(last, Loop) and isinstance(step, Loop) and _fit(last, step):
            users.subtract(memory_of(last) & memory_of(step))
            stores = [
                each._replace(private=True) if _is_unread(each, users) else each
                for each in last.stores
            ]
            held[-1] = replace(step, stores=[*stores, *step.stores], folds=last.folded + 1)
        else:
            held.append(step)
    return held


def _is_unread(store: Store, users: Counter[Buffer]) -> bool:
    buffer = store.place.buffer
    return users[buffer] == 1 and buffer.home is None and not buffer.roams


def _fit(first: Loop, second: Loop) -> bool:
    if second.fold is None or first.shape != second.shape or first.ordered or first.partial:
        return False
    if first.fold and (first.fold, first.axes) != (second.fold, second.axes):
        return False
    kept, folded = collapse(second)
    if not kept or not folded or kept[-1].number > folded[0].number:
        return False
    plain = first.stores[: len(first.stores) - first.folded]
    made = {store.place for store in plain}
    written = {buffer.memory for buffer in first.writes()}
    return (
        example(second.shape[folded[-1].number]) >= _SHORTEST_ROW
        and suitability(second, folded) >= suitability(second, kept)
        and first.folded < _MOST_FOLDS
        and sum(1 for loop in (first, second) for _ in loop.expressions()) <= _LARGEST
        and not (first.may_fail() or second.may_fail())
        and not memory_of(first).isdisjoint(memory_of(second))
        and all(load in made for load in second.loads() if load.buffer.memory in written)
        and memory_of(first).isdisjoint(buffer.memory for buffer in second.writes())
    )
