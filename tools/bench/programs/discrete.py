"""Dynamic programming, bits and masks."""

import numpy as np

from tools.bench.programs.registry import program


@program(lambda rng, n: (rng.integers(4, size=n(110)), rng.integers(4, size=n(120))))
def edit_distance(a, b):
    table = np.zeros((len(a) + 1, len(b) + 1), np.int64)
    table[:, 0], table[0, :] = np.arange(len(a) + 1), np.arange(len(b) + 1)
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            change = table[i - 1, j - 1] + (a[i - 1] != b[j - 1])
            table[i, j] = min(table[i - 1, j] + 1, table[i, j - 1] + 1, change)
    return table


@program(lambda rng, n: (rng.integers(1, n(60), n(1000)), rng.random(n(1000)), n(8000)))
def knapsack(weights, values, capacity):
    best = np.zeros(capacity + 1)
    for weight, value in zip(weights, values):
        best[weight:] = np.maximum(best[weight:], best[:-weight] + value)
    return best


@program(lambda rng, n: (rng.integers(1, 999, (n(220), n(220)), np.int32),))
def shortest_paths(distance):
    for k in range(distance.shape[0]):
        distance[:] = np.minimum(distance, distance[:, k : k + 1] + distance[k : k + 1, :])


@program(lambda rng, n: (rng.integers(256, size=n(2000)),))
def checksum(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = (crc >> 1) ^ (0xEDB88320 * (crc & 1))
    return crc ^ 0xFFFFFFFF


@program(lambda rng, n: (rng.integers(1, 2**63, n(5000), np.uint64), n(200)))
def xorshift(state, rounds):
    ones = np.zeros_like(state)
    for _ in range(rounds):
        state ^= state << np.uint64(13)
        state ^= state >> np.uint64(7)
        state ^= state << np.uint64(17)
        ones += state & np.uint64(1)
    return ones


@program(
    lambda rng, n: (
        np.add.outer(np.linspace(-1.2, 1.2, n(150)) * 1j, np.linspace(-2, 1, n(180))),
        40,
    )
)
def mandelbrot(c, limit):
    z, counts = np.zeros_like(c), np.zeros(c.shape, np.int64)
    for step in range(limit):
        inside = np.abs(z) < 2
        counts[inside] = step
        z[inside] = z[inside] ** 2 + c[inside]
    return counts


@program(lambda rng, n: (rng.random(n(150000)), np.linspace(0, 1, n(150000)) ** 2, n(100) // 2))
def ring_means(data, radius, count):
    means = np.zeros(count)
    for i in range(count):
        ring = (radius >= i / count) & (radius < (i + 1) / count)
        means[i] = data[ring].mean()
    return means
