"""One training step of a multilayer perceptron: forward, backward and Adam."""

import itertools
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import stillframe as sf
import stillframe.nn.functional as F
from stillframe import nn, optim
from tools.bench.peers import load_jax, load_torch
from tools.bench.row import JAX, OURS, TORCH_COMPILE, TORCH_EAGER, Call, Row

# The rate is low so that the loss stays away from zero while it is timed: gradients that have
# decayed to subnormal numbers would slow some systems and not others.
LR, BETA1, BETA2, EPS = 1e-5, 0.9, 0.999, 1e-8
BATCHES = 64


class Problem(NamedTuple):
    sizes: tuple[int, ...]
    batch: int

    def weights(self) -> list[tuple[Any, Any]]:
        rng = np.random.default_rng(0)

        def uniform(inputs: int, *shape: int) -> Any:
            return (rng.uniform(-1, 1, shape) / np.sqrt(inputs)).astype(np.float32)

        return [(uniform(n, m, n), uniform(n, m)) for n, m in itertools.pairwise(self.sizes)]

    def batches(self, convert: Any) -> Any:
        """An endless stream. The first batch repeats, so that early losses show the updates."""
        rng = np.random.default_rng(1)
        images = rng.standard_normal((BATCHES, self.batch, self.sizes[0]), np.float32)
        labels = rng.integers(self.sizes[-1], size=(BATCHES, self.batch))
        pairs = [(convert(x), convert(y)) for x, y in zip(images, labels)]
        return itertools.cycle([pairs[0], pairs[0], pairs[0], *pairs])

    def model(self, layers: Any, convert: Any) -> Any:
        """The same code builds our model and PyTorch's, given either `nn`."""
        stack: list[Any] = []
        for weight, bias in self.weights():
            linear = layers.Linear(*weight.shape[::-1])
            linear.load_state_dict({"weight": convert(weight), "bias": convert(bias)})
            stack += [linear, layers.ReLU()]
        return layers.Sequential(*stack[:-1])


def _training_step(model: Any, loss_of: Any, opt: Any) -> Any:
    def step(x: Any, y: Any) -> Any:
        opt.zero_grad()
        loss = loss_of(model(x), y)
        loss.backward()
        opt.step()
        return loss

    return step


def _ours(problem: Problem, whole_step: bool) -> Call:
    model, batches = problem.model(nn, sf.to_tensor), problem.batches(sf.to_tensor)
    opt = optim.Adam(model.parameters(), LR, (BETA1, BETA2), EPS)
    if whole_step:
        step = sf.to_static(_training_step(model, F.cross_entropy, opt))
    else:
        step = _training_step(sf.to_static(model), F.cross_entropy, opt)
    return lambda: step(*next(batches))


def _torch(problem: Problem, compiled: bool) -> Call:
    torch = load_torch()
    model, batches = problem.model(torch.nn, torch.tensor), problem.batches(torch.tensor)
    # The fused optimizer is one library call, which leaves the model and the loss to compile.
    opt = torch.optim.Adam(model.parameters(), LR, (BETA1, BETA2), EPS, fused=True)

    def loss_of(x: Any, y: Any) -> Any:
        return torch.nn.functional.cross_entropy(model(x), y)

    if compiled:
        torch.compiler.reset()
    forward = torch.compile(loss_of, dynamic=False) if compiled else loss_of

    def call() -> Any:
        opt.zero_grad()
        loss = forward(*next(batches))
        loss.backward()
        opt.step()
        return loss

    return call


def _jax(problem: Problem) -> Call:
    jax = load_jax()
    jnp, each = jax.numpy, jax.tree.map

    def loss_of(params: Any, x: Any, y: Any) -> Any:
        for weight, bias in params[:-1]:
            x = jax.nn.relu(x @ weight + bias)
        scores = jax.nn.log_softmax(x @ params[-1][0] + params[-1][1])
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

    step, batches = jax.jit(update, donate_argnums=0), problem.batches(jnp.array)
    params = [(jnp.array(weight.T), jnp.array(bias)) for weight, bias in problem.weights()]
    state = params, each(jnp.zeros_like, params), each(jnp.zeros_like, params), jnp.float32(0)

    def call() -> Any:
        nonlocal state
        state, loss = step(state, *next(batches))
        return loss.block_until_ready()

    return call


def row(name: str, sizes: tuple[int, ...], batch: int, whole_step: bool = True) -> Row:
    """Without `whole_step` only our model is compiled. The peers keep their best form."""
    problem = Problem(sizes, batch)
    setups = {
        OURS: partial(_ours, problem, whole_step),
        JAX: partial(_jax, problem),
        TORCH_COMPILE: partial(_torch, problem, compiled=True),
        TORCH_EAGER: partial(_torch, problem, compiled=False),
    }
    form = "one compiled step" if whole_step else "compiled model; loss, backward and Adam outside"
    description = f"{'-'.join(map(str, sizes))} with Adam, batch {batch}; {form}"
    return Row(name, description, setups, checked_calls=8, tolerance=2e-5)
