"""Each layer alone, forward and backward. Its output and all of its gradients are checked."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import stillframe as sf
from tools.bench.peers import Library, compile_for, pytorch, stillframe
from tools.bench.row import OUR_EAGER, OURS, TORCH_COMPILE, TORCH_EAGER, Call, Row, Settings, Setups

Shape = tuple[int, ...]
VOCABULARY = 1000


class Case(NamedTuple):
    build: Callable[[Library, int], Any]  # the layer, for an input of this width
    shapes: tuple[Shape, Shape]  # of the input, small and large
    width_axis: int = -1
    apply: Callable[[Any, Any], Any] = lambda layer, x: layer(x)
    takes_tokens: bool = False


def _function(library: Library, function: Any) -> Any:
    return type("Function", (library.Layer,), {"forward": staticmethod(function)})()


def _global_pool(library: Library, _: int) -> Any:
    if library.top is sf:
        return _function(library, library.F.global_average_pooling)
    return library.nn.AdaptiveAvgPool2d(1)


def _attention(library: Library, _: int) -> Any:
    return _function(library, library.F.scaled_dot_product_attention)


def _heads(width: int) -> int:
    return max(count for count in range(1, 9) if width % count == 0)


def _first(layer: Any, x: Any) -> Any:
    return layer(x)[0]


ROWS = (32, 64), (1024, 1024)
SIGNALS = (4, 8, 32), (32, 64, 512)
IMAGES = (4, 8, 8, 8), (32, 32, 32, 32)
SEQUENCES = (4, 20, 16), (32, 64, 256)

CASES = {
    "linear": Case(lambda lib, n: lib.nn.Linear(n, n), ROWS),
    "embedding": Case(lambda lib, n: lib.nn.Embedding(VOCABULARY, n), SEQUENCES, takes_tokens=True),
    "conv1d": Case(lambda lib, n: lib.nn.Conv1d(n, n, 5, padding=2), SIGNALS, 1),
    "conv2d": Case(lambda lib, n: lib.nn.Conv2d(n, n, 3, padding=1), IMAGES, 1),
    "conv2d-strided": Case(lambda lib, n: lib.nn.Conv2d(n, 2 * n, 3, 2, 1), IMAGES, 1),
    "conv2d-depthwise": Case(lambda lib, n: lib.nn.Conv2d(n, n, 3, 1, 2, 2, n), IMAGES, 1),
    "max-pool": Case(lambda lib, n: lib.nn.MaxPool2d(2), IMAGES),
    "average-pool": Case(lambda lib, n: lib.nn.AvgPool2d(2), IMAGES),
    "global-pool": Case(_global_pool, IMAGES),
    "batch-norm-1d": Case(lambda lib, n: lib.nn.BatchNorm1d(n), ROWS),
    "batch-norm-2d": Case(lambda lib, n: lib.nn.BatchNorm2d(n), IMAGES, 1),
    "layer-norm": Case(lambda lib, n: lib.nn.LayerNorm(n), ROWS),
    "rms-norm": Case(lambda lib, n: lib.nn.RMSNorm(n), ROWS),
    "dropout": Case(lambda lib, n: lib.nn.Dropout(0.3), ROWS),
    "lstm": Case(lambda lib, n: lib.nn.LSTM(n, n, batch_first=True), SEQUENCES, apply=_first),
    "gru": Case(lambda lib, n: lib.nn.GRU(n, n, batch_first=True), SEQUENCES, apply=_first),
    "attention": Case(
        _attention, ((2, 2, 16, 16), (8, 8, 256, 64)), apply=lambda layer, x: layer(x, x, x)
    ),
    "multihead-attention": Case(
        lambda lib, n: lib.nn.MultiheadAttention(n, _heads(n), batch_first=True),
        SEQUENCES,
        apply=lambda layer, x: layer(x, x, x, need_weights=False)[0],
    ),
    "relu": Case(lambda lib, n: lib.nn.ReLU(), ROWS),
    "gelu": Case(lambda lib, n: lib.nn.GELU(), ROWS),
    "sigmoid": Case(lambda lib, n: lib.nn.Sigmoid(), ROWS),
    "tanh": Case(lambda lib, n: lib.nn.Tanh(), ROWS),
    "softmax": Case(lambda lib, n: _function(lib, lambda x: lib.F.softmax(x, -1)), ROWS),
    "flatten": Case(lambda lib, n: lib.nn.Flatten(), IMAGES),
}


def _setup(case: Case, shape: Shape, dtype: str, system: str) -> Call:
    library = stillframe() if system in (OURS, OUR_EAGER) else pytorch()
    layer = library.model(lambda library: case.build(library, shape[case.width_axis]), dtype)
    rng, leaves = np.random.default_rng(0), list(layer.parameters())
    if case.takes_tokens:
        x = library.tensor(rng.integers(VOCABULARY, size=shape[:-1]))
    else:
        x = library.tensor(rng.standard_normal(shape).astype(dtype))
        x.requires_grad = True
        leaves.append(x)
    forward = partial(case.apply, layer)
    incoming = library.tensor(rng.standard_normal(tuple(forward(x).shape)).astype(dtype))
    forward = compile_for(system, forward)

    def both_ways() -> Any:
        for leaf in leaves:
            leaf.grad = None
        y = forward(x)
        y.backward(incoming)
        return y.detach(), [leaf.grad for leaf in leaves]

    return sf.to_static(both_ways) if system == OURS else both_ways


def _statistics(values: Any) -> Any:
    """The libraries draw different masks, so compare the share that is kept, and its scale."""
    return np.array([np.mean(values != 0), values.std()])


def rows(settings: Settings) -> Iterator[Row]:
    for name, case in CASES.items():
        for size, usual in zip(("small", "large"), case.shapes):
            shape = tuple(map(settings.fixed, usual))
            setups: Setups = {
                system: partial(_setup, case, shape, settings.dtype, system)
                for system in (OURS, OUR_EAGER, TORCH_COMPILE, TORCH_EAGER)
            }
            row = Row(f"{name}-{size}", f"forward and backward on {shape}", setups)
            yield replace(row, digest=_statistics, tolerance=0.08) if name == "dropout" else row
