"""What all optimizers share: parameter groups, state, and the loop over them.

`step` is traced like user code. State is therefore made up front and updated in place, and step
counts are Tensors: every step takes the same path and reads the same Python values.
"""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from stillframe.autograd import no_grad
from stillframe.runtime.factories import zeros
from stillframe.runtime.tensor import Tensor

Group: TypeAlias = dict[str, Any]
Params: TypeAlias = Iterable[Tensor] | Iterable[Mapping[str, Any]]


class State:
    """A parameter, and what an optimizer remembers about it."""

    def __init__(self, param: Tensor) -> None:
        self.param = param
        self.step = zeros((), np.float64, device=param.device)

    def zeros(self) -> Tensor:
        """A buffer shaped like the parameter, in at least float32."""
        param = self.param
        return zeros(param.shape, np.promote_types(param.dtype, np.float32), device=param.device)


class Optimizer:
    """`params` holds Tensors, or dicts with "params" and the settings that differ for them.

    Each becomes a dict in `param_groups`, whose settings (such as "lr") may change between steps.
    """

    def __init__(self, params: Params, defaults: Mapping[str, Any]) -> None:
        self.defaults = dict(defaults)
        self.param_groups: list[Group] = []
        if isinstance(params, Tensor | set | frozenset) or not isinstance(params, Iterable):
            raise TypeError(
                "an optimizer takes Tensors in a fixed order, such as model.parameters(), "
                f"not a {type(params).__name__}"
            )
        items: list[Any] = list(params)
        if not items:
            raise ValueError("the optimizer got no parameters")
        for group in items if isinstance(items[0], Mapping) else [{"params": items}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        given = param_group["params"]
        params = (given,) if isinstance(given, Tensor) else tuple(given)
        seen = {id(param) for group in self.param_groups for param in group["params"]}
        for param in params:
            if not isinstance(param, Tensor):
                raise TypeError(f"only Tensors can be optimized, not {type(param).__name__}")
            if param.grad_fn is not None:
                raise ValueError("only leaves can be optimized; this tensor was computed")
            if id(param) in seen:
                raise ValueError("a parameter appears twice, and would be updated twice")
            seen.add(id(param))
        group = {**self.defaults, **param_group, "params": params}
        self.check_settings(group)
        group["state"] = tuple(self.make_state(param, group) for param in params)
        self.param_groups.append(group)

    def zero_grad(self) -> None:
        for group in self.param_groups:
            for state in group["state"]:
                state.param.grad = None

    def step(self) -> None:
        """Update each parameter that has a gradient."""
        with no_grad():
            for group in self.param_groups:
                for state in group["state"]:
                    param = state.param
                    grad = param.grad
                    if grad is not None:
                        wide = grad.astype(np.float32) if grad.itemsize < 4 else grad
                        param -= self.descent(wide, state, group)

    # What a subclass supplies

    def check_settings(self, group: Group) -> None:
        """Raise ValueError for settings that make no sense."""

    def make_state(self, param: Tensor, group: Group) -> State:
        return State(param)

    def descent(self, grad: Tensor, state: Any, group: Group) -> Any:
        """Advance `state` in place, and return what to subtract from its parameter."""
        raise NotImplementedError(f"{type(self).__name__} does not define descent()")


def check_not_negative(group: Group, *names: str) -> None:
    for name in names:
        if not group[name] >= 0:
            raise ValueError(f"{name} must be at least 0, not {group[name]}")
