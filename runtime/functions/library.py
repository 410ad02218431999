"""Pure NumPy functions that stay in a graph as calls into NumPy."""

import functools
import operator
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from stillframe.ir.graph import Node, result
from stillframe.ir.ops.library import Arguments, Operand, library
from stillframe.ir.sizes import Symbolic
from stillframe.ir.types import ArrayType
from stillframe.runtime.array import Array
from stillframe.runtime.modes import grad_mode, open_recording
from stillframe.runtime.promotion import FreeFloat, leader

# By how many leading arguments may be arrays. The types of the results must follow from the types
# of those and the values of the others, never from the data.
_NAMES = {
    0: "eye identity tri linspace logspace geomspace hanning hamming blackman fft.fftfreq"
    " fft.rfftfreq",
    1: "sort argsort partition argpartition argmax argmin cumsum cumprod diff gradient median"
    " percentile quantile ptp trace triu tril tile repeat pad count_nonzero nan_to_num angle"
    " sinc nansum nanprod nanmean nanvar nanstd nanmax nanmin nanmedian nancumsum histogram"
    " column_stack dstack vander diag delete"
    " linalg.inv linalg.pinv linalg.det linalg.slogdet linalg.cholesky linalg.norm linalg.qr"
    " linalg.svd linalg.eigh linalg.eigvalsh linalg.matrix_power linalg.multi_dot"
    " fft.fft fft.ifft fft.rfft fft.irfft fft.fft2 fft.ifft2 fft.rfft2 fft.irfft2 fft.fftn"
    " fft.ifftn fft.fftshift fft.ifftshift",
    2: "cov corrcoef convolve correlate cross kron inner vdot tensordot searchsorted digitize"
    " isin isclose polyval append average trapezoid linalg.solve",
    3: "interp",
    32: "einsum meshgrid",
}


def call(function: str, arity: int, /, *args: Any, **kwargs: Any) -> Any:
    """Add the call to the open trace."""
    like = leader(args)
    arrays: list[Any] = []

    def abstract(value: Any, may_be_array: bool) -> Any:
        if type(value) in (list, tuple):
            return type(value)(abstract(item, may_be_array) for item in value)
        if isinstance(value, Array) and may_be_array:
            arrays.append(value)
            return Operand(len(arrays) - 1)
        if isinstance(value, Array | FreeFloat):
            raise TypeError(f"this argument of np.{function} must be a constant")
        return int(value) if isinstance(value, Symbolic) else value

    arguments = Arguments(
        [abstract(value, position < arity) for position, value in enumerate(args)],
        {name: abstract(value, name == "weights") for name, value in kwargs.items()},
    )
    if kwargs.get("overwrite_input") or not kwargs.get("copy", True):
        raise TypeError(f"np.{function} would overwrite its argument")
    sample = _probe(function, arguments, arrays)
    several = isinstance(sample, tuple | list)
    samples = sample if several else [sample]
    check_constant(function, arrays, samples)
    types = tuple(ArrayType(each.dtype, each.shape) for each in samples)
    values = (array._value() for array in arrays)
    attrs = {"function": function, "arguments": arguments, "type": types if several else types[0]}
    node = Node(library, *values, **attrs)
    open_recording().checks.append(node)
    nodes = [Node(result, node, index=at) for at in range(len(types))] if several else [node]
    outs = [like._new(each) for each in nodes]
    outs = [o._as_result() if isinstance(s, np.generic) else o for o, s in zip(outs, samples)]
    return getattr(sample, "_make", type(sample))(outs) if several else outs[0]


def check_constant(function: str, arrays: Iterable[Any], results: Iterable[Any]) -> None:
    """Refuse to lose a gradient in silence."""
    tracked = grad_mode.get() and any(getattr(each, "requires_grad", False) for each in arrays)
    if tracked and any(each.dtype.kind in "fc" for each in results):
        raise NotImplementedError(f"np.{function} has no gradient; detach() its arguments first")


def _probe(function: str, arguments: Arguments, arrays: list[Any]) -> Any:
    """The type rule: try the call on arrays that no function objects to."""

    def stand_in(array: Any) -> Any:
        shape = tuple(map(int, array.shape))
        if len(shape) < 2:
            return np.ones(shape, array.dtype)
        return np.broadcast_to(np.eye(*shape[-2:], dtype=array.dtype), shape).copy()

    stand_ins = [stand_in(array) for array in arrays]
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        sample = arguments.call(np, function, stand_ins)
    for each in sample if isinstance(sample, tuple | list) else [sample]:
        if not isinstance(each, np.ndarray | np.generic) or each.dtype.kind not in "biufc":
            raise TypeError(f"np.{function} does not return a numeric array here")
        if any(each is given or np.may_share_memory(each, given) for given in stand_ins):
            raise TypeError(f"np.{function} returns a view here")
    return sample


LIBRARY = {
    operator.attrgetter(name)(np): functools.partial(call, name, arity)
    for arity, names in _NAMES.items()
    for name in names.split()
}
