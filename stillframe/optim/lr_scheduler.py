"""Learning-rate schedules. Names and arguments are PyTorch's.

A rate is a formula of the epoch with no branch in it. A branch would be a guard where `step` is
traced, and each phase of the schedule would be translated anew.
"""

import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from stillframe.optim.optimizer import Optimizer


class LRScheduler:
    """Sets the "lr" of each group from its "initial_lr" and the number of calls to `step`."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer, optimizer.schedule = optimizer, self
        self._go_to(0)

    def rate(self, base: float, epoch: int) -> float:
        """The rate at `epoch`, for a group that began with `base`."""
        raise NotImplementedError(f"{type(self).__name__} does not define rate()")

    def step(self) -> None:
        if self.optimizer.schedule is not self:
            raise RuntimeError(
                "a newer schedule sets this optimizer's rates; join the two with SequentialLR"
            )
        self._go_to(self.last_epoch + 1)

    def _go_to(self, epoch: int) -> None:
        self.last_epoch = epoch
        for group in self.optimizer.param_groups:
            if "initial_lr" not in group:
                group["initial_lr"] = float(group["lr"])
            # A NumPy number is a graph input from the start; a float only once it has changed.
            group["lr"] = np.float64(self.rate(group["initial_lr"], epoch))

    def get_last_lr(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        """How far the schedule has come. Its shape is in the arguments that it was made with."""
        groups = self.optimizer.param_groups
        bases = [float(group["initial_lr" if "initial_lr" in group else "lr"]) for group in groups]
        return {"last_epoch": self.last_epoch, "base_lrs": bases}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        groups, failure = self.optimizer.param_groups, f"cannot load into {type(self).__name__}"
        try:
            epoch = operator.index(state_dict["last_epoch"])
            bases = [float(base) for base in state_dict["base_lrs"]]
        except KeyError as error:
            raise ValueError(f"{failure}: {error} is missing") from None
        if len(bases) != len(groups):
            raise ValueError(f"{failure}: there are {len(bases)} rates for {len(groups)} groups")
        for group, base in zip(groups, bases):
            group["initial_lr"] = base
        self._go_to(epoch)


class StepLR(LRScheduler):
    """Multiplies the rate by `gamma` every `step_size` epochs."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1) -> None:
        self.step_size, self.gamma = _positive("step_size", step_size), float(gamma)
        super().__init__(optimizer)

    def rate(self, base: float, epoch: int) -> float:
        return base * self.gamma ** (epoch // self.step_size)


class MultiStepLR(LRScheduler):
    """Multiplies the rate by `gamma` at each of the `milestones`."""

    def __init__(self, optimizer: Optimizer, milestones: Sequence[int], gamma: float = 0.1) -> None:
        self.milestones, self.gamma = tuple(milestones), float(gamma)
        super().__init__(optimizer)

    def rate(self, base: float, epoch: int) -> float:
        return base * self.gamma ** sum(_has_reached(epoch, each) for each in self.milestones)


class CosineAnnealingLR(LRScheduler):
    """Follows half a cosine down to `eta_min` at epoch `T_max`, and rises again after it."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0) -> None:
        self.T_max, self.eta_min = _positive("T_max", T_max), eta_min
        super().__init__(optimizer)

    def rate(self, base: float, epoch: int) -> float:
        height = (1 + math.cos(math.pi * epoch / self.T_max)) / 2
        return self.eta_min + (base - self.eta_min) * height


class LinearLR(LRScheduler):
    """Warm-up: a factor that goes from `start_factor` to `end_factor`, and then stays."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
    ) -> None:
        if not (start_factor >= 0 and end_factor >= 0):
            raise ValueError(f"factors must be at least 0, not {start_factor} and {end_factor}")
        self.start_factor, self.end_factor = start_factor, end_factor
        self.total_iters = _positive("total_iters", total_iters)
        super().__init__(optimizer)

    def rate(self, base: float, epoch: int) -> float:
        left = _excess(self.total_iters, epoch) / self.total_iters
        return base * (self.end_factor + (self.start_factor - self.end_factor) * left)


class LambdaLR(LRScheduler):
    """Multiplies the initial rate by `lr_lambda(epoch)`."""

    def __init__(self, optimizer: Optimizer, lr_lambda: Callable[[int], float]) -> None:
        self.lr_lambda = lr_lambda
        super().__init__(optimizer)

    def rate(self, base: float, epoch: int) -> float:
        return base * self.lr_lambda(epoch)


class SequentialLR(LRScheduler):
    """Changes to the next of `schedulers` at each milestone. Each counts its epochs from 0."""

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int]
    ) -> None:
        if len(milestones) != len(schedulers) - 1:
            raise ValueError(
                f"{len(schedulers)} schedules need {len(schedulers) - 1} milestones, "
                f"not {len(milestones)}"
            )
        if any(a > b for a, b in itertools.pairwise((0, *milestones))):
            raise ValueError(f"milestones must rise from 0, and {milestones} do not")
        if any(each.optimizer is not optimizer for each in schedulers):
            raise ValueError("all the schedules must belong to this optimizer")
        self.schedulers, self.milestones = tuple(schedulers), tuple(milestones)
        super().__init__(optimizer)

    def rate(self, base: float, epoch: int) -> float:
        rate, start = 0.0, 0
        for at, schedule in enumerate(self.schedulers):
            end = self.milestones[at] if at < len(self.milestones) else epoch + 1
            is_current = _has_reached(epoch, start) * (1 - _has_reached(epoch, end))
            rate += is_current * schedule.rate(base, is_current * (epoch - start))
            start = end
        return rate


def _excess(a: int, b: int) -> int:
    """`max(a - b, 0)`."""
    return (a - b + abs(a - b)) // 2


def _has_reached(epoch: int, milestone: int) -> int:
    """`int(epoch >= milestone)`."""
    return _excess(epoch + 1, milestone) - _excess(epoch, milestone)


def _positive(name: str, value: int) -> int:
    if not value > 0:
        raise ValueError(f"{name} must be above 0, not {value}")
    return value
