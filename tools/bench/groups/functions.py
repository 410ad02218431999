"""Workloads that are one function of some arrays."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import stillframe as sf
from tools.bench.peers import Library, compile_for, load, load_jax, pytorch, stillframe
from tools.bench.row import (
    CUPY,
    JAX,
    NUMPY,
    ON_ARRAYS,
    OUR_EAGER,
    OURS,
    Call,
    Row,
    Settings,
    Setups,
)


def setups_of(
    settings: Settings,
    inputs: Callable[[Any], Any],
    *,
    tensors: Callable[[Library], Any],
    arrays: Callable[[Any], Any],
    jax: Callable[[Any], Any],
) -> Setups:
    """Each form makes a new function, so that no two systems share translations."""

    def arguments(convert: Any) -> list[Any]:
        return [convert(x.astype(settings.dtype)) for x in inputs(np.random.default_rng(0))]

    def on_tensors(get: Callable[[str], Library], compiler: Any = _unchanged) -> Call:
        library = get(settings.device)
        return partial(compiler(tensors(library)), *arguments(library.tensor))

    def on_arrays(compiler: Any = _unchanged) -> Call:
        xp = load(plain)
        return partial(compiler(arrays(xp)), *arguments(xp.array))

    def on_jax() -> Call:
        # With asynchronous dispatch off, a result on the CPU is ready when the call returns.
        module = load_jax(settings)
        return partial(module.jit(jax(module)), *arguments(module.device_put))

    plain = CUPY if settings.on_gpu else NUMPY
    return {
        OURS: partial(on_tensors, stillframe, sf.to_static),
        ON_ARRAYS: partial(on_arrays, sf.to_static),
        OUR_EAGER: partial(on_tensors, stillframe),
        JAX: on_jax,
        **{
            system: partial(on_tensors, pytorch, partial(compile_for, system))
            for system in settings.torch_systems
        },
        plain: on_arrays,
    }


def _unchanged(function: Any) -> Any:
    return function


def normal(*shapes: tuple[int, ...]) -> Callable[[Any], Any]:
    return lambda rng: [rng.standard_normal(shape) for shape in shapes]


def tiny(settings: Settings) -> Row:
    def form(_: Any) -> Any:
        return lambda x, y: x * y + 1

    shape = (settings.fixed(3), settings.size(4))
    setups = setups_of(settings, normal(shape, shape), tensors=form, arrays=form, jax=form)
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

    setups = setups_of(settings, inputs, tensors=form, arrays=lambda xp: form(), jax=jax_form)
    description = f"x = a @ x + b on {size} unknowns, until x stops changing"
    return Row("solver", description, setups, tolerance=3 * limit)


def activations(settings: Settings) -> Row:
    def tensors(library: Library) -> Any:
        F, exp = library.F, library.top.exp
        return lambda x: F.gelu(x, approximate="tanh") * F.sigmoid(x) + exp(-x * x)

    def arrays(xp: Any) -> Any:
        def chain(x: Any) -> Any:
            gelu = 0.5 * x * (1 + xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
            return gelu / (1 + xp.exp(-x)) + xp.exp(-x * x)

        return chain

    def jax_form(jax: Any) -> Any:
        return lambda x: jax.nn.gelu(x) * jax.nn.sigmoid(x) + jax.numpy.exp(-x * x)

    shape = (settings.size(3072), settings.fixed(1024))
    setups = setups_of(settings, normal(shape), tensors=tensors, arrays=arrays, jax=jax_form)
    moved = 2 * math.prod(shape) * settings.itemsize
    return Row("activations", f"GELU, sigmoid and exp on {shape}", setups, moved_bytes=moved)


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

    inputs = normal(shape, shape, shape[1:], shape[1:])
    setups = setups_of(
        settings, inputs, tensors=tensors, arrays=form, jax=lambda jax: form(jax.numpy)
    )
    moved = 3 * math.prod(shape) * settings.itemsize
    return Row("norm-softmax", f"add, layer norm and softmax on {shape}", setups, moved_bytes=moved)


def forces(settings: Settings) -> Row:
    def form(xp: Any) -> Any:
        def pull(x: Any, y: Any, z: Any, mass: Any) -> Any:
            dx, dy, dz = x - x[:, None], y - y[:, None], z - z[:, None]
            squared = dx * dx + dy * dy + dz * dz + 0.01
            weight = mass / (squared * xp.sqrt(squared))
            return (dx * weight).sum(1), (dy * weight).sum(1), (dz * weight).sum(1)

        return pull

    count = settings.size(1024, among=2)
    setups = setups_of(
        settings,
        lambda rng: rng.random((4, count)),
        tensors=lambda library: form(library.top),
        arrays=form,
        jax=lambda jax: form(jax.numpy),
    )
    description = f"forces between all pairs of {count} bodies, summed by row"
    return Row("forces", description, setups, flops=18 * count**2)
