"""Factorisations, solves and products."""

import numpy as np

from tools.bench.programs.registry import program


def _definite(rng, size):
    half = rng.random((size, size))
    return half @ half.T + size * np.eye(size)


@program(lambda rng, n: (_definite(rng, n(110)),))
def cholesky(a):
    for i in range(a.shape[0]):
        for j in range(i):
            a[i, j] = (a[i, j] - np.dot(a[i, :j], a[j, :j])) / a[j, j]
        a[i, i] = np.sqrt(a[i, i] - np.dot(a[i, :i], a[i, :i]))


@program(lambda rng, n: (_definite(rng, n(80)),))
def lu_by_dots(a):
    size = a.shape[0]
    for i in range(size):
        for j in range(i):
            a[i, j] = (a[i, j] - a[i, :j] @ a[:j, j]) / a[j, j]
        for j in range(i, size):
            a[i, j] -= a[i, :i] @ a[:i, j]


@program(lambda rng, n: (rng.random((n(200), n(200))),))
def lu_with_pivots(a):
    size = a.shape[0]
    order = np.arange(size)
    for k in range(size - 1):
        p = k + np.argmax(np.abs(a[k:, k]))
        row = a[k].copy()
        a[k] = a[p]
        a[p] = row
        order[k], order[p] = order[p], order[k]
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
    return order


@program(
    lambda rng, n: (rng.random((n(1500), n(1500))) + n(1500) * np.eye(n(1500)), rng.random(n(1500)))
)
def triangular_solves(a, b):
    size = len(b)
    y, x = np.zeros(size), np.zeros(size)
    for i in range(size):
        y[i] = (b[i] - a[i, :i] @ y[:i]) / a[i, i]
    for i in range(size - 1, -1, -1):
        x[i] = (y[i] - a[i, i + 1 :] @ x[i + 1 :]) / a[i, i]
    return x


@program(lambda rng, n: (rng.random((n(90), n(60))),))
def gram_schmidt(a):
    columns = a.shape[1]
    q, r = np.zeros_like(a), np.zeros((columns, columns))
    for k in range(columns):
        r[k, k] = np.sqrt(np.dot(a[:, k], a[:, k]))
        q[:, k] = a[:, k] / r[k, k]
        for j in range(k + 1, columns):
            r[k, j] = np.dot(q[:, k], a[:, j])
            a[:, j] -= r[k, j] * q[:, k]
    return q, r


@program(lambda rng, n: (rng.random(n(1000)) / (2 + np.arange(n(1000))) ** 2,))
def levinson(r):
    y = np.empty_like(r)
    y[0] = reflection = -r[0]
    error = 1.0
    for k in range(1, len(r)):
        error *= 1.0 - reflection * reflection
        reflection = -(r[k] + np.dot(r[:k][::-1], y[:k])) / error
        y[:k] += reflection * y[:k][::-1]
        y[k] = reflection
    return y


@program(lambda rng, n: (rng.random((n(70), n(70))), rng.random((n(70), n(50)))))
def rank_update(c, a):
    for i in range(a.shape[0]):
        c[i, : i + 1] *= 0.5
        for k in range(a.shape[1]):
            c[i, : i + 1] += 1.5 * a[i, k] * a[: i + 1, k]


@program(lambda rng, n: (rng.random((n(600), n(400))),))
def covariance_by_rows(data):
    count, size = data.shape
    centred = data - data.sum(axis=0) / count
    result = np.zeros((size, size))
    for i in range(size):
        result[i, i:] = centred[:, i] @ centred[:, i:] / (count - 1)
        result[i:, i] = result[i, i:]
    return result


def _sparse(rng, size):
    starts = np.concatenate([[0], rng.integers(12, size=size).cumsum()])
    return starts, rng.integers(size, size=starts[-1]), rng.random(starts[-1]), rng.random(size)


@program(lambda rng, n: _sparse(rng, n(4000)))
def sparse_product(starts, columns, values, x):
    y = np.empty(len(starts) - 1)
    for i in range(len(y)):
        first, last = starts[i], starts[i + 1]
        y[i] = values[first:last] @ x[columns[first:last]]
    return y


@program(lambda rng, n: (*rng.random((4, n(450), n(450))),))
def product_chain(a, b, c, d):
    d[:] = 1.5 * a @ b @ c + 0.5 * d


@program(lambda rng, n: (rng.random((n(1700), n(1700))), *rng.random((3, n(1700)))))
def update_and_apply(a, u, v, x):
    a += np.outer(u, v)
    return a @ (0.1 * (x @ a) + u)
