"""Affine maps and tables of vectors."""

from typing import Any

import numpy as np

from stillframe.nn.functional.arrays import checked_indices, detached, narrow, widen
from stillframe.runtime.tensor import Tensor


def linear(input: Any, weight: Any, bias: Any = None) -> Any:
    """`input @ weight.T + bias`, where `weight` is (out_features, in_features)."""
    if input.shape[-1:] != weight.shape[-1:]:
        raise ValueError(
            f"input of shape {input.shape} does not fit weight of shape {weight.shape}"
        )
    product = widen(input) @ widen(weight).T
    return narrow(product if bias is None else product + widen(bias), input)


def embedding(input: Any, weight: Any, padding_idx: int | None = None) -> Any:
    """The rows of `weight` that `input` names. Row `padding_idx` gets no gradient.

    An index that is negative or too large raises IndexError.
    """
    if weight.ndim != 2:
        raise ValueError(f"weight must be a matrix, but has shape {weight.shape}")
    count = weight.shape[0]
    indices = checked_indices(input, count, "indices")
    # Only the gradient sums, and widening reads the whole table.
    table = widen(weight) if isinstance(weight, Tensor) and weight.requires_grad else weight
    rows = np.take(table, indices, 0)
    if padding_idx is not None:
        is_padding = indices == padding_row(padding_idx, count)
        rows = np.where(np.expand_dims(is_padding, -1), detached(rows), rows)
    return narrow(rows, weight)


def padding_row(padding_idx: int, count: int) -> int:
    if not -count <= padding_idx < count:
        raise ValueError(f"padding_idx {padding_idx} is outside a table of {count} rows")
    return padding_idx % count
