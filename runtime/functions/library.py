"""Pure NumPy functions that stay in a graph as calls into NumPy."""

import contextlib
import functools
import inspect
import itertools
import operator
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from stillframe.ir.graph import Node, result
from stillframe.ir.ops.library import Arguments, Operand, library
from stillframe.ir.ops.views import inverse, permute
from stillframe.ir.sizes import Shape, Size, Symbolic, example, substitute, symbols_in
from stillframe.ir.types import INDEX, ArrayType, same_shape
from stillframe.runtime.array import Array
from stillframe.runtime.functions.table import as_shape, implements, known_integer
from stillframe.runtime.modes import grad_mode, open_recording
from stillframe.runtime.promotion import PYTHON_KINDS, FreeFloat, as_array, copy_of, leader

# By how many leading arguments may be arrays. The types of the results must follow from the types
# of those and the values of the others, never from the data.
_NAMES = {
    0: "eye identity tri hanning hamming blackman fft.fftfreq fft.rfftfreq triu_indices"
    " tril_indices bartlett kaiser",
    1: "sort argsort partition argpartition cumsum cumprod cumulative_sum cumulative_prod"
    " diff median ptp trace linalg.vector_norm linalg.matrix_norm"
    " triu tril tile repeat pad count_nonzero nan_to_num angle sinc nansum nanprod nanmean nanvar"
    " nanstd nanmax nanmin nanmedian nancumsum nanargmax nanargmin unravel_index column_stack"
    " dstack vander diag diagflat resize lexsort unwrap nancumprod i0 isposinf isneginf"
    " isreal iscomplex packbits unpackbits sort_complex ravel_multi_index polyder block"
    " linalg.cond linalg.matrix_rank linalg.svdvals fft.rfftn fft.irfftn fft.hfft fft.ihfft"
    " linalg.inv linalg.pinv linalg.det linalg.slogdet linalg.cholesky linalg.norm linalg.qr"
    " linalg.svd linalg.eigh linalg.eigvalsh linalg.matrix_power linalg.multi_dot"
    " fft.fft fft.ifft fft.rfft fft.irfft fft.fft2 fft.ifft2 fft.rfft2 fft.irfft2 fft.fftn"
    " fft.ifftn fft.fftshift fft.ifftshift",
    2: "cov corrcoef convolve correlate cross kron inner vdot tensordot searchsorted digitize"
    " isin isclose polyval append trapezoid linalg.solve linspace logspace geomspace percentile"
    " quantile nanpercentile nanquantile choose polyadd polysub"
    " linalg.lstsq",  # which has no residuals if the rank is short: the check on types then fails
    3: "interp select ediff1d",
    32: "einsum meshgrid gradient",
}
# The same for keywords, in every function that has them.
_ARRAY_KEYWORDS = frozenset(
    "weights fweights aweights prepend append x y dx q start stop range left right rtol atol"
    " constant_values default values where initial w to_begin to_end".split()
)
# In these an int may change from call to call. It decides extents at most, never whether the
# result is an argument itself, as the exponent of `matrix_power` does.
_SIZED = frozenset(
    "eye identity tri hanning hamming blackman bartlett kaiser fft.fftfreq fft.rfftfreq linspace"
    " logspace geomspace histogram histogram2d partition argpartition fft.fft fft.ifft"
    " fft.rfft fft.irfft".split()
)
# The data decides how long their results are, but none has more elements than the operands.
SETS = "unique", "union1d", "intersect1d", "setdiff1d", "setxor1d"
_FULL_NAMES = {name.rpartition(".")[2]: name for name in " ".join(_NAMES.values()).split()}


class _Call(Arguments):
    """Arguments among which the operands at `floats` are Python numbers, and promote as such."""

    floats: Sequence[int] = ()

    def call(self, xp: Any, function: str, arrays: Sequence[Any]) -> Any:
        if self.floats:
            arrays = [x.item() if at in self.floats else x for at, x in enumerate(arrays)]
        if function in SETS:
            return _padded(xp, super().call(xp, function, arrays), sum(x.size for x in arrays))
        if not function.endswith(".at"):
            return super().call(xp, function, arrays)
        changed = arrays[0].copy()  # a graph's values never change
        super().call(xp, function, [changed, *arrays[1:]])
        return changed


def _padded(xp: Any, found: Any, room: int) -> tuple[Any, ...]:
    """The length of the first result, and then each one flat, with zeros up to a known length."""
    parts = [each.ravel() for each in (found if isinstance(found, tuple) else (found,))]
    filled = (xp.concatenate([x, xp.zeros(room - x.size, x.dtype)]) for x in parts)
    return xp.array(parts[0].size, INDEX), *filled


class _Operands:
    """Takes whatever can change between calls out of a call's arguments."""

    def __init__(self, function: str, arity: int, args: Any, kwargs: dict[str, Any]) -> None:
        self.function, self.like = function, leader(args, list(kwargs.values()))
        self.arrays: list[Any] = []
        self.numbers: list[int] = []  # the positions of Python's numbers among those
        self.examples: dict[int, Any] = {}  # by position, the value to try; it may be a size
        self.arguments = _Call(
            [self._take(value, position < arity) for position, value in enumerate(args)],
            {name: self._take(value, name in _ARRAY_KEYWORDS) for name, value in kwargs.items()},
        )
        self.arguments.floats = self.numbers

    def _take(self, value: Any, is_data: bool) -> Any:
        if type(value) in (list, tuple):
            return type(value)(self._take(item, is_data) for item in value)
        if isinstance(value, FreeFloat):
            seen = open_recording().known.get((value.node, example), 1.0)
            return self._add(self.like._new(value.node), True, seen)
        if isinstance(value, Symbolic):
            if not is_data and self.function not in _SIZED:
                return int(value)
            array = as_array(value, self.like, INDEX)
            return self._add(array, True, example(value) if is_data else value)
        if not isinstance(value, Array):
            return value
        if is_data or (value._as_array() is not value and value.dtype.kind == "f"):
            return self._add(value, type(value) in PYTHON_KINDS)
        size = known_integer(value)
        if size is value:
            raise TypeError(f"this argument of np.{self.function} must be a constant")
        return self._take(size, False) if self.function in _SIZED else value.dtype.type(int(size))

    def _add(self, array: Any, is_python: bool, seen: Any = None) -> Operand:
        position = len(self.arrays)
        self.arrays.append(array)
        if is_python:
            self.numbers.append(position)
        if seen is not None:
            self.examples[position] = seen
        return Operand(position)

    def stand_ins(self, value_of: Callable[[Any], int]) -> list[Any]:
        made = [stand_in(array, value_of) for array in self.arrays]
        for position, seen in self.examples.items():
            made[position][...] = value_of(seen) if isinstance(seen, Symbolic) else seen
        return made

    def node(self, type: Any) -> Node:
        values = (array._value() for array in self.arrays)
        attrs = {"function": self.function, "arguments": self.arguments, "type": type}
        return open_recording().check(Node(library, *values, **attrs))


def call_giving(type: ArrayType, function: str, /, *args: Any, **kwargs: Any) -> Any:
    """A call whose one result has a type that the caller has worked out."""
    operands = _Operands(function, len(args), args, kwargs)
    check_constant(function, operands.arrays, [type])
    return operands.like._new(operands.node(type))


def call(function: str, arity: int, /, *args: Any, **kwargs: Any) -> Any:
    """Add the call to the open trace."""
    out = kwargs.get("out")
    if out is not None:
        kwargs["out"] = None  # still passed, since not every function takes it
    operands = _Operands(function, arity, args, kwargs)
    if _overwrites(function, args, kwargs):
        raise TypeError(f"np.{function} would overwrite its argument")
    sample, returned, shapes = _infer(operands)
    several = isinstance(sample, tuple | list)
    samples = sample if several else [sample]
    check_constant(function, operands.arrays, samples)
    types = tuple(ArrayType(each.dtype, shape) for each, shape in zip(samples, shapes))
    node, like = operands.node(types if several else types[0]), operands.like
    nodes = [Node(result, node, index=at) for at in range(len(types))] if several else [node]
    outs = [
        returned[id(each)] if id(each) in returned else resembling(each, like._new(node))
        for each, node in zip(samples, nodes)
    ]
    if out is not None:
        return overwrite(out, outs[0] if not several else None)
    return getattr(sample, "_make", type(sample))(outs) if several else outs[0]


def _overwrites(function: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    position = 3 if "median" in function else 4 if function.endswith("ntile") else len(args)
    overwrite_input = args[position] if position < len(args) else kwargs.get("overwrite_input")
    copy = args[1] if function == "nan_to_num" and len(args) > 1 else kwargs.get("copy", True)
    return bool(overwrite_input or not copy)


def resembling(sample: Any, array: Any) -> Any:
    """A fresh `array`, as a scalar if `sample` is one, else in the memory order of `sample`."""
    if isinstance(sample, np.generic):
        return array._as_result()
    if sample.flags.c_contiguous or is_tensor(array):
        return array  # a Tensor's results are always row-major
    order = _axis_order(sample.strides)
    return permute(copy_of(permute(array, to=order)), to=inverse(order))


def _axis_order(strides: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(strides)), key=lambda axis: -abs(strides[axis])))


def overwrite(out: Any, value: Any) -> Any:
    """`out=`, where no cast is involved. With one, NumPy would also compute in another dtype."""
    fits = isinstance(out, Array) and isinstance(value, Array) and out.dtype == value.dtype
    if not fits or not same_shape(out.shape, value.shape):
        raise ValueError("out must be an array with the dtype and the shape of the result")
    out._write(out._adopt(value))
    return out


def is_tensor(value: Any) -> bool:
    return hasattr(value, "requires_grad")


def is_tracked(value: Any) -> bool:
    """Whether what is computed from it now will need a gradient."""
    return grad_mode.get() and getattr(value, "requires_grad", False)


def check_constant(function: str, arrays: Iterable[Any], results: Iterable[Any]) -> None:
    """Refuse to lose a gradient in silence."""
    if any(map(is_tracked, arrays)) and any(each.dtype.kind in "fc" for each in results):
        name = _FULL_NAMES.get(function, function)
        raise NotImplementedError(f"np.{name} has no gradient; detach() its arguments first")


_SIZE_RULES: list[Callable[[Size], Size]] = [lambda n: n, lambda n: n // 2, lambda n: 2 * n]


class _Trial(NamedTuple):
    sample: Any
    returned: dict[int, Any]
    shapes: list[Shape]


def _infer(operands: _Operands) -> _Trial:
    """`_probe`, and the shape of each result.

    Free sizes are tried at several values, and each extent must then be one of the operands', or
    half or twice that, plus a constant. That is a guess, which the call checks each time it runs.
    """
    sizes = [size for array in operands.arrays for size in array.shape]
    sizes += [seen for seen in operands.examples.values() if isinstance(seen, Symbolic)]
    extents: list[Size] = [0, *dict.fromkeys(sizes)]
    symbols = sorted(set(symbols_in(tuple(extents))))

    def trial(value_of: Callable[[Any], int]) -> _Trial:
        sample, returned = _probe(operands, value_of)
        results = sample if isinstance(sample, tuple | list) else [sample]
        return _Trial(sample, returned, [each.shape for each in results])

    def values(shift: int) -> Callable[[Any], int]:
        moved = {each: each.example + shift * (at + 1) for at, each in enumerate(symbols)}
        return lambda size: substitute(size, moved)

    def extent(*found: int) -> Size:
        for rule, size in itertools.product(_SIZE_RULES, extents):
            offsets = {n - rule(values(shift)(size)) for n, shift in zip(found, shifts)}
            if len(offsets) == 1:
                return rule(size) + int(offsets.pop())
        raise ValueError("the size of the result follows no simple rule")

    shifts = (0, 1, 3, 6)
    if symbols:
        with contextlib.suppress(ValueError, IndexError):
            trials = [trial(values(shift)) for shift in shifts]
            shapes = zip(*(each.shapes for each in trials))
            return trials[0]._replace(shapes=[as_shape([*map(extent, *each)]) for each in shapes])
    return trial(int)


def stand_in(array: Any, value_of: Callable[[Any], int]) -> Any:
    """A real array with the dtype and the memory order of a traced one."""
    shape = tuple(map(value_of, array.shape))
    if len(shape) < 2:
        return np.ones(shape, array.dtype)
    order = _axis_order([example(stride) for stride in array._strides()])
    made = np.empty([shape[axis] for axis in order], array.dtype).transpose(inverse(order))
    made[...] = np.eye(*shape[-2:], dtype=array.dtype)
    return made


def _probe(operands: _Operands, value_of: Callable[[Any], int]) -> tuple[Any, dict[int, Any]]:
    """The type rule: try the call on arrays that no function objects to.

    Also gives, by the id of a result, each argument that the call hands back as it is.
    """
    function, arrays, stand_ins = operands.function, operands.arrays, operands.stand_ins(value_of)
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        sample = operands.arguments.call(np, function, stand_ins)
    returned = {}
    for each in sample if isinstance(sample, tuple | list) else [sample]:
        if not isinstance(each, np.ndarray | np.generic) or each.dtype.kind not in "biufc":
            raise TypeError(f"np.{function} does not return a numeric array here")
        for given, array in zip(stand_ins, arrays):
            if each is given and each.ndim and not is_tensor(leader(arrays)):
                returned[id(each)] = array
            elif each is given or np.may_share_memory(each, given):
                raise TypeError(f"np.{function} returns a view here")
    return sample, returned


def _histogram(a: Any, bins: Any = 10, *args: Any, **kwargs: Any) -> Any:
    if isinstance(bins, str):
        raise TypeError("the number of bins depends on the data")
    has_edges = isinstance(bins, list | tuple) or (isinstance(bins, Array) and bins.ndim > 0)
    return call("histogram", 2 if has_edges else 1, a, bins, *args, **kwargs)


def _average(a: Any, axis: Any = None, weights: Any = None, **kwargs: Any) -> Any:
    return call("average", 1, a, axis, weights=weights, **kwargs)


def _insert(arr: Any, obj: Any, values: Any, axis: Any = None) -> Any:
    return call("insert", 1 + _is_one_position(obj), arr, obj, axis=axis, values=values)


def _delete(arr: Any, obj: Any, axis: Any = None) -> Any:
    return call("delete", 1 + _is_one_position(obj), arr, obj, axis)


def _is_one_position(obj: Any) -> bool:
    """Which position it is then has no bearing on the shape."""
    is_integer = isinstance(obj, Array) and obj.dtype.kind in "iu" and not obj.ndim
    return is_integer or isinstance(obj, Symbolic)


LIBRARY: dict[Any, Callable[..., Any]] = {
    operator.attrgetter(name)(np): functools.partial(call, name, arity)
    for arity, names in _NAMES.items()
    for name in names.split()
} | {np.histogram: _histogram, np.average: _average, np.insert: _insert, np.delete: _delete}


def by_numpy(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Have NumPy compute it, now or when the graph runs. The result has no gradient."""
    like: Any = leader(args, list(kwargs.values()))
    if not like._traced:
        return like._through_numpy(function, function.__name__, args, kwargs)
    if function not in LIBRARY:
        raise TypeError(f"np.{function.__name__} has no form for these arguments")
    return LIBRARY[function](*args, **kwargs)


def composes(original: Any, plain: bool = True) -> Callable[[Any], Callable[..., Any]]:
    """As `implements`, for a function that covers only part of NumPy's and leaves it the rest.

    That is any argument that it does not name, and any call for which it returns NotImplemented.
    Unless `plain`, it is plain arrays too: they need no gradient, and would run no faster.
    """

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(function)

        def covers(args: Any, kwargs: dict[str, Any]) -> bool:
            try:
                signature.bind(*args, **kwargs)
            except TypeError:
                return False
            return plain or is_tensor(leader(args, list(kwargs.values())))

        @implements(original)
        @functools.wraps(function)
        def general(*args: Any, **kwargs: Any) -> Any:
            found = function(*args, **kwargs) if covers(args, kwargs) else NotImplemented
            return by_numpy(original, *args, **kwargs) if found is NotImplemented else found

        return general

    return register
