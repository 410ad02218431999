"""Optimizers that divide the gradient by a measure of its past size."""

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


class Adagrad(Optimizer):
    """Divides by the root of the sum of all squared gradients."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            lr_decay=lr_decay,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            eps=eps,
        )

    def initial_state(self, group: Group) -> dict[str, float]:
        return {"step": 0, "sum": group["initial_accumulator_value"]}

    def factors(self, group: Group, lr: float, step: Any) -> Sequence[Any]:
        return (lr / (1 + (step - 1) * group["lr_decay"]),)

    def descent(
        self, group: Group, lr: float, grad: Tensor, state: State, factors: Sequence[Tensor]
    ) -> Any:
        total = state["sum"]
        total += grad * grad
        return factors[0] * grad / (np.sqrt(total) + group["eps"])


class Adadelta(Optimizer):
    """Scales by the root mean square of past steps over that of past gradients."""

    def __init__(
        self,
        params: Params,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
    ) -> None:
        super().__init__(params, lr=lr, rho=rho, eps=eps, weight_decay=weight_decay)

    def check_settings(self, group: Group) -> None:
        super().check_settings(group)
        check_fraction("rho", group["rho"])

    def initial_state(self, group: Group) -> dict[str, float]:
        return {"square_avg": 0, "acc_delta": 0}

    def descent(
        self, group: Group, lr: float, grad: Tensor, state: State, factors: Sequence[Tensor]
    ) -> Any:
        rho, eps = group["rho"], group["eps"]
        square = average(state["square_avg"], rho, grad * grad)
        delta = np.sqrt((state["acc_delta"] + eps) / (square + eps)) * grad
        average(state["acc_delta"], rho, delta * delta)
        return lr * delta


class RMSprop(Optimizer):
    """Divides by the root mean square of the gradient or, if `centered`, by its deviation."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        eps_inside_sqrt: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            alpha=alpha,
            eps=eps,
            weight_decay=weight_decay,
            momentum=momentum,
            centered=centered,
            eps_inside_sqrt=eps_inside_sqrt,
        )

    def check_settings(self, group: Group) -> None:
        super().check_settings(group)
        check_fraction("alpha", group["alpha"])

    def initial_state(self, group: Group) -> dict[str, float]:
        wanted = {
            "square_avg": True,
            "grad_avg": group["centered"],
            "momentum_buffer": group["momentum"],
        }
        return {name: 0 for name, is_wanted in wanted.items() if is_wanted}

    def descent(
        self, group: Group, lr: float, grad: Tensor, state: State, factors: Sequence[Tensor]
    ) -> Any:
        square, eps = _second_moment(state, group["alpha"], grad), group["eps"]
        step = grad / (np.sqrt(square + eps) if group["eps_inside_sqrt"] else np.sqrt(square) + eps)
        if group["momentum"]:
            step = accumulate(state["momentum_buffer"], group["momentum"], step)
        return lr * step


class RMSpropGraves(Optimizer):
    """Centered RMSprop whose momentum carries past steps at the rates that they had."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-4,
        alpha: float = 0.95,
        momentum: float = 0.9,
        eps: float = 1e-4,
        weight_decay: float = 0,
    ) -> None:
        super().__init__(
            params, lr=lr, alpha=alpha, momentum=momentum, eps=eps, weight_decay=weight_decay
        )

    def check_settings(self, group: Group) -> None:
        super().check_settings(group)
        check_fraction("alpha", group["alpha"])

    def initial_state(self, group: Group) -> dict[str, float]:
        return {"square_avg": 0, "grad_avg": 0, "momentum_buffer": 0}

    def descent(
        self, group: Group, lr: float, grad: Tensor, state: State, factors: Sequence[Tensor]
    ) -> Any:
        deviation = np.sqrt(_second_moment(state, group["alpha"], grad) + group["eps"])
        return accumulate(state["momentum_buffer"], group["momentum"], lr * grad / deviation)


def _second_moment(state: State, alpha: float, grad: Tensor) -> Any:
    """About the mean, if the state keeps one."""
    square = average(state["square_avg"], alpha, grad * grad)
    if "grad_avg" not in state:
        return square
    mean = average(state["grad_avg"], alpha, grad)
    return np.maximum(square - mean * mean, 0)  # a steady gradient can round it below zero


class SMORMS3(Optimizer):
    """RMSprop whose averages have a longer memory, and whose rate is lower, where noise is high."""

    def __init__(
        self, params: Params, lr: float = 1e-3, eps: float = 1e-16, weight_decay: float = 0
    ) -> None:
        super().__init__(params, lr=lr, eps=eps, weight_decay=weight_decay)

    def initial_state(self, group: Group) -> dict[str, float]:
        return {"memory": 1, "grad_avg": 0, "square_avg": 0}

    def descent(
        self, group: Group, lr: float, grad: Tensor, state: State, factors: Sequence[Tensor]
    ) -> Any:
        memory, eps = state["memory"], group["eps"]
        share = 1 / (memory + 1)
        keep = 1 - share
        mean = accumulate(state["grad_avg"], keep, share * grad)
        square = accumulate(state["square_avg"], keep, share * grad * grad)
        signal = mean * mean / (square + eps)
        accumulate(memory, 1 - signal, 1)
        return grad * np.minimum(signal, lr) / (np.sqrt(square) + eps)
