"""Adam and AMSGrad."""

from typing import Any

import numpy as np

from stillframe.optim.optimizer import Group, Optimizer, Params, State, check_not_negative
from stillframe.runtime.tensor import Tensor


class AdamState(State):
    def __init__(self, param: Tensor, amsgrad: bool) -> None:
        super().__init__(param)
        self.exp_avg, self.exp_avg_sq = self.zeros(), self.zeros()
        self.max_exp_avg_sq = self.zeros() if amsgrad else None


class Adam(Optimizer):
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
        defaults = {
            "lr": lr,
            "betas": tuple(betas),
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
        }
        super().__init__(params, defaults)

    def check_settings(self, group: Group) -> None:
        check_not_negative(group, "lr", "eps", "weight_decay")
        if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
            raise ValueError(f"betas must be two numbers in [0, 1), not {group['betas']}")

    def make_state(self, param: Tensor, group: Group) -> AdamState:
        return AdamState(param, group["amsgrad"])

    def descent(self, grad: Tensor, state: AdamState, group: Group) -> Any:
        (beta1, beta2), decay = group["betas"], group["weight_decay"]
        if decay:
            grad = grad + decay * state.param.astype(grad.dtype, copy=False)
        step, mean, square = state.step, state.exp_avg, state.exp_avg_sq
        step += 1
        mean[...] = beta1 * mean + (1 - beta1) * grad
        square[...] = beta2 * square + (1 - beta2) * grad * grad
        if group["amsgrad"]:
            if state.max_exp_avg_sq is None:  # amsgrad was switched on after construction
                state.max_exp_avg_sq = state.zeros()
            state.max_exp_avg_sq[...] = np.maximum(state.max_exp_avg_sq, square)
            square = state.max_exp_avg_sq
        # The bias corrections need float64, but must not widen the arrays.
        rate = (group["lr"] / (1 - beta1**step)).astype(grad.dtype)
        unbias = (1 / np.sqrt(1 - beta2**step)).astype(grad.dtype)
        return rate * mean / (np.sqrt(square) * unbias + group["eps"])
