"""The parameters that layers start with."""

import math
from typing import Any

from stillframe.nn import init
from stillframe.nn.parameter import Parameter
from stillframe.runtime.factories import full


def constant(shape: tuple[int, ...], value: float, device: str | None, dtype: Any) -> Parameter:
    if min(shape, default=0) < 0:
        raise ValueError(f"a parameter of shape {shape} is asked for, but a size is negative")
    return Parameter(full(shape, float(value), dtype, device=device))


def uniform(shape: tuple[int, ...], fan: int, device: str | None, dtype: Any) -> Parameter:
    """Within 1 / sqrt(fan) of zero."""
    parameter, bound = constant(shape, 0, device, dtype), 1 / math.sqrt(fan) if fan > 0 else 0.0
    init.uniform_(parameter, -bound, bound)
    return parameter
