"""Iterators and generators.

`zip`, `sorted`, `itertools` and the like are not modelled. The real ones run, over adapters that
hand each step of an iterable, each call and each comparison back to the tracer.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

from stillframe.runtime.modes import Untraceable
from stillframe.tracer.code import operations
from stillframe.tracer.code.frames import Frame
from stillframe.tracer.code.instructions import NULL
from stillframe.tracer.code.operations import EXHAUSTED
from stillframe.tracer.interpreter import Tracer, Yielded, handles
from stillframe.tracer.kinds import is_a
from stillframe.tracer.semantics.lookup import (
    class_attribute,
    defines,
    methods_of,
    refuse,
    required,
    type_of,
)
from stillframe.tracer.semantics.operators import equal
from stillframe.tracer.semantics.scalars import fold, is_scalar, plain
from stillframe.tracer.values import (
    DESCRIPTORS,
    MISSING,
    Generator,
    InternalFault,
    Raised,
    TraceSignal,
    natively,
    would_raise,
)

# Generators


def _resume(t: Tracer, generator: Generator, sent: Any = None, error: Any = None) -> Any:
    """A Yielded, or the return value."""
    frame = generator.frame
    t.changing(generator)
    if generator.running or (not generator.started and t.use(sent) is not None):
        raise would_raise("the generator cannot take this value now")
    step = None
    if error is not None and frame is not None and frame.instruction.arg:
        try:
            error, step = None, _delegate(t, frame, error)
        except Raised as raised:
            error = raised.error
    if error is not None and (frame is None or not frame.catch(error)):
        generator.frame = None
        raise Raised(error)
    if frame is None:
        return None
    if step is not None:  # back to where `advance` has just given its result
        frame.stack.append(step)
        frame.pc -= 2
    elif error is None:
        frame.stack.append(sent)
        frame.pc += 1
    generator.started = generator.running = True
    try:
        outcome = t.finish(frame)
    except Raised as raised:
        generator.frame = None
        if issubclass(type_of(t, raised.error), StopIteration):
            raise would_raise("a generator raised StopIteration") from None
        raise
    finally:
        generator.running = False
    if type(outcome) is not Yielded:
        generator.frame = None
    return outcome


def _delegate(t: Tracer, frame: Frame, error: Any) -> tuple[bool, Any]:
    """Throw into the iterator that a `yield from` waits for. The result is as for `advance`."""
    iterator = t.use(next(slot for slot in reversed(frame.stack) if slot is not NULL))
    name = "close" if is_a(error, GeneratorExit) else "throw"
    if not defines(t, iterator, name):
        raise Raised(error)
    method = t.call(getattr, iterator, name)
    if name == "throw":
        return _step(t, method, error)
    t.call(method)
    raise Raised(error)


def _step(t: Tracer, function: Any, argument: Any) -> tuple[bool, Any]:
    try:
        return False, t.call(function, argument)
    except Raised as raised:
        if not issubclass(type_of(t, raised.error), StopIteration):
            raise
        return True, t.field(t.use(raised.error), "value")


@methods_of(types.GeneratorType)
def _generator_method(t: Tracer, descriptor: Any, generator: Any, /, *args: Any) -> Any:
    name = descriptor.__name__
    if name == "__iter__":
        return generator
    if type(generator) is not Generator or name not in ("__next__", "send", "throw", "close"):
        return _next(t, generator) if name == "__next__" else _from_outside(generator)
    if name == "close":
        return _close(t, generator)
    if name == "throw":
        error = next((arg for arg in map(t.use, args) if is_a(arg, BaseException)), None)
        outcome = _resume(t, generator, error=t.call(args[0]) if error is None else error)
    else:
        outcome = _resume(t, generator, *args)
    if type(outcome) is Yielded:
        return outcome.value
    raise Raised(StopIteration() if outcome is None else StopIteration(outcome))


def _close(t: Tracer, generator: Generator) -> None:
    try:
        outcome = _resume(t, generator, error=GeneratorExit())
    except Raised as raised:
        if not issubclass(type_of(t, raised.error), GeneratorExit):
            raise
    else:
        if outcome is not None:
            raise would_raise("the generator went on after close()")


@handles(operations.advance)
def _advance(t: Tracer, iterator: Any, sent: Any) -> tuple[bool, Any]:
    iterator = t.use(iterator)
    if type(iterator) is Generator:
        outcome = _resume(t, iterator, sent)
        return (False, outcome.value) if type(outcome) is Yielded else (True, outcome)
    if t.use(sent) is None:
        return _step(t, next, iterator)
    return _step(t, t.call(getattr, iterator, "send"), sent)


# The protocol


def _from_outside(iterator: Any) -> Any:
    cause = f"advancing a {type(iterator).__name__} that was made outside the graph changes it"
    raise Untraceable("iterator", cause, "take the item outside, and pass it in")


@handles(iter)
def _iter(t: Tracer, iterable: Any, sentinel: Any = MISSING, /) -> Any:
    if sentinel is not MISSING:
        step = reentering(lambda: t.call(iterable))
        return itertools.takewhile(
            reentering(lambda x: not equal(t, x, sentinel)), iter(step, MISSING)
        )
    if not defines(t, iterable, "__iter__") and defines(t, iterable, "__getitem__"):
        return _by_index(t, iterable, itertools.count())
    if not defines(t, iterable, "__iter__"):
        refuse(t, iter, iterable)
    iterator = t.call(required(t, iterable, "__iter__"))
    if not defines(t, iterator, "__next__"):
        raise would_raise("__iter__ did not return an iterator")
    return t.note(iterator)


def _by_index(t: Tracer, sequence: Any, indices: Any) -> Iterator[Any]:
    def step() -> Any:
        try:
            index = next(indices, None)
            return MISSING if index is None else t.call(operator.getitem, sequence, index)
        except Raised as raised:
            if not issubclass(type_of(t, raised.error), IndexError | StopIteration):
                raise
            return MISSING

    return Steps(step)


@handles(reversed)
def _reversed(t: Tracer, sequence: Any, /) -> Any:
    if defines(t, sequence, "__reversed__"):
        return t.call(required(t, sequence, "__reversed__"))
    required(t, sequence, "__getitem__")
    return _by_index(t, sequence, reversed(range(plain(t, t.call(len, sequence)))))


@handles(next)
def _next(t: Tracer, iterator: Any, default: Any = MISSING, /) -> Any:
    iterator = t.use(iterator)
    try:
        if type(iterator) is Generator:
            return _generator_method(t, types.GeneratorType.__next__, iterator)
        method = class_attribute(t, type_of(t, iterator), "__next__")
        if type(method) not in DESCRIPTORS and not is_a(iterator, Steps):
            return t.call(required(t, iterator, "__next__"))
        if t.entry(iterator) is not None:
            _from_outside(iterator)
        t.changing(iterator)
        return natively(next, iterator)
    except Raised as raised:
        if default is MISSING or not issubclass(type_of(t, raised.error), StopIteration):
            raise
        return default


@handles(operations.unpack)
def _unpack(t: Tracer, iterable: Any, before: int, after: int | None) -> Any:
    iterable = t.use(iterable)
    items = t.contents(iterable) if type(iterable) in (tuple, list) else _adapt(t, iterable)
    return natively(operations.unpack, items, before, after)


# Adapters


def reentering(function: Callable[..., Any]) -> Callable[..., Any]:
    def reenter(*args: Any) -> Any:
        try:
            return function(*args)
        except (TraceSignal, Untraceable, RecursionError):
            raise
        except Exception as error:
            raise InternalFault from error

    return reenter


class Steps:
    """An iterator over the results of `step`, until one is MISSING."""

    def __init__(self, step: Callable[[], Any]) -> None:
        self.step = reentering(step)

    def __iter__(self) -> Steps:
        return self

    def __next__(self) -> Any:
        item = self.step()
        if item is MISSING:
            raise StopIteration
        return item


def _adapt(t: Tracer, iterable: Any) -> Iterator[Any]:
    iterator = _iter(t, iterable)

    def step() -> Any:
        t.tick()
        item = _next(t, iterator, EXHAUSTED)
        return MISSING if item is EXHAUSTED else item

    return Steps(step)


class Comparable:
    """Lets a builtin compare the tracer's values."""

    def __init__(self, t: Tracer, value: Any) -> None:
        self.t, self.value = t, value

    def _compare(self, relation: Any, other: Any) -> Any:
        return reentering(lambda: self.t.truth(self.t.call(relation, self.value, other.value)))()

    def __eq__(self, other: Any) -> Any:
        return reentering(equal)(self.t, self.value, other.value)

    __lt__ = functools.partialmethod(_compare, operator.lt)
    __le__ = functools.partialmethod(_compare, operator.le)
    __gt__ = functools.partialmethod(_compare, operator.gt)
    __ge__ = functools.partialmethod(_compare, operator.ge)


def sort_key(t: Tracer, key: Any) -> Callable[[Any], Any]:
    is_identity = t.use(key) is None
    return reentering(lambda item: Comparable(t, item if is_identity else t.call(key, item)))


def _function(t: Tracer, function: Any) -> Any:
    return reentering(functools.partial(t.call, function))


def _predicate(t: Tracer, test: Any) -> Any:
    function = bool if t.use(test) is None else test
    return reentering(lambda item: t.truth(t.call(function, item)))


_ROLES: dict[str, Callable[[Tracer, Any], Any]] = {
    "iterable": _adapt,
    "function": _function,
    "predicate": _predicate,
    "constant": plain,
    "value": lambda t, value: value,
    "truths": lambda t, items: map(_predicate(t, None), _adapt(t, items)),
    "iterables": lambda t, items: map(reentering(functools.partial(_adapt, t)), _adapt(t, items)),
    "lazy": lambda t, items: itertools.chain.from_iterable(_ROLES["iterables"](t, (items,))),
}


def _run_natively(function: Any, roles: str, **keyword_roles: str) -> None:
    """The last role serves any further arguments. A keyword with none is a constant."""

    @handles(function)
    def run(t: Tracer, *args: Any, **kwargs: Any) -> Any:
        listed = roles.split()
        adapted = [
            _ROLES[role](t, arg) for arg, role in zip(args, listed + listed[-1:] * len(args))
        ]
        named = {k: _ROLES[keyword_roles.get(k, "constant")](t, v) for k, v in kwargs.items()}
        return natively(function, *adapted, **named)


_run_natively(zip, "iterable")
_run_natively(enumerate, "iterable constant", iterable="iterable")
_run_natively(map, "function iterable")
_run_natively(filter, "predicate iterable")
_run_natively(any, "truths")
_run_natively(all, "truths")
_run_natively(functools.reduce, "function iterable value", initial="value")
_run_natively(itertools.chain, "lazy")
_run_natively(itertools.zip_longest, "iterable", fillvalue="value")
_run_natively(itertools.repeat, "value constant", object="value")
_run_natively(itertools.count, "constant")
_run_natively(itertools.compress, "iterable truths")
_run_natively(itertools.starmap, "function iterables")
_run_natively(itertools.product, "iterable")
for _name in ("filterfalse", "takewhile", "dropwhile"):
    _run_natively(getattr(itertools, _name), "predicate iterable")
_COMBINATORS = "permutations combinations combinations_with_replacement".split()
for _name in ("islice", "cycle", "pairwise", "batched", "tee", *_COMBINATORS):
    if hasattr(itertools, _name):
        _run_natively(getattr(itertools, _name), "iterable constant")


@handles(vars(itertools.chain)["from_iterable"])
def _from_iterable(t: Tracer, kind: Any, iterables: Any, /) -> Any:
    return itertools.chain.from_iterable(_ROLES["iterables"](t, iterables))


@handles(itertools.accumulate)
def _accumulate(t: Tracer, iterable: Any, func: Any = None, *, initial: Any = None) -> Any:
    combine = _function(t, operator.add if t.use(func) is None else func)
    return itertools.accumulate(_adapt(t, iterable), combine, initial=t.use(initial))


@handles(itertools.groupby)
def _groupby(t: Tracer, iterable: Any, key: Any = None) -> Any:
    groups = itertools.groupby(_adapt(t, iterable), sort_key(t, key))
    return itertools.starmap(lambda shared, group: (shared.value, group), groups)


@handles(sorted)
def _sorted(t: Tracer, iterable: Any, /, *, key: Any = None, reverse: Any = False) -> Any:
    return natively(sorted, t.collect(iterable), key=sort_key(t, key), reverse=t.truth(reverse))


def _register_extreme(function: Any) -> None:
    @handles(function)
    def extreme(t: Tracer, *args: Any, key: Any = None, **default: Any) -> Any:
        if len(args) > 1 and t.use(key) is None and all(is_scalar(t.use(arg)) for arg in args):
            return fold(t, function, *args, **default)
        candidates = args if len(args) != 1 else [_adapt(t, args[0])]
        if len(args) == 1 and t.use(key) is None and default.keys() <= {"default"}:
            # Pair by pair, since a choice between two numbers needs no guard and no break.
            best = next(candidates[0], MISSING)
            if best is MISSING:
                return natively(function, (), **default)
            return functools.reduce(functools.partial(t.call, function), candidates[0], best)
        return natively(function, *candidates, key=sort_key(t, key), **default)


def _register_total(function: Any, combine: Any, neutral: int) -> None:
    @handles(function)
    def total(t: Tracer, iterable: Any, /, start: Any = neutral) -> Any:
        numbers: list[Any] | None = [] if is_scalar(t.use(start)) else None
        for item in t.iterate(iterable):
            # Plain numbers go to the builtin, which may add them more exactly than `+` does.
            if numbers is not None and is_scalar(t.use(item)):
                numbers.append(item)
                continue
            if numbers is not None:
                start, numbers = fold(t, _totals[function], numbers, start), None
            start = t.call(combine, start, item)
        return start if numbers is None else fold(t, _totals[function], numbers, start)


_totals = {sum: sum, math.prod: lambda items, start: math.prod(items, start=start)}
_register_extreme(min)
_register_extreme(max)
_register_total(sum, operator.add, 0)
_register_total(math.prod, operator.mul, 1)
