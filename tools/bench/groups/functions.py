"""Workloads that are one function of some arrays."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import stillframe as sf
from tools.bench.peers import Library, load_jax, pytorch, stillframe, torch_compile
from tools.bench.row import (
    JAX,
    ON_ARRAYS,
    OUR_EAGER,
    OURS,
    TORCH_COMPILE,
    TORCH_EAGER,
    Call,
    Row,
    Settings,
    Setups,
)


def _setups(
    settings: Settings,
    inputs: Callable[[Any], Any],
    *,
    tensors: Callable[[Library], Any],
    arrays: Callable[[], Any],
    jax: Callable[[Any], Any],
) -> Setups:
    """Each form makes a new function, so that no two systems share translations."""

    def arguments(convert: Any) -> list[Any]:
        return [convert(x.astype(settings.dtype)) for x in inputs(np.random.default_rng(0))]

    def on_tensors(get: Callable[[], Library], compiler: Any = lambda function: function) -> Call:
        return partial(compiler(tensors(get())), *arguments(get().tensor))

    def on_jax() -> Call:
        # With asynchronous dispatch off, the result is ready when the call returns.
        module = load_jax(settings.dtype)
        return partial(module.jit(jax(module)), *arguments(module.device_put))

    return {
        OURS: partial(on_tensors, stillframe, sf.to_static),
        ON_ARRAYS: lambda: partial(sf.to_static(arrays()), *arguments(np.array)),
        OUR_EAGER: partial(on_tensors, stillframe),
        JAX: on_jax,
        TORCH_COMPILE: partial(on_tensors, pytorch, torch_compile),
        TORCH_EAGER: partial(on_tensors, pytorch),
    }


def _normal(*shapes: tuple[int, ...]) -> Callable[[Any], Any]:
    return lambda rng: [rng.standard_normal(shape) for shape in shapes]


def tiny(settings: Settings) -> Row:
    def form(_: Any = None) -> Any:
        return lambda x, y: x * y + 1

    shape = (settings.fixed(3), settings.size(4))
    setups = _setups(settings, _normal(shape, shape), tensors=form, arrays=form, jax=form)
    return Row("tiny", f"x * y + 1 on {math.prod(shape)} elements", setups)


def solver(settings: Settings) -> Row:
    size, limit = settings.size(32, among=2), 1e-5

    def inputs(rng: Any) -> Any:
        a = rng.random((size, size))
        return 0.9 * a / a.sum(axis=1, keepdims=True), rng.random(size) / 5

    def form(library: Library | None = None) -> Any:
        def solve(a: Any, b: Any) -> Any:
            x, change = b, abs(b).max()
            while change > limit:
                new = a @ x + b
                x, change = new, abs(new - x).max()
            return x

        return solve if library and library.top is not sf else sf.capture_control_flow(solve)

    def jax_form(jax: Any) -> Any:
        def solve(a: Any, b: Any) -> Any:
            def step(state: Any) -> Any:
                new = a @ state[0] + b
                return new, abs(new - state[0]).max()

            return jax.lax.while_loop(lambda state: state[1] > limit, step, (b, abs(b).max()))[0]

        return solve

    setups = _setups(settings, inputs, tensors=form, arrays=form, jax=jax_form)
    description = f"x = a @ x + b on {size} unknowns, until x stops changing"
    return Row("solver", description, setups, tolerance=3 * limit)


def activations(settings: Settings) -> Row:
    def tensors(library: Library) -> Any:
        F, exp = library.F, library.top.exp
        return lambda x: F.gelu(x, approximate="tanh") * F.sigmoid(x) + exp(-x * x)

    def arrays() -> Any:
        def chain(x: Any) -> Any:
            gelu = 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
            return gelu / (1 + np.exp(-x)) + np.exp(-x * x)

        return chain

    def jax_form(jax: Any) -> Any:
        return lambda x: jax.nn.gelu(x) * jax.nn.sigmoid(x) + jax.numpy.exp(-x * x)

    shape = (settings.size(3072), settings.fixed(1024))
    setups = _setups(settings, _normal(shape), tensors=tensors, arrays=arrays, jax=jax_form)
    return Row("activations", f"GELU, sigmoid and exp on {shape}", setups)


def norm_softmax(settings: Settings) -> Row:
    shape = (settings.size(3072), settings.fixed(1024))

    def tensors(library: Library) -> Any:
        F = library.F
        return lambda x, y, gain, bias: F.softmax(F.layer_norm(x + y, shape[1:], gain, bias), -1)

    def form(xp: Any) -> Any:
        def work(x: Any, y: Any, gain: Any, bias: Any) -> Any:
            x = x + y
            x = x - x.mean(axis=-1, keepdims=True)
            x = x / xp.sqrt((x * x).mean(axis=-1, keepdims=True) + 1e-5) * gain + bias
            x = xp.exp(x - x.max(axis=-1, keepdims=True))
            return x / x.sum(axis=-1, keepdims=True)

        return work

    inputs = _normal(shape, shape, shape[1:], shape[1:])
    setups = _setups(
        settings, inputs, tensors=tensors, arrays=lambda: form(np), jax=lambda jax: form(jax.numpy)
    )
    return Row("norm-softmax", f"add, layer norm and softmax on {shape}", setups)


def forces(settings: Settings) -> Row:
    def form(xp: Any) -> Any:
        def pull(x: Any, y: Any, z: Any, mass: Any) -> Any:
            dx, dy, dz = x - x[:, None], y - y[:, None], z - z[:, None]
            squared = dx * dx + dy * dy + dz * dz + 0.01
            weight = mass / (squared * xp.sqrt(squared))
            return (dx * weight).sum(1), (dy * weight).sum(1), (dz * weight).sum(1)

        return pull

    count = settings.size(1024, among=2)
    setups = _setups(
        settings,
        lambda rng: rng.random((4, count)),
        tensors=lambda library: form(library.top),
        arrays=lambda: form(np),
        jax=lambda jax: form(jax.numpy),
    )
    return Row("forces", f"forces between all pairs of {count} bodies, summed by row", setups)
