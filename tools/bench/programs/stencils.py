"""Grids stepped through time."""

import numpy as np

from tools.bench.programs.registry import program


@program(lambda rng, n: (n(600), rng.random(n(4000)), rng.random(n(4000))))
def smooth_1d(steps, a, b):
    for _ in range(steps):
        b[1:-1] = 0.25 * a[:-2] + 0.5 * a[1:-1] + 0.25 * a[2:]
        a[1:-1] = 0.25 * b[:-2] + 0.5 * b[1:-1] + 0.25 * b[2:]


@program(lambda rng, n: (n(60), rng.random((n(200), n(220)))))
def heat_2d(steps, u):
    for _ in range(steps):
        u[1:-1, 1:-1] += 0.2 * (
            u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
        )


@program(lambda rng, n: (n(25), *rng.random((2, n(40), n(36), n(44)))))
def heat_3d(steps, u, v):
    for _ in range(steps):
        centre = u[1:-1, 1:-1, 1:-1]
        v[1:-1, 1:-1, 1:-1] = centre + 0.1 * (
            u[2:, 1:-1, 1:-1]
            + u[:-2, 1:-1, 1:-1]
            + u[1:-1, 2:, 1:-1]
            + u[1:-1, :-2, 1:-1]
            + u[1:-1, 1:-1, 2:]
            + u[1:-1, 1:-1, :-2]
            - 6 * centre
        )
        u, v = v, u
    return u


@program(lambda rng, n: (n(400), rng.random(n(3000))))
def periodic_wave(steps, u):
    previous = u.copy()
    for _ in range(steps):
        following = 2 * u - previous + 0.3 * (np.roll(u, 1) - 2 * u + np.roll(u, -1))
        previous, u = u, following
    return u


@program(lambda rng, n: (*rng.random((3, n(150), n(170))), rng.random(n(50))))
def maxwell_2d(ex, ey, hz, source):
    for t, pulse in enumerate(source):
        ey[0, :] = pulse / (t + 1)
        ey[1:, :] -= 0.5 * (hz[1:, :] - hz[:-1, :])
        ex[:, 1:] -= 0.5 * (hz[:, 1:] - hz[:, :-1])
        hz[:-1, :-1] -= 0.7 * (ex[:-1, 1:] - ex[:-1, :-1] + ey[1:, :-1] - ey[:-1, :-1])


def _pressure(p, source, h, sweeps):
    for _ in range(sweeps):
        old = p.copy()
        neighbours = old[1:-1, 2:] + old[1:-1, :-2] + old[2:, 1:-1] + old[:-2, 1:-1]
        p[1:-1, 1:-1] = (neighbours - h**2 * source) / 4
        p[:, -1] = p[:, -2]
        p[:, 0] = p[:, 1]
        p[0, :] = p[1, :]
        p[-1, :] = 0


def _advanced(f, u, v, h, dt, viscosity):
    centre = f[1:-1, 1:-1]
    drift = u[1:-1, 1:-1] * (centre - f[1:-1, :-2]) + v[1:-1, 1:-1] * (centre - f[:-2, 1:-1])
    spread = f[1:-1, 2:] + f[1:-1, :-2] + f[2:, 1:-1] + f[:-2, 1:-1] - 4 * centre
    return centre - dt / h * drift + viscosity * dt / h**2 * spread


@program(lambda rng, n: (n(30), n(20), *np.zeros((3, n(64), n(64)))))
def driven_cavity(steps, sweeps, u, v, p):
    h = 2 / (u.shape[0] - 1)
    dt = min(0.001, 2 * h * h)  # on a fine grid a longer step would be unstable
    for _ in range(steps):
        source = (u[1:-1, 2:] - u[1:-1, :-2] + v[2:, 1:-1] - v[:-2, 1:-1]) / (2 * h * dt)
        _pressure(p, source, h, sweeps)
        new_u, new_v = _advanced(u, u, v, h, dt, 0.1), _advanced(v, u, v, h, dt, 0.1)
        u[1:-1, 1:-1] = new_u - dt / (2 * h) * (p[1:-1, 2:] - p[1:-1, :-2])
        v[1:-1, 1:-1] = new_v - dt / (2 * h) * (p[2:, 1:-1] - p[:-2, 1:-1])
        u[-1, :] = 1


@program(lambda rng, n: (n(8), rng.random((n(50), n(50)))))
def gauss_seidel(sweeps, a):
    for _ in range(sweeps):
        for i in range(1, a.shape[0] - 1):
            a[i, 1:-1] += a[i - 1, 1:-1] + a[i + 1, 1:-1] + a[i, 2:]
            for j in range(1, a.shape[1] - 1):
                a[i, j] = (a[i, j] + a[i, j - 1]) / 5.0


@program(lambda rng, n: (n(8), rng.random((n(100), n(120)))))
def line_sweeps(steps, u):
    rows, columns = u.shape
    p, q = np.zeros_like(u), np.zeros_like(u)
    for _ in range(steps):
        for j in range(1, columns - 1):
            pivot = 2.2 - 0.6 * p[:, j - 1]
            p[:, j] = 0.6 / pivot
            q[:, j] = (u[:, j] + 0.6 * q[:, j - 1]) / pivot
        for j in range(columns - 2, 0, -1):
            u[:, j] = p[:, j] * u[:, j + 1] + q[:, j]
        for i in range(1, rows):
            u[i] = 0.9 * u[i] + 0.1 * u[i - 1]


@program(lambda rng, n: (rng.random((n(84), n(84), n(60))),))
def limited_diffusion(field):
    centre = field[1:-1, 1:-1]
    curve = 4 * centre - field[2:, 1:-1] - field[:-2, 1:-1] - field[1:-1, 2:] - field[1:-1, :-2]
    down, across = curve[1:, 1:-1] - curve[:-1, 1:-1], curve[1:-1, 1:] - curve[1:-1, :-1]
    down = np.where(down * (centre[1:, 1:-1] - centre[:-1, 1:-1]) > 0, 0, down)
    across = np.where(across * (centre[1:-1, 1:] - centre[1:-1, :-1]) > 0, 0, across)
    return field[2:-2, 2:-2] - 0.1 * (down[1:] - down[:-1] + across[:, 1:] - across[:, :-1])


@program(lambda rng, n: (rng.random((6, n(28), n(28), 4), "f"), rng.random((3, 3, 4, n(16)), "f")))
def convolve_by_windows(images, filters):
    k = filters.shape[0]
    count, height, width, _ = images.shape
    out = np.empty((count, height - k + 1, width - k + 1, filters.shape[3]), np.float32)
    for i in range(height - k + 1):
        for j in range(width - k + 1):
            window = images[:, i : i + k, j : j + k, :, np.newaxis]
            out[:, i, j, :] = np.sum(window * filters[np.newaxis], axis=(1, 2, 3))
    return out


@program(lambda rng, n: (rng.random((n(650), n(650))), rng.random((5, 5))))
def convolve_by_shifts(image, weights):
    height, width = image.shape[0] - 4, image.shape[1] - 4
    out = np.zeros((height, width))
    for i in range(5):
        for j in range(5):
            out += weights[i, j] * image[i : i + height, j : j + width]
    return out
