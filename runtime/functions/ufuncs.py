"""A ufunc's call and its methods, as `__array_ufunc__` receives them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from stillframe.ir.ops.elementwise import BY_UFUNC
from stillframe.runtime.functions import (
    elementwise,
    indexing,
    library,
    products,
    reductions,
    scans,
    shapes,
)
from stillframe.runtime.promotion import as_array, leader

_REDUCTIONS: dict[np.ufunc, Callable[..., Any]] = {
    np.add: reductions.sum_,
    np.multiply: reductions.prod,
    np.maximum: reductions.max_,
    np.minimum: reductions.min_,
    np.logical_or: reductions.any_,
    np.logical_and: reductions.all_,
}
_SCANS: dict[np.ufunc, Callable[..., Any]] = {np.add: scans.cumsum, np.multiply: scans.cumprod}
_WITHOUT_OPS = (np.modf, np.frexp, np.vecdot, np.matvec, np.vecmat)


def apply(ufunc: np.ufunc, method: str, /, *args: Any, **kwargs: Any) -> Any:
    """Returns NotImplemented for what only NumPy can do."""
    if method == "__call__" and ufunc is np.matmul:
        return products.matmul(*args, **kwargs)
    is_vecdot = method == "__call__" and ufunc is np.vecdot
    if is_vecdot and len(args) == 2 and kwargs.keys() <= {"axis"}:
        return products.vecdot(*args, **kwargs)
    if method == "__call__" and ufunc is np.divmod and len(args) == 2 and not kwargs:
        return elementwise.call(np.floor_divide, *args), elementwise.call(np.remainder, *args)
    like = leader(args)
    if method == "__call__" and ufunc in _WITHOUT_OPS and like._traced:
        if len(args) > ufunc.nin:
            return NotImplemented
        return library.call(ufunc.__name__, ufunc.nin, *args, **kwargs)
    if ufunc not in BY_UFUNC:
        return NotImplemented
    if method == "__call__" and kwargs.keys() == {"out", "casting"}:
        return _with_casting(ufunc, args, **kwargs)
    if method == "__call__":
        return elementwise.call(ufunc, *args, **kwargs)
    if method == "outer":
        return _outer(ufunc, *args, **kwargs)
    if method == "at" and ufunc is np.add and _adds_exactly(*args, **kwargs):
        a, key, b = args
        indexing.setitem(a, key, b, add=True)
        return None
    if method == "at" and like._traced:
        return _at(ufunc, *args, **kwargs)
    if method == "accumulate" and ufunc in _SCANS and library.is_tensor(like):
        return _accumulate(ufunc, *args, **kwargs)
    if method == "reduce" and ufunc in _REDUCTIONS:
        return _reduce(ufunc, *args, **kwargs)
    if method in ("reduce", "accumulate", "reduceat") and like._traced:
        arity = 2 if method == "reduceat" else 1
        return library.call(f"{ufunc.__name__}.{method}", arity, *args, **kwargs)
    return NotImplemented


def _with_casting(ufunc: np.ufunc, args: Any, out: Any, casting: str) -> Any:
    if casting not in ("same_kind", "unsafe") or len(args) != ufunc.nin:
        return NotImplemented
    result = elementwise.call(ufunc, *args)
    if casting == "unsafe" and result.dtype.kind != "c":  # dropping a part warns
        result = as_array(result, out, out.dtype)
    return elementwise.deliver(result, out)


def _outer(ufunc: np.ufunc, a: Any, b: Any, /, **kwargs: Any) -> Any:
    like = leader(a, b)
    a, b = as_array(a, like), as_array(b, like)
    return elementwise.call(ufunc, shapes.reshape(a, a.shape + (1,) * b.ndim), b, **kwargs)


def _reduce(ufunc: np.ufunc, array: Any, axis: Any = 0, **kwargs: Any) -> Any:
    return _REDUCTIONS[ufunc](array, axis, **kwargs)


def _accumulate(ufunc: np.ufunc, array: Any, axis: Any = 0, **kwargs: Any) -> Any:
    return _SCANS[ufunc](array, axis, **kwargs)


def _adds_exactly(a: Any, key: Any, b: Any, /) -> bool:
    """Whether casting `b` first, as a scatter does, gives the sums that `add.at` gives."""
    return bool(np.result_type(a.dtype, as_array(b, leader(a, key, b)).dtype).kind == a.dtype.kind)


def _at(ufunc: np.ufunc, a: Any, key: Any, /, *operands: Any) -> None:
    library.overwrite(a, library.call(f"{ufunc.__name__}.at", 3, a, key, *operands))
