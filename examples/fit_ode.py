"""Find a pendulum's friction from noisy observations, by gradient descent through an ODE solver.

The solver chooses its own steps, so their number depends on the friction. Its `while` and its `if`
stay in the graph, with their gradient and the update: one translation serves the whole fit.
"""

import sys
from typing import Any

import numpy as np

import stillframe as sf
from stillframe import nn, optim

TRUE_FRICTION = 0.3
OBSERVATIONS, INTERVAL, NOISE = 20, 0.5, 0.02
TOLERANCE = 1e-6
ITERATIONS = 100


def slope(state: sf.Tensor, friction: sf.Tensor) -> Any:
    angle, speed = state[0], state[1]
    return sf.stack([speed, -friction * speed - sf.sin(angle)])


@sf.capture_control_flow
def advance(state: sf.Tensor, friction: sf.Tensor) -> sf.Tensor:
    """The state one interval later, by the Bogacki-Shampine method."""
    left = sf.to_tensor(INTERVAL, sf.float64)
    step: Any = left / 5
    while left > 0:
        step = sf.minimum(step, left)
        k1 = slope(state, friction)
        k2 = slope(state + step / 2 * k1, friction)
        k3 = slope(state + step * 3 / 4 * k2, friction)
        trial = state + step * (2 * k1 + 3 * k2 + 4 * k3) / 9
        k4 = slope(trial, friction)
        # The step is a choice of the solver, and not part of the model: it takes no gradient.
        error = (step / 72 * abs(-5 * k1 + 6 * k2 + 8 * k3 - 9 * k4).max()).detach()
        if error <= TOLERANCE:
            state, left = trial, left - step
        step = step * sf.clip(0.9 * (TOLERANCE / (error + 1e-30)) ** (1 / 3), 0.2, 5.0)
    return state


def angles(friction: sf.Tensor) -> sf.Tensor:
    """What an observer sees of a pendulum let go at 2 radians."""
    state, seen = sf.to_tensor([2.0, 0.0], sf.float64), sf.zeros(OBSERVATIONS, sf.float64)
    for at in range(OBSERVATIONS):
        state = advance(state, friction)
        seen[at] = state[0]
    return seen


def main() -> None:
    noise = np.random.default_rng(0).normal(0, NOISE, OBSERVATIONS)
    observed = angles(sf.to_tensor(TRUE_FRICTION, sf.float64)) + sf.from_numpy(noise)

    friction = nn.Parameter(sf.to_tensor(0.8, sf.float64))
    opt = optim.SGD([friction], lr=0.05)

    @sf.to_static(full_graph=True)
    def descend() -> sf.Tensor:
        opt.zero_grad()
        loss: sf.Tensor = ((angles(friction) - observed) ** 2).mean()
        loss.backward()
        opt.step()
        return loss

    with sf.translation_cache() as cache:
        for iteration in range(1, ITERATIONS + 1):
            loss = descend()
            if iteration == 1 or iteration % 10 == 0:
                print(f"step {iteration:3}  loss {loss.item():.5f}  friction {friction.item():.4f}")
    print(f"translations {cache.translate_count}, graph breaks {len(cache.graph_breaks)}")
    print(f"friction {friction.item():.3f} (truly {TRUE_FRICTION})")
    if not abs(friction.item() - TRUE_FRICTION) < 0.01:
        sys.exit("the fit did not find the friction")


if __name__ == "__main__":
    main()
