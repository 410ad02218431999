"""Elementwise calls: promotion, `out=` and `where=`, and the functions composed from them."""

import functools
from typing import Any

import numpy as np

from stillframe.ir.autodiff import saves_operands
from stillframe.ir.ops import elementwise as ops
from stillframe.ir.types import BOOL, DType, check_broadcasts_to
from stillframe.runtime.array import Array
from stillframe.runtime.functions import library
from stillframe.runtime.functions.table import as_size, implements, without_enum
from stillframe.runtime.modes import grad_mode
from stillframe.runtime.promotion import as_array, copy_of, kind_of, operands, result_dtype


def call(ufunc: np.ufunc, *args: Any, out: Any = None, where: Any = True, dtype: Any = None) -> Any:
    if where is True and dtype is None and len(args) == ufunc.nin and ufunc is not np.power:
        first = args[0] if isinstance(args[0], Array) else args[-1]
        result = (
            first._shortcut(ops.BY_UFUNC[ufunc], args, out) if isinstance(first, Array) else None
        )
        if result is not None:
            return result
    if len(args) == ufunc.nin + 1 and out is None:
        if ufunc in (np.maximum, np.minimum) and not hasattr(args[-1], "requires_grad"):
            raise TypeError("NumPy warns that a third argument is out=, and no operand")
        *inputs, out = args
        args = tuple(inputs)
    if isinstance(out, tuple):
        (out,) = out
    like, values = operands(*map(without_enum, args))
    if ufunc is np.power and _is_half(args[1]) and _is_floating(values[0]) and dtype is None:
        ufunc, values = np.sqrt, values[:1]  # as NumPy's loop does; they differ at -inf and -0.0
    op = ops.BY_UFUNC[ufunc]
    if ufunc in _COMPARISONS:
        values = [_comparable(*values), _comparable(*values[::-1])]
    if out is not None and saves_operands(op):
        values = spare(values, out)
    kinds = tuple(like._promotable([kind_of(value) for value in values]))
    loop = _loop(ufunc, None if dtype is None else np.dtype(dtype), *kinds)
    if dtype is None:
        loop = tuple(like._limit(each, kinds) for each in loop)
    if op is ops.power and loop[1].kind == "i" and not (type(args[1]) is int and args[1] >= 0):
        op = ops.checked_power
    values = [as_array(value, like, each) for value, each in zip(values, loop)]
    if where is True:
        result = like._apply_in_layout(op, values, {})._as_result()
        return result if out is None else deliver(result, out)
    if out is None:
        raise TypeError("where= needs out=, or the other elements would be uninitialised")
    # NumPy skips the masked elements, so they must neither warn nor fail.
    mask = as_mask(where, like)
    harmless = 2 if ufunc is np.arccosh else 0.5
    values = [
        select(mask, v, as_array(harmless if v.dtype.kind in "fc" else 1, like, v.dtype))
        for v in values
    ]
    return deliver(select(mask, checked_cast(like._apply(op, values, {}), out), out), out)


def _is_half(value: Any) -> bool:
    return type(value) is float and value == 0.5


def _is_floating(value: Any) -> bool:
    return isinstance(value, Array) and value.dtype.kind == "f"


_COMPARISONS = {np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal}


def _comparable(value: Any, other: Any) -> Any:
    """An int that `other`'s dtype cannot hold is no error here: it compares as an infinity."""
    if type(value) is int and isinstance(other, Array) and other.dtype.kind in "iu":
        limits = np.iinfo(other.dtype.str)
        if not limits.min <= value <= limits.max:
            return np.inf if value > 0 else -np.inf
    return value


def as_mask(where: Any, like: Array) -> Any:
    mask = as_array(where, like)
    if mask.dtype != BOOL:
        raise TypeError(f"a mask must be bool, not {mask.dtype}")
    return mask


@functools.lru_cache(maxsize=None, typed=True)  # typed, because `np.dtype(float) == float`
def _loop(ufunc: np.ufunc, dtype: DType | None, *kinds: Any) -> tuple[DType, ...]:
    signature = (None,) * ufunc.nin + (dtype,)
    return ufunc.resolve_dtypes((*kinds, None), signature=signature)[:-1]


def spare(values: list[Any], out: Any) -> list[Any]:
    """Copy the operands that a gradient will need after `out` has been overwritten."""
    if not grad_mode.get() or not any(getattr(v, "requires_grad", False) for v in values):
        return values
    doomed = getattr(out, "_storage", None)
    return [copy_of(v) if isinstance(v, Array) and v._storage is doomed else v for v in values]


def checked_cast(result: Any, out: Any) -> Any:
    if not isinstance(out, Array):
        raise TypeError(
            f"cannot write a Tensor into {type(out).__name__}; use x = x + y, or y.numpy()"
        )
    if not np.can_cast(result.dtype, out.dtype, "same_kind"):
        raise TypeError(
            f"Cannot cast the result from {result.dtype} to {out.dtype} "
            "with casting rule 'same_kind'"
        )
    return as_array(result, out, out.dtype)


def deliver(result: Any, out: Any) -> Any:
    """Write a result to its `out=` argument."""
    value = checked_cast(result, out)
    check_broadcasts_to(value.shape, out.shape)
    out._write(value)
    return out


def power(x: Any, y: Any, out: Any = None) -> Any:
    """The `**` operator, which for some exponents is another function."""
    if isinstance(x, Array) and type(y) in (int, float):
        if x.dtype.kind == "f" and y in _POWERS:
            return call(_POWERS[y], x, out=out)
        if x.dtype.kind == "c" and x._as_array() is x and (type(y), y) in ((int, -1), (float, 0.5)):
            return call(_POWERS[y], x, out=out)
        if y == 2 and type(y) is int:
            return call(np.square, x, out=out)
        if x.dtype.kind == "f" and y in (3, 4):
            base = spare([x], out)[0]
            squared = call(np.square, base)
            return call(np.multiply, squared, base if y == 3 else squared, out=out)
        if x.dtype.kind == "f" and y in (-2, -1.5, -0.5, 1.5) and x.ndim and x.itemsize > 2:
            base = spare([x], out)[0]
            if y != -2:  # pow() differs from sqrt() at -inf and -0.0
                base = select(base == -np.inf, np.inf, base + 0)
            root = base if y == -2 else call(np.sqrt, base)
            if y == 1.5:
                return call(np.multiply, base, root, out=out)
            return power(call(np.reciprocal, root), {-2: 2, -1.5: 3, -0.5: 1}[y], out)
    return call(np.power, x, y, out=out)


_POWERS: dict[float, np.ufunc] = {2: np.square, 0.5: np.sqrt, -1: np.reciprocal, 1: np.positive}


def select(condition: Any, x: Any, y: Any, /) -> Any:
    like, (condition, *choices) = operands(condition, without_enum(x), without_enum(y))
    dtype = result_dtype(like, choices)
    values = [as_array(condition, like, BOOL), *(as_array(c, like, dtype) for c in choices)]
    return like._apply_in_layout(ops.where, values, {})


@implements(np.astype)
def astype(x: Any, /, dtype: Any, order: Any = "K", *, copy: bool = True) -> Any:
    dtype = ops.check_numeric(np.dtype(dtype))
    if order != "K":
        if not copy:
            raise TypeError("astype() takes an order only when it copies")
        result = in_order(x._apply(ops.cast, [x], {"dtype": dtype}), order)
    elif not copy and x.dtype == dtype:
        return x
    else:
        result = x._apply_in_layout(ops.cast, [x], {"dtype": dtype})
    return result if x._as_array() is x else result._as_result()


def is_column_major(order: Any) -> bool:
    if order not in ("C", "F"):
        raise ValueError(f'the order must be "C" or "F", not {order!r}')
    return bool(order == "F")


def in_order(fresh: Any, order: Any) -> Any:
    """A new row-major array, in the memory order asked for."""
    return copy_of(fresh.T).T if is_column_major(order) and fresh.ndim > 1 else fresh


@implements(np.copy)
def copy(a: Any, order: Any = "K") -> Any:
    a = as_array(a)._as_array()
    return astype(a, a.dtype, order)


@implements(np.clip)
def clip(a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, **named: Any) -> Any:
    low, high = named.pop("min", a_min), named.pop("max", a_max)
    if named:
        raise TypeError(f"clip() got an unexpected keyword argument {next(iter(named))!r}")
    result = as_array(a)
    if result.dtype.kind in "iu":  # a bound that the dtype cannot reach is no bound
        limits = np.iinfo(result.dtype)
        low = None if type(low) is int and low <= limits.min else low
        high = None if type(high) is int and high >= limits.max else high
    if low is not None and high is not None:
        like, values = operands(result, low, high)
        dtype = result_dtype(like, values)
        result, low, high = (as_array(value, like, dtype) for value in values)
    if low is None and high is None:
        result = call(np.positive, result)
    if low is not None:
        result = call(np.maximum, low, result)
    if high is not None:
        result = call(np.minimum, high, result)
    return result if out is None else deliver(result, out)


@implements(np.round, np.around)
def round_(a: Any, decimals: int = 0, out: Any = None) -> Any:
    a = as_array(a)
    if out is not None:
        return library.overwrite(out, round_(a, decimals))
    if a.dtype.kind != "f" or a.dtype.itemsize < 4:
        if a.dtype.kind == "f" and library.is_tensor(a):
            return as_array(round_(as_array(a, a, np.float32), decimals), a, a.dtype)
        if not a._traced:
            return copy_of(a._through_numpy(np.round, "round", (a, decimals), {}))
        return library.call("round", 1, a, decimals)
    decimals = int(as_size(decimals))
    if decimals == 0:
        return call(np.rint, a)
    scale = 10.0 ** abs(decimals)
    there, back = (np.multiply, np.divide) if decimals > 0 else (np.divide, np.multiply)
    return call(back, call(np.rint, call(there, a, scale)), scale)
