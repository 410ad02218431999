"""Builtins on the numbers that a graph computes."""

import operator
import sys
from typing import Any

from stillframe.runtime import devices, numbers
from stillframe.runtime.array import Array
from stillframe.runtime.forms import Either
from stillframe.runtime.numbers import Bool, Number
from stillframe.runtime.plain import DeviceArray, PlainArray, PlainScalar
from stillframe.runtime.tensor import Tensor
from stillframe.tracer.interpreter import DECLINED, Tracer, refines
from stillframe.tracer.kinds import is_a
from stillframe.tracer.semantics.arrays import leaf
from stillframe.tracer.semantics.scalars import is_scalar
from stillframe.tracer.values import SINGLETONS, Ref, unsupported


def _register(function: Any, ours: Any, arity: int) -> None:
    @refines(function)
    def compute(t: Tracer, *args: Any) -> Any:
        arrays = [each for each in map(t.use, args) if is_a(each, Array)]
        if len(args) != arity or not arrays or not all(map(t.computes_with, arrays)):
            return DECLINED
        return leaf(t, ours, *args)


for _function, _ours in numbers.FUNCTIONS.items():
    _register(_function, _ours, 2 if _function.__name__ in numbers.BINARY else 1)
_register(operator.not_, lambda value: numbers.to_bool(value) ^ True, 1)


def _register_quantifier(function: Any) -> None:
    @refines(function)
    def quantify(t: Tracer, row: Any, /) -> Any:
        row = t.use(row)
        if not (is_a(row, Array) and row.ndim == 1 and t.computes_with(row)):
            return DECLINED
        return leaf(t, lambda x: numbers.to_bool(getattr(x, function.__name__)()), row)


_register_quantifier(any)
_register_quantifier(all)


@refines(operator.contains)
def _contains(t: Tracer, container: Any, item: Any, /) -> Any:
    """As in `k[i] in (1, 2, 3)`."""
    is_computed = is_a(item, PlainScalar) and t.computes_with(item)
    if not is_computed or type(t.use(container)) not in (tuple, list):
        return DECLINED
    choices = [t.use(each) for each in t.collect(container)]
    if not all(type(each) in (int, float) and each == each for each in choices):
        return DECLINED
    found = False
    for each in choices:
        found = t.call(operator.or_, found, t.call(bool, t.call(operator.eq, item, each)))
    return found


@refines(operator.is_)
def _is(t: Tracer, a: Any, b: Any, /) -> Any:
    for value, other in ((a, b), (b, a)):
        if type(value) is Bool and type(t.use(other)) in (bool, Bool):
            return t.call(operator.eq, a, b)
        if is_a(value, Number | Either) and type(t.use(other)) not in SINGLETONS:
            if is_scalar(t.use(other)) or is_a(other, PlainScalar):
                raise unsupported("the identity of a number")
            return False
    return DECLINED


@refines(operator.is_not)
def _is_not(t: Tracer, a: Any, b: Any, /) -> Any:
    same = _is(t, a, b)
    return same if same is DECLINED else t.call(operator.not_, same)


@refines(type, isinstance)
def _class_of(t: Tracer, value: Any, /, *kinds: Any) -> Any:
    if is_a(value, Either):
        raise unsupported("the class of a number that may be Python's or NumPy's")
    if type(value) is Tensor:  # which may stand for a Parameter
        classes = {Tensor, *map(type, value._alternatives())}
        if kinds and len(classes) > 1:
            classes = {t.call(issubclass, each, *kinds) for each in classes}
        if len(classes) > 1:
            raise value._storage.unresolved()
    is_cupy = type(value) is Ref and devices.is_cupy_array(value.value)
    if is_a(t.use(value) if is_cupy else value, DeviceArray):  # otherwise it passes for NumPy's
        kind = t.adopt(sys.modules["cupy"].ndarray, "cupy.ndarray")
        return t.call(issubclass, kind, *kinds) if kinds else kind
    return DECLINED


# The tracer steps through these, capturing their branches.


def _larger(best: Any, *others: Any) -> Any:
    for other in others:
        if other > best:
            best = other
    return best


def _smaller(best: Any, *others: Any) -> Any:
    for other in others:
        if other < best:
            best = other
    return best


def _best_of(choose: Any, array: Any) -> Any:
    best = array[0]
    for other in array[1:]:
        best = choose(best, other)
    return best


def _register_extreme(function: Any, model: Any) -> None:
    @refines(function)
    def extreme(t: Tracer, first: Any, /, *more: Any) -> Any:
        values = [t.use(each) for each in (first, *more)]
        if not more:
            is_row = is_a(values[0], PlainArray) and values[0].ndim == 1
            return t.call(_best_of, function, first) if is_row else DECLINED
        arrays = [each for each in values if not is_scalar(each)]
        kind = Array if t.frames[-1].capturing else PlainScalar
        if not arrays or not all(is_a(each, kind) for each in arrays):
            return DECLINED
        frame = t.invoke(model, values, {})
        frame.capturing = True
        return t.finish(frame)


_register_extreme(max, _larger)
_register_extreme(min, _smaller)
