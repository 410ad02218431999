"""Functions to save, each with a maker of arguments for any batch size."""

import numpy as np

import stillframe as sf
import stillframe.nn.functional as F
from stillframe import nn

TABLE = np.arange(40.0).reshape(10, 4)
TURNS = np.exp(1j * np.arange(4))


def rows(n, dtype=np.float64):
    return np.random.default_rng(n).normal(size=(n, 4)).astype(dtype)


class MLP(nn.Layer):
    def __init__(self):
        self.layers = [nn.Linear(4, 8), nn.Linear(8, 3)]

    def forward(self, x):
        return F.softmax(self.layers[1](F.relu(self.layers[0](x))), axis=-1)


@sf.capture_control_flow
def branch_and_loop(x):
    y = x * x + 1 if x.sum() > 0 else abs(x) + 2
    root = y
    while abs(root * root - y).max() > 1e-9:
        root = 0.5 * (root + y / root)
    return root


def masks(x):
    y = x.copy()
    y[x[:, 0] > 0] *= 2
    return x[x > 0.3], y


def lookups(x, ids):
    counts = np.zeros(10)
    np.add.at(counts, ids, x[:, 1])
    return TABLE[ids] + x, counts


def slices(x):
    y = np.concatenate([x[1:], x[::-2], x[:1] * 2])
    y[::2, 1:3] = 7
    return y.T.reshape(-1), x[-1]


def triangle(x):
    totals = np.zeros(len(x))
    for i in range(len(x)):
        totals[i] = x[: i + 1, 2].sum() + x[i, 0]
    return totals


def by_size(x):
    return (x * 2 if len(x) > 4 else x - 1) / len(x)


def library(x):
    return np.sort(x, axis=0), np.linalg.slogdet(x.T @ x + np.eye(4))[1], np.pad(x, 1, mode="edge")


def complex_weights(x):
    return (x * TURNS).imag + np.array([1.0, 2, 3, 4] * 3).reshape(3, 4).sum(0)


@sf.capture_control_flow
def _repeated(x):
    for _ in range(len(x)):
        x = sf.tanh(x) if x.sum() > 0 else x * 1.5
    return x.sum()


def gradient_of_loop(x):
    return sf.grad(_repeated)(x)


def tensor_rows(n):
    return (sf.to_tensor(rows(n, np.float32)),)


sf.seed(0)
ON_ROWS = branch_and_loop, masks, slices, triangle, by_size, library, complex_weights
CASES = {each.__name__: (each, lambda n: (rows(n),)) for each in ON_ROWS} | {
    "mlp": (MLP(), tensor_rows),
    "gradient_of_loop": (gradient_of_loop, tensor_rows),
    "lookups": (lookups, lambda n: (rows(n), np.arange(n) * 7 % 20 - 10)),
}
