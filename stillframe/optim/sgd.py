"""Stochastic gradient descent."""

from typing import Any

import numpy as np

from stillframe.optim.optimizer import Group, Optimizer, Params, State, check_not_negative
from stillframe.runtime.tensor import Tensor


class SGDState(State):
    def __init__(self, param: Tensor, momentum: bool) -> None:
        super().__init__(param)
        self.momentum_buffer = self.zeros() if momentum else None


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
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
        }
        super().__init__(params, defaults)

    def check_settings(self, group: Group) -> None:
        check_not_negative(group, "lr", "momentum", "weight_decay")
        if group["nesterov"] and (not group["momentum"] or group["dampening"]):
            raise ValueError("nesterov needs a momentum above 0 and no dampening")

    def make_state(self, param: Tensor, group: Group) -> SGDState:
        return SGDState(param, bool(group["momentum"]))

    def descent(self, grad: Tensor, state: SGDState, group: Group) -> Any:
        momentum, decay = group["momentum"], group["weight_decay"]
        if decay:
            grad = grad + decay * state.param.astype(grad.dtype, copy=False)
        if momentum:
            if state.momentum_buffer is None:  # momentum was switched on after construction
                state.momentum_buffer = state.zeros()
            buffer, step, dampening = state.momentum_buffer, state.step, group["dampening"]
            # The first gradient is not dampened.
            push = np.where(step == 0, grad, (1 - dampening) * grad) if dampening else grad
            step += 1
            buffer[...] = momentum * buffer + push
            grad = grad + momentum * buffer if group["nesterov"] else buffer
        return group["lr"] * grad
