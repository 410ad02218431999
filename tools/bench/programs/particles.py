"""Bodies and signals."""

import numpy as np

from tools.bench.programs.registry import program


@program(lambda rng, n: (*rng.random((2, n(120), 3)), rng.random(n(120)), n(25)))
def n_body(position, velocity, mass, steps):
    for _ in range(steps):
        dx = position[:, 0:1].T - position[:, 0:1]
        dy = position[:, 1:2].T - position[:, 1:2]
        dz = position[:, 2:3].T - position[:, 2:3]
        weight = (dx**2 + dy**2 + dz**2 + 0.01) ** -1.5
        pull = (dx * weight) @ mass, (dy * weight) @ mass, (dz * weight) @ mass
        velocity += 0.0001 * np.stack(pull, axis=1)
        position += 0.0001 * velocity


@program(lambda rng, n: (*rng.random((4, n(150000))),))
def great_circle(lat1, lon1, lat2, lon2):
    h = (
        np.sin((lat2 - lat1) / 2) ** 2
        + np.cos(lat1) * np.cos(lat2) * np.sin((lon2 - lon1) / 2) ** 2
    )
    return 2 * np.arctan2(np.sqrt(h), np.sqrt(1 - h))


@program(lambda rng, n: (rng.random(n(20000)), 0.1))
def exponential_average(signal, rate):
    out, level = np.empty_like(signal), 0.0
    for i in range(len(signal)):
        level += rate * (signal[i] - level)
        out[i] = level
    return out
