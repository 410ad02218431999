"""`einsum`, as diagonals, sums and matrix products."""

import collections
import itertools
import math
import string
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from stillframe.ir.ops import views
from stillframe.ir.ops.reductions import accumulator
from stillframe.ir.sizes import equal, example, product
from stillframe.runtime.functions import copies, elementwise, library, products, reductions
from stillframe.runtime.promotion import as_array, copy_of, leader, result_dtype

_LETTERS = string.ascii_uppercase + string.ascii_lowercase
_Labels = list[str | int]  # the axes under an ellipsis are numbered from the right


class _Term(NamedTuple):
    array: Any
    labels: _Labels

    def sizes(self, labels: _Labels) -> tuple[Any, ...]:
        """Size 1 stands for a label that the term lacks."""
        known = dict(zip(self.labels, self.array.shape))
        return tuple(known.get(label, 1) for label in labels)

    def arranged(self, labels: _Labels) -> Any:
        order = tuple(self.labels.index(label) for label in labels if label in self.labels)
        return views.reshape(views.permute(self.array, to=order), to=self.sizes(labels))

    def summed_to(self, kept: Collection[str | int]) -> "_Term":
        axes = tuple(at for at, label in enumerate(self.labels) if label not in kept)
        array = reductions.sum_(self.array, axes, self.array.dtype) if axes else self.array
        return _Term(array, [label for label in self.labels if label in kept])


@library.composes(np.einsum)
def einsum(*operands: Any, optimize: Any = False, dtype: Any = None) -> Any:
    subscripts, *given = operands if isinstance(operands[0], str) else _spelled(operands)
    like = leader(given)
    arrays = [as_array(each, like) for each in given]
    inputs, output = _parse(subscripts, [each.ndim for each in arrays])
    is_view = len(arrays) == 1 and set(inputs[0]) == set(output)
    if is_view and len(inputs[0]) == len(output):
        order = tuple(map(inputs[0].index, output))
        return views.permute(arrays[0], to=order)._as_result()
    if not library.is_tensor(like) and (is_view or optimize is not False):
        return NotImplemented  # the result is a view, or its layout follows NumPy's own plan
    dtype = result_dtype(like, arrays) if dtype is None else np.dtype(dtype)
    if not all(np.can_cast(kind, dtype) for kind in like._promotable([x.dtype for x in arrays])):
        return NotImplemented
    wide = [as_array(each, like, accumulator(dtype)) for each in arrays]
    terms = [_distinct(*each) for each in zip(wide, inputs)]
    _check_sizes(terms)
    while len(terms) > 1:
        terms = _contract_cheapest(terms, output)
    result = copy_of(terms[0].summed_to(output).arranged(output))
    result = as_array(result, like, dtype)
    if library.is_tensor(like) or result.ndim < 2:
        return result._as_result()
    sketches = [library.stand_in(each, lambda size: min(example(size), 2)) for each in arrays]
    return library.resembling(np.einsum(subscripts, *sketches), result)


def _spelled(operands: Sequence[Any]) -> tuple[Any, ...]:
    """The form in which each array is followed by a list of its axes, as the usual one."""

    def spell(axes: Any) -> str:
        if not all(axis is ... or 0 <= axis < len(_LETTERS) for axis in axes):
            raise ValueError(f"einsum: a subscript must be in [0, {len(_LETTERS)})")
        return "".join("..." if axis is ... else _LETTERS[axis] for axis in axes)

    output = "->" + spell(operands[-1]) if len(operands) % 2 else ""
    return ",".join(map(spell, operands[1::2])) + output, *operands[:-1:2]


def _labels(text: str, hidden: int) -> _Labels:
    before, ellipsis, after = text.partition("...")
    if not set(before + after) <= set(_LETTERS):
        raise ValueError(f"einsum: {text!r} must be letters, with at most one '...'")
    return [*before, *(range(-hidden, 0) if ellipsis else ()), *after]


def _parse(subscripts: str, ranks: list[int]) -> tuple[list[_Labels], _Labels]:
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    texts = left.split(",")
    if len(texts) != len(ranks):
        raise ValueError(f"einsum: {subscripts!r} has {len(texts)} operands, not {len(ranks)}")
    hidden = [rank - len(text.replace("...", "")) for text, rank in zip(texts, ranks)]
    inputs = [_labels(*each) for each in zip(texts, hidden)]
    for text, labels, rank in zip(texts, inputs, ranks):
        if len(labels) != rank:
            raise ValueError(f"einsum: {text!r} does not fit an operand of {rank} dimensions")
    counts = collections.Counter(left)
    if not arrow:
        right = "..." + "".join(letter for letter in _LETTERS if counts[letter] == 1)
    output = _labels(right, max(hidden))
    if max(hidden) and "..." not in right:
        raise ValueError("einsum: the output needs a '...' for the axes that have no subscript")
    if len(set(output)) != len(output) or not set(output) <= set(itertools.chain(*inputs)):
        raise ValueError(f"einsum: each of {right!r} must be in an input, and be named only once")
    return inputs, output


def _distinct(array: Any, labels: _Labels) -> _Term:
    """A label that is repeated selects a diagonal."""
    for (a, first), (b, second) in itertools.combinations(enumerate(labels), 2):
        if first == second:
            if not equal(array.shape[a], array.shape[b]):
                raise ValueError(f"einsum: the axes {first!r} of shape {array.shape} differ")
            rest = [label for at, label in enumerate(labels) if at not in (a, b)]
            return _distinct(copies.take_diagonal(array, 0, a, b), [first, *rest])
    return _Term(array, labels)


def _check_sizes(terms: list[_Term]) -> None:
    sizes: dict[str | int, Any] = {}
    for array, labels in terms:
        for label, size in zip(labels, array.shape):
            if size != 1 and not equal(size, sizes.setdefault(label, size)):
                raise ValueError(f"einsum: {label!r} has the sizes {sizes[label]} and {size}")


def _contract_cheapest(terms: list[_Term], output: _Labels) -> list[_Term]:
    """Replace the two terms whose product takes the least work by that product."""

    def work(pair: tuple[int, int]) -> int:
        labels = list({label for at in pair for label in terms[at].labels})
        return math.prod(map(max, *(map(example, terms[at].sizes(labels)) for at in pair)))

    a, b = min(itertools.combinations(range(len(terms)), 2), key=work)
    others = [term for at, term in enumerate(terms) if at not in (a, b)]
    kept = {*output, *(label for term in others for label in term.labels)}
    return [_contract(terms[a], terms[b], kept), *others]


def _contract(x: _Term, y: _Term, kept: set[str | int]) -> _Term:
    # An axis that only one of the two runs along is summed before the product.
    shared = {
        label
        for label in x.labels
        if label in y.labels and 1 not in x.sizes([label]) + y.sizes([label])
    }
    x, y = x.summed_to(kept | shared), y.summed_to(kept | shared)
    inner = [label for label in x.labels if label not in kept]
    batch = [label for label in x.labels if label in y.labels and label in kept]
    rows = [label for label in x.labels if label not in y.labels]
    columns = [label for label in y.labels if label not in x.labels]
    labels = batch + rows + columns
    if not (inner and rows and columns):  # no element is used twice, so a fused loop is best
        labels = list(dict.fromkeys(max(x.labels, y.labels, key=len) + labels + inner))
        whole = elementwise.call(np.multiply, x.arranged(labels), y.arranged(labels))
        return _Term(whole, labels).summed_to(kept)

    def matrices(term: _Term, down: _Labels, across: _Labels) -> Any:
        shape = (*term.sizes(batch), product(term.sizes(down)), product(term.sizes(across)))
        return views.reshape(term.arranged(batch + down + across), to=shape)

    flat = products.matmul(matrices(x, rows, inner), matrices(y, inner, columns))
    return _Term(views.reshape(flat, to=flat.shape[:-2] + x.sizes(rows) + y.sizes(columns)), labels)
