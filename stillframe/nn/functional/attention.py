"""Scaled dot-product attention."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from stillframe.nn.functional.activations import softmax
from stillframe.nn.functional.arrays import check_broadcasts, narrow, positions, widen
from stillframe.nn.functional.noise import dropout


def _masked(scores: Any, mask: Any) -> Any:
    check_broadcasts("a mask", mask, scores.shape)
    if mask.dtype.kind == "b":
        return np.where(mask, scores, -math.inf)
    if mask.dtype.kind != "f":
        raise TypeError(f"a mask must be bool or floating, not {mask.dtype}")
    return scores + mask.astype(scores.dtype, copy=False)


def attention_weights(
    query: Any, key: Any, masks: Sequence[Any], is_causal: bool, scale: float | None = None
) -> Any:
    """(..., L, S), in float32 or wider."""
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    scores = (widen(query) * scale) @ np.swapaxes(widen(key), -1, -2)
    for mask in masks:
        scores = _masked(scores, mask)
    if is_causal:
        rows, columns = scores.shape[-2:]
        scores = _masked(scores, positions(rows, scores)[:, None] >= positions(columns, scores))
    if not masks:
        return softmax(scores)
    # A query that may see no key would get NaN, and pass it to every gradient.
    sees = np.any(scores != -math.inf, -1, keepdims=True)
    return np.where(sees, softmax(np.where(sees, scores, 0)), 0)


def _repeat_heads(x: Any, heads: int) -> Any:
    *batch, own, length, size = x.shape
    if heads % own:
        raise ValueError(f"{heads} query heads cannot share {own} heads of keys or values")
    repeated = np.broadcast_to(np.expand_dims(x, -3), (*batch, own, heads // own, length, size))
    return repeated.reshape((*batch, heads, length, size))


def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """`softmax(query @ key.mT * scale + attn_mask) @ value`.

    A bool mask is True where a query may attend. A query that may attend nowhere gives zeros.
    With `enable_gqa`, each head of keys and values (axis -3) serves several heads of queries.
    """
    if (
        min(query.ndim, key.ndim, value.ndim) < (3 if enable_gqa else 2)
        or query.shape[-1] != key.shape[-1]
        or key.shape[-2] != value.shape[-2]
    ):
        raise ValueError(
            "query, key and value must be (..., L, E), (..., S, E) and (..., S, V), "
            f"not {query.shape}, {key.shape} and {value.shape}"
        )
    key, value = widen(key), widen(value)
    if enable_gqa:
        key, value = _repeat_heads(key, query.shape[-3]), _repeat_heads(value, query.shape[-3])
    masks = [] if attn_mask is None else [attn_mask]
    weights = attention_weights(query, key, masks, is_causal, scale)
    return narrow(dropout(weights, dropout_p) @ value, query)
