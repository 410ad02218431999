"""The rows of the benchmark, in order."""

from tools.bench import mlp, tiny

ROWS = [
    tiny.row("tiny-tensors", tensors=True),
    tiny.row("tiny-arrays", tensors=False),
    mlp.row("mlp-small", (64, 128, 10), batch=32),
    mlp.row("mlp-small-layer", (64, 128, 10), batch=32, whole_step=False),
    mlp.row("mlp-large", (784, 1024, 1024, 10), batch=128),
]
