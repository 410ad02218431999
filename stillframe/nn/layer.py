"""The base class of models."""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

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

    They are also found inside lists, tuples and dicts. Attribute access has no hooks, so a
    compiled `forward` has only its own reads to guard.
    """

    training = True
    _buffers: Mapping[str, bool] = {}  # whether each is in `state_dict`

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

    def named_parameters(self) -> Iterator[tuple[str, Parameter]]:
        """Each parameter of this layer and of those inside it, once, with its first name."""
        return _distinct(pair for pair in self._walk() if isinstance(pair[1], Parameter))

    def parameters(self) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters())

    def named_children(self) -> Iterator[tuple[str, Layer]]:
        """The layers directly inside this one."""
        return _distinct(pair for pair in self._members() if isinstance(pair[1], Layer))

    def children(self) -> Iterator[Layer]:
        return (child for _, child in self.named_children())

    def _layers_by_prefix(self) -> list[tuple[str, Layer]]:
        inside = [(f"{name}.", each) for name, each in self._walk() if isinstance(each, Layer)]
        return [("", self), *inside]

    def named_layers(self) -> Iterator[tuple[str, Layer]]:
        """This layer, whose name is empty, and each layer inside it, once."""
        return _distinct((prefix[:-1], layer) for prefix, layer in self._layers_by_prefix())

    def apply(self, function: Callable[[Layer], object]) -> Self:
        """Call `function` on each layer, the inner ones first."""
        for _, layer in sorted(self.named_layers(), key=lambda pair: -_depth(pair[0])):
            function(layer)
        return self

    # State

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Set an attribute that is state but is not learned. It follows `to`, and is saved."""
        if isinstance(tensor, Parameter) or not (tensor is None or isinstance(tensor, Tensor)):
            raise TypeError(f"a buffer is a plain Tensor or None, not {type(tensor).__name__}")
        self._buffers = {**self._buffers, name: persistent}
        setattr(self, name, tensor)

    def _own_buffers(self) -> dict[str, Tensor]:
        found = {name: getattr(self, name, None) for name in self._buffers}
        return {name: value for name, value in found.items() if value is not None}

    def named_buffers(self) -> Iterator[tuple[str, Tensor]]:
        return _distinct(
            (prefix + name, buffer)
            for prefix, layer in self._layers_by_prefix()
            for name, buffer in layer._own_buffers().items()
        )

    def buffers(self) -> Iterator[Tensor]:
        return (buffer for _, buffer in self.named_buffers())

    def _state(self) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {}
        for prefix, layer in self._layers_by_prefix():
            state |= {prefix + n: x for n, x in layer._members() if isinstance(x, Parameter)}
            state |= {prefix + n: x for n, x in layer._own_buffers().items() if layer._buffers[n]}
        return state

    def state_dict(self) -> dict[str, Tensor]:
        """The parameters and buffers by name, detached. They share memory with the model."""
        return {name: value.detach() for name, value in self._state().items()}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> UnmatchedKeys:
        """Copy Tensors or arrays into the model. After an error, nothing has changed."""
        if not isinstance(state_dict, Mapping):
            raise TypeError(
                "load_state_dict() takes a dict, such as load(path) or model.state_dict(), "
                f"not a {type(state_dict).__name__}"
            )
        own = self._state()
        missing = [name for name in own if name not in state_dict]
        unexpected = [name for name in state_dict if name not in own]
        problems = []
        if strict:
            problems += [f"{name} is missing" for name in missing]
            problems += [f"{name} is not a parameter or a buffer" for name in unexpected]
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
        for _, layer in self._layers_by_prefix():
            layer.training = mode
            if mode is type(layer).training:  # as when new, so that the first translations serve
                del layer.training
        return self

    def eval(self) -> Self:
        return self.train(False)

    def zero_grad(self) -> None:
        for parameter in self.parameters():
            parameter.grad = None

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze the floating parameters, or thaw them."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad and parameter.dtype.kind == "f"
        return self

    def to(self, device: Any = None, dtype: Any = None) -> Self:
        """Move the state to a device, and cast what is floating. Either argument may come alone.

        Parameters keep their identity. Optimizer state does not follow: make optimizers after.
        """
        if dtype is None and isinstance(device, type | np.dtype):
            device, dtype = None, device
        if dtype is not None and np.dtype(dtype).kind != "f":
            raise TypeError(f"a layer can be cast only to a floating dtype, not {np.dtype(dtype)}")
        target = None if device is None else devices.parse(device)

        def convert(tensor: Tensor) -> Tensor:
            moved = tensor.to(target or tensor.device)
            keeps_dtype = dtype is None or tensor.dtype.kind != "f"
            return moved if keeps_dtype else moved.astype(dtype, copy=False)

        with no_grad():
            for parameter in self.parameters():
                parameter._convert(convert)
            for _, layer in self.named_layers():
                for name, buffer in layer._own_buffers().items():
                    setattr(layer, name, convert(buffer))
        return self

    # Printing

    def extra_repr(self) -> str:
        """The settings that `repr` shows: by default, the constructor's arguments that are kept."""
        own = vars(self)
        kept = {name: own[name] for name in inspect.signature(type(self)).parameters if name in own}
        if "bias" in kept and not isinstance(kept["bias"], bool):
            kept["bias"] = kept["bias"] is not None
        return ", ".join(f"{name}={value!r}" for name, value in kept.items() if _is_setting(value))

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


def _is_setting(value: Any) -> bool:
    items = value if isinstance(value, tuple | list) else [value]
    return all(isinstance(item, int | float | str) for item in items)


def _depth(name: str) -> int:
    return name.count(".") + bool(name)
