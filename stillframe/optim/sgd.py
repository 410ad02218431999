"""Optimizers that step along the gradient or its average."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stillframe.optim.optimizer import (
    Group,
    Optimizer,
    Params,
    State,
    accumulate,
    average,
    check_fraction,
)
from stillframe.runtime.tensor import Tensor


class SGD(Optimizer):
    """Gradient descent, with classical or Nesterov momentum if asked for."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
        )

    def check_settings(self, group: Group) -> None:
        super().check_settings(group)
        if group["nesterov"] and (not group["momentum"] or group["dampening"]):
            raise ValueError("nesterov needs a momentum above 0 and no dampening")

    def initial_state(self, group: Group) -> dict[str, float]:
        if not group["momentum"]:
            return {}
        return {"step": 0, "momentum_buffer": 0} if group["dampening"] else {"momentum_buffer": 0}

    def factors(self, group: Group, lr: float, step: Any) -> Sequence[Any]:
        return (1 - group["dampening"] * np.minimum(step - 1, 1),)  # the first gradient is whole

    def descent(
        self, group: Group, lr: float, grad: Tensor, state: State, factors: Sequence[Tensor]
    ) -> Any:
        if state:
            momentum, push = group["momentum"], factors[0] * grad if factors else grad
            buffer = accumulate(state["momentum_buffer"], momentum, push)
            grad = grad + momentum * buffer if group["nesterov"] else buffer
        return lr * grad


class MSVAG(Optimizer):
    """Steps by the mean gradient, shortened where its variance is large."""

    def __init__(
        self, params: Params, lr: float = 0.1, beta: float = 0.9, weight_decay: float = 0
    ) -> None:
        super().__init__(params, lr=lr, beta=beta, weight_decay=weight_decay)

    def check_settings(self, group: Group) -> None:
        super().check_settings(group)
        check_fraction("beta", group["beta"])

    def initial_state(self, group: Group) -> dict[str, float]:
        return {"step": 0, "exp_avg": 0, "exp_avg_sq": 0}

    def factors(self, group: Group, lr: float, step: Any) -> Sequence[Any]:
        beta = group["beta"]
        power = beta**step
        rho = np.minimum((1 - beta) * (1 + power) / ((1 + beta) * (1 - power)), 0.9999)
        return 1 / (1 - power), rho / (1 - rho)

    def descent(
        self, group: Group, lr: float, grad: Tensor, state: State, factors: Sequence[Tensor]
    ) -> Any:
        beta, (unbias, weight) = group["beta"], factors
        mean = unbias * average(state["exp_avg"], beta, grad)
        square = unbias * average(state["exp_avg_sq"], beta, grad * grad)
        signal = mean * mean
        # A variance is below zero only by rounding, which `weight` would magnify.
        total = signal + weight * np.maximum(square - signal, 0)
        return lr * mean * (signal / np.where(total == 0, 1, total))
