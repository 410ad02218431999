"""Multi-head attention."""

from typing import Any

import numpy as np

import stillframe.nn.functional as F
from stillframe.nn import init
from stillframe.nn.functional.arrays import check_shape, narrow, widen
from stillframe.nn.functional.attention import attention_weights
from stillframe.nn.functional.noise import check_probability
from stillframe.nn.layer import Layer
from stillframe.nn.layers.dense import Linear
from stillframe.nn.layers.weights import constant


class MultiheadAttention(Layer):
    """Inputs are (L, N, E), or (N, L, E) with `batch_first`, or (L, E)."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        if min(embed_dim, num_heads) < 1 or embed_dim % num_heads:
            raise ValueError(f"embed_dim {embed_dim} does not divide into {num_heads} heads")
        check_probability(dropout)
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim, self.vdim = (embed_dim if size is None else size for size in (kdim, vdim))
        self.dropout, self.batch_first = dropout, batch_first

        def weight(*shape: int) -> Any:
            return init.xavier_uniform_(constant(shape, 0, device, dtype))

        if self.kdim == self.vdim == embed_dim:
            self.in_proj_weight = weight(3 * embed_dim, embed_dim)
        else:
            self.in_proj_weight = None
            self.q_proj_weight = weight(embed_dim, embed_dim)
            self.k_proj_weight = weight(embed_dim, self.kdim)
            self.v_proj_weight = weight(embed_dim, self.vdim)
        self.in_proj_bias = constant((3 * embed_dim,), 0, device, dtype) if bias else None
        self.out_proj = Linear(embed_dim, embed_dim, bias, device, dtype)
        if self.out_proj.bias is not None:
            init.zeros_(self.out_proj.bias)

    def forward(
        self,
        query: Any,
        key: Any,
        value: Any,
        key_padding_mask: Any = None,
        need_weights: bool = True,
        attn_mask: Any = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Any, Any]:
        """The output, and the attention weights or None.

        A bool mask is True where attention is forbidden, and a floating one is added to the scores.
        `key_padding_mask` is (N, S), and `attn_mask` is (L, S) or (N * num_heads, L, S).
        """
        time = 1 if self.batch_first and query.ndim == 3 else 0
        self._check(query, key, value, time)
        q, k, v = (self._split_heads(x, time) for x in self._project(query, key, value))
        masks = self._masks(key_padding_mask, attn_mask, q.shape[:-3], q.shape[-2], k.shape[-2])
        weights = F.dropout(attention_weights(q, k, masks, is_causal), self.dropout, self.training)
        joined = np.moveaxis(weights @ v, -2, time).reshape(query.shape)
        output = narrow(self.out_proj(joined), query)
        if not need_weights:
            return output, None
        return output, narrow(np.mean(weights, -3) if average_attn_weights else weights, query)

    def _check(self, query: Any, key: Any, value: Any, time: int) -> None:
        if query.ndim not in (2, 3) or key.ndim != query.ndim:
            raise ValueError(
                f"query and key must both have 2 or 3 axes, not {query.shape} and {key.shape}"
            )
        check_shape("query", query, (*query.shape[:-1], self.embed_dim))
        outer = (*query.shape[:time], key.shape[time], *query.shape[time + 1 : -1])
        check_shape("key", key, (*outer, self.kdim))
        check_shape("value", value, (*outer, self.vdim))

    def _project(self, query: Any, key: Any, value: Any) -> Any:
        weight, bias = self.in_proj_weight, self.in_proj_bias
        if weight is None:
            weights = [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight]
        elif query is key and key is value:
            return np.split(F.linear(widen(query), weight, bias), 3, -1)
        else:
            weights = np.split(weight, 3)
        biases: Any = [None] * 3 if bias is None else np.split(bias, 3)
        return [F.linear(widen(x), w, b) for x, w, b in zip((query, key, value), weights, biases)]

    def _split_heads(self, x: Any, time: int) -> Any:
        """To (N, heads, length, head_dim)."""
        return np.moveaxis(x.reshape((*x.shape[:-1], self.num_heads, self.head_dim)), time, -2)

    def _masks(
        self, padding: Any, pairs: Any, batch: tuple[int, ...], queries: int, keys: int
    ) -> list[Any]:
        masks = []
        if padding is not None:
            check_shape("key_padding_mask", padding, (*batch, keys))
            masks.append(padding.reshape((*batch, 1, 1, keys)))
        if pairs is not None and pairs.ndim == 3:
            heads = self.num_heads * (batch[0] if batch else 1)
            check_shape("attn_mask", pairs, (heads, queries, keys))
            masks.append(pairs.reshape((*batch, self.num_heads, queries, keys)))
        elif pairs is not None:
            check_shape("attn_mask", pairs, (queries, keys))
            masks.append(pairs)
        return [~mask if mask.dtype.kind == "b" else mask for mask in masks]
