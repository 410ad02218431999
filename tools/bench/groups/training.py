"""One training step of a classifier in each system: forward, cross-entropy, backward and Adam."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import stillframe as sf
from stillframe import optim
from tools.bench.peers import Library, compile_for, load_jax, pytorch, stillframe, weights
from tools.bench.row import (
    AS_LAYER,
    JAX,
    OUR_EAGER,
    OURS,
    Call,
    Row,
    Settings,
    Setups,
)

# The rate is low so that the loss stays away from zero while it is timed: gradients that have
# decayed to subnormal numbers would slow some systems and not others.
LR, BETA1, BETA2, EPS = 1e-5, 0.9, 0.999, 1e-8
BATCHES = 64


class Problem(NamedTuple):
    build: Callable[[Library], Any]
    # The same model in JAX: (jax, weights by name, x). Matrices come transposed, for `x @ w`.
    forward: Callable[[Any, dict[str, Any], Any], Any]
    batch: Callable[[Any], tuple[Any, Any]]  # inputs and labels, from a random generator
    settings: Settings

    def batches(self, convert: Any) -> Any:
        """An endless stream. The first batch repeats, so that early losses show the updates."""
        rng = np.random.default_rng(1)
        pairs = [
            (convert(x.astype(self.settings.dtype) if x.dtype.kind == "f" else x), convert(y))
            for x, y in (self.batch(rng) for _ in range(BATCHES))
        ]
        return itertools.cycle([pairs[0], pairs[0], pairs[0], *pairs])


def _step(opt: Any, loss_of: Any) -> Any:
    def step(x: Any, y: Any) -> Any:
        opt.zero_grad()
        loss = loss_of(x, y)
        loss.backward()
        opt.step()
        return loss

    return step


def _ours(problem: Problem, form: str) -> Call:
    library = stillframe(problem.settings.device)
    model = library.model(problem.build, problem.settings.dtype)
    batches = problem.batches(library.tensor)
    opt = optim.Adam(model.parameters(), LR, (BETA1, BETA2), EPS)
    forward, cross_entropy = (
        sf.to_static(model) if form == AS_LAYER else model,
        library.F.cross_entropy,
    )
    step = _step(opt, lambda x, y: cross_entropy(forward(x), y))
    if form == OURS:
        step = sf.to_static(step)
    return lambda: step(*next(batches))


def _torch(problem: Problem, system: str) -> Call:
    library = pytorch(problem.settings.device)
    model = library.model(problem.build, problem.settings.dtype)
    batches = problem.batches(library.tensor)
    # The fused optimizer is one library call, which leaves the model and the loss to compile.
    opt = library.top.optim.Adam(model.parameters(), LR, (BETA1, BETA2), EPS, fused=True)
    cross_entropy = library.F.cross_entropy

    def loss_of(x: Any, y: Any) -> Any:
        return cross_entropy(model(x), y)

    step = _step(opt, compile_for(system, loss_of))
    return lambda: step(*next(batches))


def _jax(problem: Problem) -> Call:
    jax = load_jax(problem.settings)
    jnp, each = jax.numpy, jax.tree.map

    def loss_of(params: Any, x: Any, y: Any) -> Any:
        scores = jax.nn.log_softmax(problem.forward(jax, params, x))
        return -jnp.take_along_axis(scores, y[:, None], 1).mean()

    def update(state: Any, x: Any, y: Any) -> Any:
        params, means, squares, count = state
        loss, grads = jax.value_and_grad(loss_of)(params, x, y)
        count += 1
        means = each(lambda m, g: BETA1 * m + (1 - BETA1) * g, means, grads)
        squares = each(lambda v, g: BETA2 * v + (1 - BETA2) * g * g, squares, grads)
        rate, unbias = LR / (1 - BETA1**count), 1 / jnp.sqrt(1 - BETA2**count)
        params = each(
            lambda p, m, v: p - rate * m / (jnp.sqrt(v) * unbias + EPS), params, means, squares
        )
        return (params, means, squares, count), loss

    def native_layout(name: str, weight: Any) -> Any:
        if weight.ndim == 4:
            return weight.transpose(2, 3, 1, 0)
        return weight if name.startswith("embedding") else weight.T

    step, batches = jax.jit(update, donate_argnums=0), problem.batches(jnp.array)
    initial = weights(problem.build, problem.settings.dtype)
    params = {name: jnp.array(native_layout(name, weight)) for name, weight in initial.items()}
    count = jnp.zeros((), problem.settings.dtype)
    state = params, each(jnp.zeros_like, params), each(jnp.zeros_like, params), count

    def call() -> Any:
        nonlocal state
        state, loss = step(state, *next(batches))
        return loss.block_until_ready()

    return call


def row(name: str, description: str, problem: Problem, flops: int = 0) -> Row:
    setups: Setups = {form: partial(_ours, problem, form) for form in (OURS, AS_LAYER, OUR_EAGER)}
    setups[JAX] = partial(_jax, problem)
    setups |= {each: partial(_torch, problem, each) for each in problem.settings.torch_systems}
    description = f"a training step; {description}"
    return Row(name, description, setups, checked_calls=8, trains=True, flops=flops)
