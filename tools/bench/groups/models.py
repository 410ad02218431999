"""The models that are trained: once for stillframe and PyTorch, and once for JAX."""

import itertools
from typing import Any

from tools.bench.groups import training
from tools.bench.groups.training import Problem
from tools.bench.peers import Library
from tools.bench.row import Row, Settings

CLASSES = 10


def _linear(params: Any, name: str, x: Any) -> Any:
    return x @ params[f"{name}.weight"] + params[f"{name}.bias"]


def _labelled(*shape: int) -> Any:
    return lambda rng: (rng.standard_normal(shape), rng.integers(CLASSES, size=shape[0]))


def _step_flops(products: list[int], trains_input: bool = False) -> int:
    """From each layer's forward multiply-adds. Backward repeats them for weights and for inputs."""
    return 2 * (3 * sum(products) - (0 if trains_input else products[0]))


def mlp(settings: Settings, name: str, widths: tuple[int, ...], batch: int) -> Row:
    sizes = (*(settings.size(width, among=3) for width in widths), CLASSES)
    batch = settings.size(batch, among=3)

    def build(library: Library) -> Any:
        nn = library.nn
        stack = [
            each for pair in itertools.pairwise(sizes) for each in (nn.Linear(*pair), nn.ReLU())
        ]
        return nn.Sequential(*stack[:-1])

    def forward(jax: Any, params: Any, x: Any) -> Any:
        for at in range(len(widths)):
            x = _linear(params, str(2 * at), jax.nn.relu(x) if at else x)
        return x

    problem = Problem(build, forward, _labelled(batch, sizes[0]), settings)
    flops = _step_flops([batch * m * n for m, n in itertools.pairwise(sizes)])
    return training.row(name, f"{'-'.join(map(str, sizes))}, batch {batch}", problem, flops)


def lstm(settings: Settings) -> Row:
    batch, steps = settings.size(12, among=3), settings.fixed(30)
    features, hidden = settings.size(8, among=3), settings.size(48, among=3)

    def build(library: Library) -> Any:
        class Model(library.Layer):
            def __init__(self) -> None:
                super().__init__()
                self.lstm = library.nn.LSTM(features, hidden, batch_first=True)
                self.head = library.nn.Linear(hidden, CLASSES)

            def forward(self, x: Any) -> Any:
                _, (last, _) = self.lstm(x)
                return self.head(last[0])

        return Model()

    def forward(jax: Any, params: Any, x: Any) -> Any:
        jnp, sigmoid = jax.numpy, jax.nn.sigmoid

        def cell(state: Any, driven: Any) -> Any:
            i, f, g, o = jnp.split(driven + state[0] @ params["lstm.weight_hh_l0"], 4, axis=1)
            memory = sigmoid(f) * state[1] + sigmoid(i) * jnp.tanh(g)
            return (sigmoid(o) * jnp.tanh(memory), memory), None

        bias = params["lstm.bias_ih_l0"] + params["lstm.bias_hh_l0"]
        driven = x.swapaxes(0, 1) @ params["lstm.weight_ih_l0"] + bias
        (last, _), _ = jax.lax.scan(cell, (jnp.zeros((batch, hidden), x.dtype),) * 2, driven)
        return _linear(params, "head", last)

    problem = Problem(build, forward, _labelled(batch, steps, features), settings)
    return training.row("lstm", f"{hidden} units, {steps} time steps, batch {batch}", problem)


def cnn(settings: Settings) -> Row:
    batch, side = settings.size(64, among=3), settings.fixed(28)
    narrow, wide = settings.size(16, among=3), settings.size(32, among=3)

    def build(library: Library) -> Any:
        nn = library.nn
        return nn.Sequential(
            *(nn.Conv2d(1, narrow, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(narrow, wide, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Linear(wide * (side // 4) ** 2, CLASSES)),
        )

    def forward(jax: Any, params: Any, x: Any) -> Any:
        x, layout = x.transpose(0, 2, 3, 1), ("NHWC", "HWIO", "NHWC")
        for name in "03":
            filters = params[f"{name}.weight"]
            x = jax.lax.conv_general_dilated(x, filters, (1, 1), "SAME", dimension_numbers=layout)
            x, half = jax.nn.relu(x + params[f"{name}.bias"]), x.shape[1] // 2
            x = x[:, : 2 * half, : 2 * half].reshape(batch, half, 2, half, 2, -1).max((2, 4))
        return _linear(params, "7", x.transpose(0, 3, 1, 2).reshape(batch, -1))

    problem = Problem(build, forward, _labelled(batch, 1, side, side), settings)
    description = f"{narrow} and {wide} filters on {side} by {side} pixels, batch {batch}"
    products = [
        9 * narrow * side**2,
        9 * narrow * wide * (side // 2) ** 2,
        wide * (side // 4) ** 2 * CLASSES,
    ]
    return training.row("cnn", description, problem, batch * _step_flops(products))


def transformer(settings: Settings) -> Row:
    batch, length = settings.size(16, among=3), settings.fixed(64)
    heads, vocabulary, blocks = settings.fixed(4), settings.fixed(256), 2
    width = heads * settings.size(32, among=3)

    def split(x: Any) -> Any:
        return x.reshape(batch, length, heads, -1).swapaxes(1, 2)

    def join(x: Any) -> Any:
        return x.swapaxes(1, 2).reshape(batch, length, width)

    def build(library: Library) -> Any:
        nn, attention = library.nn, library.F.scaled_dot_product_attention

        class Block(library.Layer):
            def __init__(self) -> None:
                super().__init__()
                self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
                self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
                self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
                self.gelu = nn.GELU(approximate="tanh")

            def forward(self, x: Any) -> Any:
                y = self.first(x)
                q, k, v = split(self.q(y)), split(self.k(y)), split(self.v(y))
                x = x + self.out(join(attention(q, k, v, is_causal=True)))
                return x + self.down(self.gelu(self.up(self.second(x))))

        class Model(library.Layer):
            def __init__(self) -> None:
                super().__init__()
                self.embedding = nn.Embedding(vocabulary, width)
                self.blocks = nn.Sequential(*(Block() for _ in range(blocks)))
                self.head = nn.Linear(width, vocabulary)

            def forward(self, tokens: Any) -> Any:
                return self.head(self.blocks(self.embedding(tokens)).reshape(-1, width))

        return Model()

    def forward(jax: Any, params: Any, tokens: Any) -> Any:
        jnp = jax.numpy

        def norm(name: str, x: Any) -> Any:
            x = x - x.mean(-1, keepdims=True)
            x = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5)
            return x * params[f"{name}.weight"] + params[f"{name}.bias"]

        x, earlier = params["embedding.weight"][tokens], jnp.tri(length, dtype=bool)
        for block in (f"blocks.{at}" for at in range(blocks)):
            y = norm(f"{block}.first", x)
            q, k, v = (split(_linear(params, f"{block}.{name}", y)) for name in "qkv")
            scores = jnp.where(earlier, q @ k.mT * (width // heads) ** -0.5, -jnp.inf)
            x = x + _linear(params, f"{block}.out", join(jax.nn.softmax(scores) @ v))
            y = _linear(params, f"{block}.up", norm(f"{block}.second", x))
            x = x + _linear(params, f"{block}.down", jax.nn.gelu(y))
        return _linear(params, "head", x.reshape(-1, width))

    def text(rng: Any) -> Any:
        tokens = rng.integers(vocabulary, size=(batch, length + 1))
        return tokens[:, :-1].copy(), tokens[:, 1:].flatten()

    description = f"{blocks} blocks of width {width}, {length} tokens, batch {batch}"
    # For one token, which attends to half of the text on average.
    products = [blocks * width * (12 * width + length + 1), width * vocabulary]
    flops = batch * length * _step_flops(products, trains_input=True)
    return training.row("transformer", description, Problem(build, forward, text, settings), flops)
