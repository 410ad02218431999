"""Dropout, which is active only in training mode."""

from typing import Any

import stillframe.nn.functional as F
from stillframe.nn.functional.noise import check_probability
from stillframe.nn.layer import Layer


class _Dropout(Layer):
    def __init__(self, p: float = 0.5) -> None:
        check_probability(p)
        self.p = p


class Dropout(_Dropout):
    def forward(self, input: Any) -> Any:
        return F.dropout(input, self.p, self.training)


class Dropout2d(_Dropout):
    def forward(self, input: Any) -> Any:
        return F.dropout2d(input, self.p, self.training)
