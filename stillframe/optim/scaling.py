"""Loss scaling, which keeps small float16 gradients from rounding to zero."""

import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from stillframe.runtime.factories import full
from stillframe.runtime.tensor import Tensor

LARGEST = 65504.0  # float16's


class LossScaler:
    """What changes is in Tensors, so that a compiled step decides everything in its graph."""

    def __init__(self, interval: int, fixed: float | None, device: str | None) -> None:
        if not interval >= 1:
            raise ValueError(f"interval must be at least 1, not {interval}")
        if fixed is not None and not 0 < fixed < math.inf:
            raise ValueError(f"scale must be finite and above 0, not {fixed}")
        self.interval, self.fixed = interval, fixed
        self.scale = full((), 1 if fixed is None else fixed, np.float64, device=device)
        self.growth = full((), 2, np.float64, device=device)

    def backward(self, loss: Tensor) -> Any:
        """Returns the scale as it was applied, rounded to the dtype of `loss`."""
        if self.fixed is not None and self.fixed > LARGEST and loss.itemsize < 4:
            raise ValueError(f"a scale of {self.fixed} overflows a float16 loss on every step")
        scale = self.scale.astype(loss.dtype)
        loss.backward(scale.reshape(loss.shape) if loss.size == 1 else None)
        return scale

    def unscale(self, grads: list[Any], scale: Any) -> Any:
        """Divide in place and choose the next scale. Returns whether every gradient is finite."""
        finite = full((), True, device=self.scale.device)
        for grad in grads:
            grad /= scale.astype(grad.dtype)
            finite = finite & np.isfinite(grad).all()
        if self.fixed is None:
            self.scale[...] = np.clip(self.scale * np.where(finite, self.growth, 0.5), 1, LARGEST)
            self.growth[...] = np.where(finite, self.growth, 2 ** (1 / self.interval))
        return finite

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    @classmethod
    def restored(cls, state: Mapping[str, Any], device: str | None) -> Self:
        scaler = cls(state["interval"], state["fixed"], device)
        scaler.scale[...], scaler.growth[...] = float(state["scale"]), float(state["growth"])
        return scaler
