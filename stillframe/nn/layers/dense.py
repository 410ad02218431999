"""Linear and Embedding."""

from typing import Any

import stillframe.nn.functional as F
from stillframe.nn import init
from stillframe.nn.functional.dense import padding_row
from stillframe.nn.layer import Layer
from stillframe.nn.layers.weights import constant, uniform


class Linear(Layer):
    """`x @ weight.T + bias`. Both start uniform within 1 / sqrt(in_features) of zero."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        self.in_features, self.out_features = in_features, out_features
        self.weight = uniform((out_features, in_features), in_features, device, dtype)
        self.bias = uniform((out_features,), in_features, device, dtype) if bias else None

    def forward(self, input: Any) -> Any:
        return F.linear(input, self.weight, self.bias)


class Embedding(Layer):
    """A table of vectors that start standard normal. Row `padding_idx` starts and stays zero."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx = None if padding_idx is None else padding_row(padding_idx, num_embeddings)
        self.weight = constant((num_embeddings, embedding_dim), 0, device, dtype)
        init.normal_(self.weight)
        if self.padding_idx is not None:
            init.zeros_(self.weight.detach()[self.padding_idx])

    def forward(self, input: Any) -> Any:
        return F.embedding(input, self.weight, self.padding_idx)
