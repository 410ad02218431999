"""Adam and its variants."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stillframe.optim.optimizer import (
    Group,
    Optimizer,
    Params,
    State,
    average,
    check_fraction,
)
from stillframe.runtime.tensor import Tensor


class _Moments(Optimizer):
    """Keeps moving averages of the gradient and of its square."""

    def check_settings(self, group: Group) -> None:
        super().check_settings(group)
        if len(group["betas"]) != 2:
            raise ValueError(f"betas must be two numbers, not {group['betas']}")
        for beta in group["betas"]:
            check_fraction("each of betas", beta)

    def initial_state(self, group: Group) -> dict[str, float]:
        peak = {"max_exp_avg_sq": 0} if group["amsgrad"] else {}
        return {"step": 0, "exp_avg": 0, "exp_avg_sq": 0, **peak}

    def corrected(self, group: Group, lr: float, step: Any) -> tuple[Any, Any]:
        """The rate with both bias corrections in it, and the root of the second correction."""
        beta1, beta2 = group["betas"]
        root = np.sqrt(1 - beta2**step)
        return lr * root / (1 - beta1**step), root

    def moments(self, group: Group, grad: Tensor, state: State) -> tuple[Any, Any]:
        """The mean and the root mean square, both still biased."""
        beta1, beta2 = group["betas"]
        square = average(state["exp_avg_sq"], beta2, grad * grad)
        if group["amsgrad"]:
            peak: Any = state["max_exp_avg_sq"]
            square = np.maximum(peak, square, out=peak)
        return average(state["exp_avg"], beta1, grad), np.sqrt(square)


class Adam(_Moments):
    """Steps by the mean gradient over its root mean square. `weight_decay` joins the gradient."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
    ) -> None:
        super().__init__(
            params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad
        )

    def factors(self, group: Group, lr: float, step: Any) -> Sequence[Any]:
        rate, root = self.corrected(group, lr, step)
        return rate, group["eps"] * root

    def descent(
        self, group: Group, lr: float, grad: Tensor, state: State, factors: Sequence[Tensor]
    ) -> Any:
        (mean, spread), (rate, eps) = self.moments(group, grad, state), factors
        return rate * mean / (spread + eps)


class AdamW(Adam):
    """Adam whose `weight_decay` shrinks the parameter, and stays out of the averages."""

    decouples_decay = True

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad)


class AdaBound(_Moments):
    """Adam with each element's rate between bounds that close in on `final_lr`."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        final_lr: float = 0.1,
        gamma: float = 1e-3,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            final_lr=final_lr,
            gamma=gamma,
        )

    def check_settings(self, group: Group) -> None:
        super().check_settings(group)
        if not group["gamma"]:
            raise ValueError("gamma must be above 0")

    def factors(self, group: Group, lr: float, step: Any) -> Sequence[Any]:
        final, progress = group["final_lr"], group["gamma"] * step
        low, high = final * (1 - 1 / (progress + 1)), final * (1 + 1 / progress)
        return self.corrected(group, lr, step)[0], low, high

    def descent(
        self, group: Group, lr: float, grad: Tensor, state: State, factors: Sequence[Tensor]
    ) -> Any:
        (mean, spread), (rate, low, high) = self.moments(group, grad, state), factors
        return mean * np.clip(rate / (spread + group["eps"]), low, high)
