"""The base class of models."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

from stillframe.autograd import no_grad
from stillframe.nn.parameter import Parameter
from stillframe.runtime import devices
from stillframe.runtime.factories import to_tensor
from stillframe.runtime.tensor import Tensor


class UnmatchedKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class Layer:
    """Define `forward`, and keep Parameters and other Layers in attributes.

    They are also found inside lists, tuples and dicts. Nothing is registered and attribute access
    has no hooks, so a compiled `forward` has only its own reads to guard.
    """

    training = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define forward()")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    # Finding what is inside

    def _members(self) -> Iterator[tuple[str, Layer | Parameter]]:
        return members_of(vars(self).items())

    def _walk(
        self, prefix: str = "", ancestors: tuple[Layer, ...] = ()
    ) -> Iterator[tuple[str, Layer | Parameter]]:
        """Everything below this layer, under each of its names. Own parameters come first."""
        ancestors, members = (*ancestors, self), list(self._members())
        for name, member in members:
            if not isinstance(member, Layer):
                yield prefix + name, member
        for name, member in members:
            if isinstance(member, Layer) and not any(member is each for each in ancestors):
                yield prefix + name, member
                yield from member._walk(f"{prefix}{name}.", ancestors)

    def _parameters_by_key(self) -> dict[str, Parameter]:
        return {name: member for name, member in self._walk() if isinstance(member, Parameter)}

    def named_parameters(self) -> Iterator[tuple[str, Parameter]]:
        """Each parameter of this layer and of those inside it, once, with its first name."""
        return _distinct(self._parameters_by_key().items())

    def parameters(self) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters())

    def named_children(self) -> Iterator[tuple[str, Layer]]:
        """The layers directly inside this one."""
        return _distinct(pair for pair in self._members() if isinstance(pair[1], Layer))

    def children(self) -> Iterator[Layer]:
        return (child for _, child in self.named_children())

    # State

    def state_dict(self) -> dict[str, Tensor]:
        """The parameters by name, detached. They share memory with the model."""
        return {name: value.detach() for name, value in self._parameters_by_key().items()}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> UnmatchedKeys:
        """Copy Tensors or arrays into the parameters. After an error, none has changed."""
        own = self._parameters_by_key()
        missing = [name for name in own if name not in state_dict]
        unexpected = [name for name in state_dict if name not in own]
        problems = []
        if strict:
            problems += [f"{name} is missing" for name in missing]
            problems += [f"{name} is not a parameter" for name in unexpected]
        # Copies, since the values may be this model's own memory under other names.
        copies = []
        for name, parameter in own.items():
            if name not in state_dict:
                continue
            try:
                value = to_tensor(state_dict[name], parameter.dtype, parameter.device)
            except (TypeError, ValueError) as error:
                problems.append(f"{name} is not an array of numbers: {error}")
                continue
            if value.shape != parameter.shape:
                problems.append(f"{name} has shape {value.shape}, but needs {parameter.shape}")
            copies.append((parameter, value))
        if problems:
            raise ValueError("\n  ".join([f"cannot load into {type(self).__name__}:", *problems]))
        with no_grad():
            for parameter, value in copies:
                parameter[...] = value
        return UnmatchedKeys(missing, unexpected)

    def train(self, mode: bool = True) -> Self:
        """Set `training` on this layer and on all inside it."""
        self.training = mode
        for _, member in self._walk():
            if isinstance(member, Layer):
                member.training = mode
        return self

    def eval(self) -> Self:
        return self.train(False)

    def zero_grad(self) -> None:
        for parameter in self.parameters():
            parameter.grad = None

    def to(self, device: str) -> Self:
        """Move the parameters in place. Optimizer state does not follow: make optimizers after."""
        target = devices.parse(device)
        for parameter in self.parameters():
            parameter._move(target)
        return self

    # Printing

    def extra_repr(self) -> str:
        """The settings that `repr` shows."""
        return ""

    def _describe(self, ancestors: tuple[Layer, ...]) -> str:
        if any(self is each for each in ancestors):
            return "..."
        lines = [
            f"({name}): {member._describe((*ancestors, self))}"
            for name, member in self._members()
            if isinstance(member, Layer)
        ]
        body = self.extra_repr()
        if lines:
            body = "\n" + textwrap.indent("\n".join(filter(None, [body, *lines])), "  ") + "\n"
        return f"{type(self).__name__}({body})"

    def __repr__(self) -> str:
        return self._describe(())


def members_of(
    items: Iterable[tuple[Any, Any]], prefix: str = "", inside: tuple[object, ...] = ()
) -> Iterator[tuple[str, Layer | Parameter]]:
    """The Layers and Parameters among named values, and in the containers among them."""
    for name, value in items:
        if isinstance(value, (Layer, Parameter)):
            yield f"{prefix}{name}", value
        elif isinstance(value, (list, tuple, dict)) and not any(value is each for each in inside):
            nested = value.items() if isinstance(value, dict) else enumerate(value)
            yield from members_of(nested, f"{prefix}{name}.", (*inside, value))


def _distinct(named: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    seen = set()
    for name, member in named:
        if id(member) not in seen:
            seen.add(id(member))
            yield name, member
