"""LSTM and GRU, as cells and over whole sequences.

A state is a tuple, (h, c) or (h,). A step takes the input already multiplied by its weights, so
that a sequence needs one product for all of its inputs.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

import stillframe.nn.functional as F
from stillframe.nn.functional.arrays import check_shape, filled, narrow, widen
from stillframe.nn.functional.noise import check_probability
from stillframe.nn.layer import Layer
from stillframe.nn.layers.weights import uniform
from stillframe.runtime.devices import CPU
from stillframe.runtime.differentiation import is_differentiating
from stillframe.tracer.library import compiled_if

State: TypeAlias = tuple[Any, ...]
_Step: TypeAlias = Callable[[Any, Any, State], State]
_SHORT = 12  # steps


def _lstm_step(from_input: Any, from_hidden: Any, state: State) -> State:
    enter, forget, candidate, leave = np.split(from_input + from_hidden, 4, -1)
    c = F.sigmoid(forget) * state[1] + F.sigmoid(enter) * np.tanh(candidate)
    return F.sigmoid(leave) * np.tanh(c), c


def _gru_step(from_input: Any, from_hidden: Any, state: State) -> State:
    x_reset, x_keep, x_new = np.split(from_input, 3, -1)
    h_reset, h_keep, h_new = np.split(from_hidden, 3, -1)
    new = np.tanh(x_new + F.sigmoid(x_reset + h_reset) * h_new)
    return (new + F.sigmoid(x_keep + h_keep) * (state[0] - new),)


class _Kind(NamedTuple):
    step: _Step
    gates: int
    parts: tuple[str, ...]  # of the state


_LSTM, _GRU = _Kind(_lstm_step, 4, ("h", "c")), _Kind(_gru_step, 3, ("h",))


class _Recurrent(Layer):
    _kind: _Kind

    def __init__(self, input_size: int, hidden_size: int, bias: bool) -> None:
        if hidden_size < 1:
            raise ValueError(f"hidden_size must be positive, not {hidden_size}")
        self.input_size, self.hidden_size, self.bias = input_size, hidden_size, bias

    def _add_weights(self, suffix: str, inputs: int, device: str | None, dtype: Any) -> None:
        hidden, rows = self.hidden_size, self._kind.gates * self.hidden_size
        for name, columns in (("weight_ih", inputs), ("weight_hh", hidden)):
            setattr(self, name + suffix, uniform((rows, columns), hidden, device, dtype))
        for name in ("bias_ih", "bias_hh"):
            bias = uniform((rows,), hidden, device, dtype) if self.bias else None
            setattr(self, name + suffix, bias)

    def _weights(self, suffix: str) -> tuple[Any, Any]:
        bias = widen(getattr(self, "bias_" + suffix)) if self.bias else None
        return widen(getattr(self, "weight_" + suffix)), bias

    def _check(self, input: Any, rank: int) -> None:
        if input.ndim not in (rank, rank + 1) or input.shape[-1] != self.input_size:
            raise ValueError(
                f"{type(self).__name__} takes {rank} or {rank + 1} axes with "
                f"{self.input_size} features on the last, not shape {input.shape}"
            )

    def _start(self, hx: Any, shape: tuple[int, ...], like: Any) -> State:
        parts = self._kind.parts
        if hx is None:
            return tuple(filled(shape, 0, like) for _ in parts)
        if len(parts) > 1 and not (isinstance(hx, tuple | list) and len(hx) == len(parts)):
            raise TypeError("the state of an LSTM is a pair (h, c)")
        state = hx if len(parts) > 1 else (hx,)
        for name, part in zip(parts, state):
            check_shape(f"the state {name}", part, shape)
        return tuple(widen(part) for part in state)


def _public(state: State, like: Any) -> Any:
    return tuple(narrow(part, like) for part in state) if len(state) > 1 else narrow(state[0], like)


class _Cell(_Recurrent):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        self._add_weights("", input_size, device, dtype)

    def forward(self, input: Any, hx: Any = None) -> Any:
        self._check(input, 1)
        gates = F.linear(widen(input), *self._weights("ih"))
        state = self._start(hx, (*input.shape[:-1], self.hidden_size), gates)
        state = self._kind.step(gates, F.linear(state[0], *self._weights("hh")), state)
        return _public(state, input)


def _suffix(layer: int, backwards: int) -> str:
    return f"_l{layer}_reverse" if backwards else f"_l{layer}"


def _is_worth_compiling(gates: Any) -> bool:
    # Inside `grad` a second derivative may follow, which compiled code does not have.
    return len(gates) > _SHORT and gates.device == CPU and not is_differentiating()


@compiled_if(_is_worth_compiling)
def _scan(
    gates: Any, state: State, weights: Any, step: _Step, backwards: bool
) -> tuple[Any, State]:
    if not gates._traced and len(gates) > _SHORT:
        # Eagerly, the gradient of each step's read and write is as large as the whole array.
        halves = np.array_split(gates, 2)
        for at in (1, 0) if backwards else (0, 1):
            halves[at], state = _scan(halves[at], state, weights, step, backwards)
        return np.concatenate(halves), state
    output = filled((len(gates), *state[0].shape), 0, gates)
    for t in range(len(gates) - 1, -1, -1) if backwards else range(len(gates)):
        state = step(gates[t], F.linear(state[0], *weights), state)
        output[t] = state[0]
    return output, state


class _Stack(_Recurrent):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        if num_layers < 1:
            raise ValueError(f"num_layers must be positive, not {num_layers}")
        check_probability(dropout)
        self.num_layers, self.batch_first = num_layers, batch_first
        self.dropout, self.bidirectional = dropout, bidirectional
        for layer in range(num_layers):
            inputs = hidden_size * (1 + bidirectional) if layer else input_size
            for backwards in range(1 + bidirectional):
                self._add_weights(_suffix(layer, backwards), inputs, device, dtype)

    def forward(self, input: Any, hx: Any = None) -> tuple[Any, Any]:
        """The last layer's output at every step, and every layer's final state."""
        self._check(input, 2)
        swaps, directions = self.batch_first and input.ndim == 3, 1 + self.bidirectional
        x = widen(np.swapaxes(input, 0, 1) if swaps else input)
        if len(x) == 0:
            raise ValueError(f"the sequence is empty: the input has shape {input.shape}")
        shape = (self.num_layers * directions, *x.shape[1:-1], self.hidden_size)
        start, finals = self._start(hx, shape, x), []
        for layer in range(self.num_layers):
            x, outputs = F.dropout(x, self.dropout, self.training and layer > 0), []
            for backwards in range(directions):
                state = tuple(part[layer * directions + backwards] for part in start)
                suffix = _suffix(layer, backwards)
                gates = F.linear(x, *self._weights("ih" + suffix))
                weights = self._weights("hh" + suffix)
                output, state = _scan(gates, state, weights, self._kind.step, bool(backwards))
                outputs.append(output)
                finals.append(state)
            x = np.concatenate(outputs, -1) if self.bidirectional else outputs[0]
        final = tuple(np.stack(parts) for parts in zip(*finals))
        return narrow(np.swapaxes(x, 0, 1) if swaps else x, input), _public(final, input)


class LSTMCell(_Cell):
    """Takes (N, input_size) and (h, c), and gives the next (h, c)."""

    _kind = _LSTM


class GRUCell(_Cell):
    """Takes (N, input_size) and h, and gives the next h."""

    _kind = _GRU


class LSTM(_Stack):
    """Takes (L, N, input_size), or (N, L, input_size) with `batch_first`, and (h, c)."""

    _kind = _LSTM


class GRU(_Stack):
    """Takes (L, N, input_size), or (N, L, input_size) with `batch_first`, and h."""

    _kind = _GRU
