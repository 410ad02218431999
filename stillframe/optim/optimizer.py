"""What all optimizers share: parameter groups, state, and the loop over them.

`step` is traced like user code. State is therefore made up front and updated in place, and step
counts are Tensors: every step takes the same path and reads the same Python values. A group keeps
its counts in one vector, so that bias corrections cost one graph input and a few ops for all of it.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from stillframe.autograd import no_grad
from stillframe.optim.clipping import clip_norm, clip_values, widened
from stillframe.optim.scaling import LossScaler
from stillframe.runtime.factories import full, to_tensor, zeros
from stillframe.runtime.tensor import Tensor
from stillframe.tracer.library import compiled_if
from stillframe.tracer.markers import capture_control_flow

_LARGE = 1 << 16  # elements, from which fusing the update of one parameter soon pays

Group: TypeAlias = dict[str, Any]
Params: TypeAlias = Iterable[Tensor] | Iterable[Mapping[str, Any]]
State: TypeAlias = dict[str, Tensor]
Gradients: TypeAlias = list[list[Any]]  # for each group and parameter, a Tensor or None


class Optimizer:
    """`params` holds Tensors, or dicts with "params" and the settings that differ for them.

    Each becomes a dict in `param_groups`, whose settings (such as "lr") may change between steps.
    """

    def __init__(self, params: Params, **defaults: Any) -> None:
        self.defaults = defaults
        self.param_groups: list[Group] = []
        self.schedule: object = None  # the one that sets the rates
        self._scaler: LossScaler | None = None
        items = _in_order(params)
        if not items:
            raise ValueError("the optimizer got no parameters")
        for group in items if isinstance(items[0], Mapping) else [{"params": items}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        if "params" not in param_group:
            raise ValueError(f'a group needs the key "params", but has only {list(param_group)}')
        given = param_group["params"]
        params = (given,) if isinstance(given, Tensor) else tuple(_in_order(given))
        seen = {id(param) for group in self.param_groups for param in group["params"]}
        for param in params:
            if not isinstance(param, Tensor):
                raise TypeError(f"only Tensors can be optimized, not {type(param).__name__}")
            if param.grad_fn is not None:
                raise ValueError("only leaves can be optimized; this tensor was computed")
            if id(param) in seen:
                raise ValueError("a parameter appears twice, and would be updated twice")
            seen.add(id(param))
        group = {**self.defaults, **param_group, "params": params, "state": {}}
        self.check_settings(group)
        self._state_of(group)
        self.param_groups.append(group)

    def _state_of(self, group: Group) -> dict[str, Any]:
        """By name, an entry for each parameter. A setting that changed may need new ones."""
        params, kept, state = group["params"], group["state"], {}
        for name, start in self.initial_state(group).items():
            if name not in kept and name == "step":
                device = params[0].device if params else None
                kept[name] = zeros(len(params), np.float64, device=device)
            elif name not in kept:
                kept[name] = tuple(
                    full(p.shape, start, np.promote_types(p.dtype, np.float32), device=p.device)
                    for p in params
                )
            state[name] = kept[name]
        return state

    # Stepping

    def zero_grad(self) -> None:
        for group in self.param_groups:
            for param in group["params"]:
                param.grad = None

    def step(self) -> None:
        """Update each parameter that has a gradient."""
        if self._scaler is not None:
            raise RuntimeError(
                "loss scaling is on, and backward() did not scale these gradients; "
                "call minimize(loss) in place of zero_grad(), backward() and step()"
            )
        with no_grad():
            self._update(self._gradients())

    def minimize(
        self,
        loss: Tensor,
        *,
        max_norm: float | None = None,
        clip_value: float | None = None,
        after_backward: Callable[[list[Tensor]], object] | None = None,
    ) -> None:
        """Clear the gradients, compute those of `loss`, clip them if asked to, and step.

        `after_backward`, such as `distributed.average_gradients`, is called with the parameters
        while their gradients are still scaled, so that all ranks skip the same steps.
        """
        scaler = self._scaler
        self.zero_grad()
        if scaler is None:
            loss.backward()
        else:
            scale = scaler.backward(loss)
        if after_backward is not None:
            after_backward([param for group in self.param_groups for param in group["params"]])
        with no_grad():
            # In float32, since the gradients that scaling rescues are too small for float16.
            gradients = self._gradients()
            present = [grad for grads in gradients for grad in grads if grad is not None]
            finite = True if scaler is None else scaler.unscale(present, scale)
            if clip_value is not None:
                clip_values(present, clip_value)
            if max_norm is not None:
                clip_norm(present, max_norm)
            for group, grads in zip(self.param_groups, gradients):
                self._state_of(group)  # which cannot be made in one arm of a branch
                for param, grad in zip(group["params"], grads):
                    if grad is not param.grad:
                        param.grad[...] = grad
            self._update_if(finite, gradients)

    def _gradients(self) -> Gradients:
        return [
            [None if param.grad is None else widened(param.grad) for param in group["params"]]
            for group in self.param_groups
        ]

    @capture_control_flow
    def _update_if(self, condition: Any, gradients: Gradients) -> None:
        if condition:
            self._update(gradients)

    def _is_worth_compiling(self) -> bool:
        return any(
            grad is not None and (grad._is_native_gradient or grad._data.size >= _LARGE)
            for group in self.param_groups
            for grad in [param._grad for param in group["params"]]
        )

    @compiled_if(_is_worth_compiling, per_instance=True)
    def _update(self, gradients: Gradients) -> None:
        for group, grads in zip(self.param_groups, gradients):
            active = [at for at, grad in enumerate(grads) if grad is not None]
            if active:
                self._update_group(group, grads, active)

    def _update_group(self, group: Group, grads: list[Any], active: list[int]) -> None:
        params, columns = group["params"], self._state_of(group)
        # A NumPy number, which schedules give, would widen the arithmetic to float64.
        lr, decay = float(group["lr"]), group["weight_decay"]
        steps = columns.pop("step", None)
        exact: Sequence[Any] = ()
        if steps is not None:
            following = steps + 1
            exact = self.factors(group, lr, following)
            is_all = len(active) == len(grads)
            steps[...] = following if is_all else steps + [grad is not None for grad in grads]
        rounded: dict[int, list[Any]] = {}  # by the size of the dtype
        for at in active:
            param, grad = params[at], grads[at]
            if grad.itemsize not in rounded:
                rounded[grad.itemsize] = [each.astype(grad.dtype) for each in exact]
            factors = [each[at] for each in rounded[grad.itemsize]]
            state = {name: column[at] for name, column in columns.items()}
            if decay and not self.decouples_decay:
                grad = grad + decay * widened(param)
            descent = self.descent(group, lr, grad, state, factors)
            if decay and self.decouples_decay:
                descent = descent + lr * decay * widened(param)
            param -= descent

    # Loss scaling

    def loss_scaling(self, interval: int = 1000, scale: float | None = None) -> None:
        """Have `minimize` scale the loss: by `scale`, or else by as much as does not overflow."""
        self._scaler = LossScaler(interval, scale, self._device())

    @property
    def loss_scale(self) -> float:
        """What the next `minimize` multiplies the loss by."""
        return 1.0 if self._scaler is None else float(self._scaler.scale.item())

    def _device(self) -> str | None:
        return next((p.device for group in self.param_groups for p in group["params"]), None)

    # Saving

    def state_dict(self) -> dict[str, Any]:
        """The settings and the state, in PyTorch's layout. The Tensors share their memory."""
        state: dict[int, State] = {}
        groups = []
        for group in self.param_groups:
            numbers = list(range(len(state), len(state) + len(group["params"])))
            state.update(zip(numbers, self._rows(group)))
            settings = {name: value for name, value in group.items() if name != "state"}
            groups.append({**settings, "params": numbers})
        scaling = {} if self._scaler is None else {"loss_scaling": self._scaler.state_dict()}
        return {"state": state, "param_groups": groups, **scaling}

    def _rows(self, group: Group) -> list[State]:
        """For each parameter, views of its state. An index alone would copy a count."""
        columns = self._state_of(group).items()
        return [
            {name: (own[at, ...] if name == "step" else own[at]).detach() for name, own in columns}
            for at in range(len(group["params"]))
        ]

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take the settings and copy the state. After an error, nothing has changed."""
        scaler = self._scaler
        try:
            groups = self._restored_groups(state_dict)
            if "loss_scaling" in state_dict:
                scaler = LossScaler.restored(state_dict["loss_scaling"], self._device())
        except (KeyError, TypeError, ValueError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise ValueError(f"cannot load into {type(self).__name__}: {cause}") from None
        self._scaler = scaler
        for group, restored in zip(self.param_groups, groups):
            group.update(restored)

    def _restored_groups(self, state_dict: Mapping[str, Any]) -> list[Group]:
        saved_groups, groups, problems = state_dict["param_groups"], [], []
        saved, own = (
            [len(group["params"]) for group in each] for each in (saved_groups, self.param_groups)
        )
        if saved != own:
            raise ValueError(f"the saved groups have {saved} parameters, and these have {own}")
        for old, settings in zip(self.param_groups, saved_groups):
            required = {name: settings[name] for name in self.defaults}
            group = {**required, **settings, "params": old["params"], "state": {}}
            self.check_settings(group)
            for number, row in zip(settings["params"], self._rows(group)):
                given = state_dict["state"].get(number, {})
                problems += _fill(row, given, f"state.{number}")
            groups.append(group)
        if problems:
            raise ValueError("\n  ".join(["the state does not fit", *problems]))
        return groups

    # What a subclass supplies

    decouples_decay = False  # whether "weight_decay" shrinks the parameter, or joins its gradient

    def check_settings(self, group: Group) -> None:
        """Raise ValueError for settings that make no sense."""
        for name in self.defaults:
            if isinstance(group[name], int | float | np.number) and not group[name] >= 0:
                raise ValueError(f"{name} must be at least 0, not {group[name]}")

    def initial_state(self, group: Group) -> dict[str, float]:
        """The buffers of a parameter and what fills them. "step" asks for a count instead."""
        return {}

    def factors(self, group: Group, lr: float, step: Any) -> Sequence[Any]:
        """What depends on the count of steps, this one included. All are vectors in float64."""
        return ()

    def descent(
        self, group: Group, lr: float, grad: Tensor, state: State, factors: Sequence[Tensor]
    ) -> Any:
        """Advance `state` in place, and return what to subtract from its parameter."""
        raise NotImplementedError(f"{type(self).__name__} does not define descent()")


def accumulate(buffer: Any, keep: Any, addend: Any) -> Any:
    """`buffer = keep * buffer + addend`, in place."""
    return np.add(keep * buffer, addend, out=buffer)


def average(buffer: Any, keep: Any, value: Any) -> Any:
    """Move the moving average in `buffer` towards `value`."""
    return accumulate(buffer, keep, (1 - keep) * value)


def check_fraction(name: str, value: float) -> None:
    if not 0 <= value < 1:
        raise ValueError(f"{name} must be in [0, 1), not {value}")


def _in_order(params: Any) -> list[Any]:
    if isinstance(params, Tensor | set | frozenset) or not isinstance(params, Iterable):
        raise TypeError(
            "an optimizer takes Tensors in a fixed order, such as model.parameters(), "
            f"not a {type(params).__name__}"
        )
    return list(params)


def _fill(row: State, given: Mapping[str, Any], label: str) -> list[str]:
    """Copy what fits into `row`, and describe the rest."""
    problems = [f"{label}.{name} is unexpected" for name in given if name not in row]
    for name, target in row.items():
        if name not in given:
            problems.append(f"{label}.{name} is missing")
            continue
        value = to_tensor(given[name], target.dtype, target.device)
        if value.shape == target.shape:
            target[...] = value
        else:
            problems.append(f"{label}.{name} has shape {value.shape}, but needs {target.shape}")
    return problems
