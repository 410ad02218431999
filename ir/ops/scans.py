"""Running sums and products along one axis."""

from typing import Any

from stillframe.ir.op import Op, Rule, Value
from stillframe.ir.ops.reductions import accumulator
from stillframe.ir.ops.sources import scalar
from stillframe.ir.ops.views import Span, broadcast, concatenate, select


def _along(x: Value, axis: int, span: Span) -> Value:
    return select(x, to=tuple(span if a == axis else Span(0, n, 1) for a, n in enumerate(x.shape)))


def _flipped(x: Value, axis: int) -> Value:
    return _along(x, axis, Span(x.shape[axis] - 1, x.shape[axis], -1)) if x.shape[axis] != 0 else x


def prefixed(x: Value, axis: int, first: int) -> Value:
    """`x`, with one more element at the start of `axis`."""
    shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    return concatenate(broadcast(scalar(x, first, x.dtype), to=shape), x, axis=axis)


def _delayed(x: Value, axis: int, first: int) -> Value:
    return _along(prefixed(x, axis, first), axis, Span(0, x.shape[axis], 1))


def _carried_back(g: Value, x: Value, axis: int) -> Value:
    """r[i] = g[i] + x[i + 1] * r[i + 1]"""
    factors = _delayed(_flipped(x, axis), axis, 0)
    return _flipped(recurrence(factors, _flipped(g, axis), axis=axis), axis)


def _recurrence_array(xp: Any, x: Any, y: Any, axis: int) -> Any:
    """Each pass doubles how far back an element has looked."""
    factors, totals = (xp.moveaxis(each.astype(accumulator(y.dtype)), axis, 0) for each in (x, y))
    reach = 1
    while reach < len(totals):
        totals[reach:] += factors[reach:] * totals[:-reach]
        factors[2 * reach :] = factors[2 * reach :] * factors[reach:-reach]
        reach *= 2
    return xp.moveaxis(totals, 0, axis).astype(y.dtype, copy=False)


# out[i] = x[i] * out[i - 1] + y[i]. It gives a running product its gradient with no division, so
# zeros need no special case in a derivative of any order.
recurrence: Op = Op(
    name="recurrence",
    infer=lambda x, y, axis: y,
    array=_recurrence_array,
    grads=(
        lambda g, x, out, axis: _carried_back(g, x, axis) * _delayed(out, axis, 0),
        _carried_back,
    ),
)


def _declare(name: str, grad: Rule) -> Op:
    def array(xp: Any, x: Any, axis: int) -> Any:
        return getattr(x, name)(axis, accumulator(x.dtype)).astype(x.dtype, copy=False)

    return Op(name=name, infer=lambda x, axis: x, array=array, grads=(grad,))


cumsum: Op = _declare(
    "cumsum", lambda g, axis: _flipped(cumsum(_flipped(g, axis), axis=axis), axis)
)
cumprod = _declare(
    "cumprod", lambda g, x, out, axis: _carried_back(g, x, axis) * _delayed(out, axis, 1)
)
