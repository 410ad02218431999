"""Checking a function of Tensors, and its gradient, against a NumPy reference."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from stillframe.autograd import grad, no_grad, recompute
from stillframe.compiling import to_static
from stillframe.runtime import devices
from stillframe.runtime.backends import BACKENDS
from stillframe.runtime.factories import to_tensor
from stillframe.runtime.tensor import Tensor
from stillframe.testing.comparison import assert_same, scale_of, tolerance_of

_Function = Callable[..., Any]
_STEP = 1e-6  # of central differences, which are taken in float64
_DIFFERENCE_TOLERANCE = 1e-6


def function_tester(
    fn: _Function,
    reference: _Function,
    inputs: Sequence[Any],
    *,
    ref_grad: _Function | None = None,
    requires_grad: Sequence[bool] | None = None,
    second_order: bool = False,
    half: bool = True,
    backends: Sequence[str] = BACKENDS,
    device: str | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    seed: int = 0,
) -> None:
    """Assert that `fn` on Tensors computes what `reference` does on arrays, however it is run.

    Each array among `inputs` becomes a Tensor with the same strides. `requires_grad` says which
    of them are differentiated: by default, the floating ones. `ref_grad(*inputs, *output_grads)`
    gives a gradient for each input, and replaces finite differences. `rtol` and `atol` replace the
    tolerances of the comparisons with `reference` and `ref_grad`.
    """
    if not isinstance(inputs, list | tuple) or any(isinstance(x, Tensor) for x in inputs):
        raise TypeError("inputs is a list of NumPy arrays and constants; each run makes Tensors")
    inputs = [np.asarray(x) if isinstance(x, np.generic) else x for x in inputs]
    flags = list(map(_is_float, inputs)) if requires_grad is None else requires_grad
    if len(flags) != len(inputs):
        raise ValueError(f"requires_grad has {len(flags)} entries for {len(inputs)} inputs")
    wanted = [at for at, flag in enumerate(flags) if flag]
    subject = _Subject(fn, inputs, wanted, devices.parse(device), np.random.default_rng(seed))
    close = functools.partial(_assert_close, rtol=rtol, atol=atol)
    exact = _converted(inputs, np.float64)
    eager = subject.run()
    close(eager.outputs, _as_list(reference(*_converted(exact, np.float64))), "output")
    if ref_grad is None:
        expected = [_differences(reference, exact, at, subject.weights) for at in wanted]
    else:
        given = _as_list(ref_grad(*exact, *subject.weights))
        expected = [given[at] for at in wanted]
    floor = _DIFFERENCE_TOLERANCE if ref_grad is None else 0
    close(subject.dense(eager), expected, "gradient", floor=floor)
    _check_tape(subject, eager)
    _check_compiled(subject, eager, backends)
    if half and any(map(_is_float, inputs)):
        _check_half(subject, backends)
    if second_order and wanted:
        _check_second_order(subject, backends)


class _Run(NamedTuple):
    outputs: list[Tensor]
    grads: list[Tensor | None]  # of every input

    def assert_close(self, expected: "_Run", when: str, **tolerances: float) -> None:
        _assert_close(self.outputs, expected.outputs, f"{when}, output", **tolerances)
        _assert_close(self.grads, expected.grads, f"{when}, gradient", **tolerances)


class _Subject:
    """The function under test. Each run gets new Tensors, and the same gradients to pass back."""

    def __init__(
        self, fn: _Function, inputs: list[Any], wanted: list[int], device: str, rng: Any
    ) -> None:
        self.fn, self.inputs, self.wanted, self.device, self.rng = fn, inputs, wanted, device, rng
        with no_grad():
            outputs = _as_list(fn(*self.tensors()))
        for at, out in enumerate(outputs):
            if not isinstance(out, Tensor):
                raise AssertionError(f"output {at} is a {type(out).__name__}, not a Tensor")
        self.weights = [self.noise(out.shape) for out in outputs]

    def noise(self, shape: Any) -> Any:
        """Random numbers that every floating dtype holds exactly."""
        return np.array(self.rng.uniform(-1, 1, shape), np.float16).astype(np.float64)

    def tensors(self, inputs: Any = None, wanted: list[int] | None = None) -> list[Any]:
        made = _converted(self.inputs if inputs is None else inputs)
        made = [Tensor(x).to(self.device) if isinstance(x, np.ndarray) else x for x in made]
        for at in self.wanted if wanted is None else wanted:
            made[at].requires_grad = True
        return made

    def placed(self, arrays: list[Any]) -> list[Tensor]:
        return [to_tensor(each, device=self.device) for each in arrays]

    def run(self, tensors: list[Any] | None = None, backend: str | None = None) -> _Run:
        tensors = self.tensors() if tensors is None else tensors
        outputs = _on(backend, _step)(self.fn, tensors, self.placed(self.weights))
        return _Run(outputs, [getattr(each, "grad", None) for each in tensors])

    def dense(self, run: _Run) -> list[Any]:
        """The gradients that are wanted, with zeros for those that never arrived."""
        found = [(run.grads[at], self.inputs[at]) for at in self.wanted]
        return [np.zeros_like(x) if each is None else each for each, x in found]


def _on(backend: str | None, function: _Function) -> _Function:
    return function if backend is None else to_static(function, backend, full_graph=True)


def _weighted(outputs: list[Any], weights: list[Any]) -> Any:
    """One number, whose gradient for each floating output is its weight."""
    total = 0
    for out, weight in zip(outputs, weights):
        if out.dtype.kind == "f":
            total = total + (out * weight).sum()
    return total


def _step(fn: _Function, tensors: list[Any], weights: list[Tensor]) -> list[Tensor]:
    outputs = _as_list(fn(*tensors))
    total = _weighted(outputs, weights)
    if isinstance(total, Tensor) and total.requires_grad:
        total.backward()
    return [out.detach() for out in outputs]


def _check_tape(subject: _Subject, eager: _Run) -> None:
    tensors = subject.tensors()
    before = [subject.noise(tensors[at].shape) for at in subject.wanted]
    for at, each in zip(subject.wanted, before):
        tensors[at].grad = to_tensor(each, tensors[at].dtype, subject.device)
    expected = [a + _numpy(b) for a, b in zip(before, subject.dense(eager))]
    _assert_close(subject.dense(subject.run(tensors)), expected, "accumulated gradient")

    for left_out in subject.wanted:
        others = [at for at in subject.wanted if at != left_out]
        found = subject.run(subject.tensors(wanted=others)).grads
        expected = [each if at in others else None for at, each in enumerate(eager.grads)]
        _assert_close(found, expected, f"when input {left_out} wants none, gradient")

    with recompute():
        again = subject.run()
    again.assert_close(eager, "under recompute", rtol=0, atol=0)


def _check_compiled(
    subject: _Subject, eager: _Run, backends: Sequence[str], inputs: Any = None
) -> None:
    for backend in backends:
        compiled = subject.run(subject.tensors(inputs), backend)
        assert_same(compiled.outputs, eager.outputs, f"with the {backend} back end, outputs")
        assert_same(compiled.grads, eager.grads, f"with the {backend} back end, gradients")


def _check_half(subject: _Subject, backends: Sequence[str]) -> None:
    rounded = _converted(subject.inputs, np.float16)
    half = subject.run(subject.tensors(rounded))
    single = subject.run(subject.tensors(_converted(rounded, np.float32)))
    half.assert_close(single, "in float16", floor=tolerance_of(np.dtype(np.float16)))
    _check_compiled(subject, half, backends, rounded)


def _check_second_order(subject: _Subject, backends: Sequence[str]) -> None:
    """The Hessian times a random direction is how the gradient changes along it."""
    exact, wanted = _converted(subject.inputs, np.float64), subject.wanted
    direction = [subject.noise(exact[at].shape) for at in wanted]

    def gradients_at(step: float) -> list[Any]:
        moved = _converted(exact)
        for at, each in zip(wanted, direction):
            moved[at] = np.asarray(exact[at] + step * each)
        return list(map(_numpy, subject.dense(subject.run(subject.tensors(moved)))))

    def curvature(backend: str | None) -> Any:
        arguments = subject.tensors(exact, []), *map(subject.placed, (subject.weights, direction))
        return _on(backend, _curvature)(subject.fn, wanted, *arguments)

    eager = curvature(None)
    expected = [(a - b) / (2 * _STEP) for a, b in zip(gradients_at(_STEP), gradients_at(-_STEP))]
    _assert_close(eager, expected, "second derivative", floor=_DIFFERENCE_TOLERANCE)
    for backend in backends:
        assert_same(curvature(backend), eager, f"with the {backend} back end, second derivatives")


def _curvature(fn: _Function, wanted: list[int], tensors: Any, weights: Any, direction: Any) -> Any:
    def slope(*args: Any) -> Any:
        first = grad(lambda *each: _weighted(_as_list(fn(*each)), weights), wanted)(*args)
        return _weighted(first, direction)

    return grad(slope, wanted)(*tensors)


def _differences(reference: _Function, inputs: list[Any], at: int, weights: list[Any]) -> Any:
    def value(index: Any, step: float) -> Any:
        moved = _converted(inputs)
        moved[at] = inputs[at].copy()  # whose elements, if broadcast, shared their memory
        moved[at][index] += step
        return _weighted([np.asarray(out) for out in _as_list(reference(*moved))], weights)

    found = np.zeros(inputs[at].shape)
    for index in np.ndindex(found.shape):
        step = _STEP * max(1, abs(inputs[at][index]))
        found[index] = (value(index, step) - value(index, -step)) / (2 * step)
    return found


def _is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, tuple | list) else [value]


def _converted(inputs: Sequence[Any], dtype: Any = None) -> list[Any]:
    """Copies that keep the gaps and the order of their elements. Floating ones get `dtype`."""

    def copy(x: Any) -> Any:
        kind = np.dtype(dtype) if dtype is not None and _is_float(x) else x.dtype
        if not x.size:
            return x.astype(kind)
        strides = [stride // x.itemsize * kind.itemsize for stride in x.strides]
        reaches = [(size - 1) * stride for size, stride in zip(x.shape, strides)]
        memory = np.zeros(sum(map(abs, reaches)) + kind.itemsize, np.uint8)
        made = np.ndarray(x.shape, kind, memory, -sum(min(n, 0) for n in reaches), strides)
        made[...] = x
        return made

    return [copy(x) if isinstance(x, np.ndarray) else x for x in inputs]


def _numpy(value: Any) -> Any:
    return value.detach().numpy() if isinstance(value, Tensor) else np.asarray(value)


def _assert_close(
    actual: Sequence[Any],
    expected: Sequence[Any],
    name: str,
    rtol: float | None = None,
    atol: float | None = None,
    floor: float = 0,
) -> None:
    """By default, to the rounding of the dtype found, or to `floor` if that is coarser."""
    if len(actual) != len(expected):
        raise AssertionError(f"{name}: found {len(actual)}, but expected {len(expected)}")
    for at, (found, wanted) in enumerate(zip(actual, expected)):
        if found is None or wanted is None:
            if found is not wanted:
                raise AssertionError(f"{name} {at} is {found}, but should be {wanted}")
            continue
        found, wanted = _numpy(found), _numpy(wanted)
        if found.shape != wanted.shape:
            raise AssertionError(f"{name} {at} has shape {found.shape}, not {wanted.shape}")
        message = f"{name} {at} differs"
        if found.dtype.kind not in "fc":
            np.testing.assert_array_equal(found, wanted, message)
            continue
        tolerance = max(tolerance_of(found.dtype), floor)
        relative = tolerance if rtol is None else rtol
        absolute = tolerance * scale_of(wanted) if atol is None else atol
        np.testing.assert_allclose(found, wanted, relative, absolute, err_msg=message)
