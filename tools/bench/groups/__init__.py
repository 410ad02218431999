"""The groups of the benchmark, in order."""

from dataclasses import replace

from tools.bench.groups import functions, layers, models, plain, pretrained, tracing
from tools.bench.row import (
    AS_LAYER,
    NUMBA,
    NUMPY,
    ON_ARRAYS,
    OUR_EAGER,
    OURS,
    PEERS,
    PYTHON,
    TORCH_COMPILE,
    TORCH_EAGER,
    TRANSFORMERS,
    UNBROKEN,
    Group,
    Row,
    Settings,
    Speedup,
)


def _overhead(settings: Settings) -> list[Row]:
    mlp = replace(
        models.mlp(settings, "mlp-small", (64, 128), batch=32), flops=0
    )  # too few to count
    return [functions.tiny(settings), mlp, models.lstm(settings), functions.solver(settings)]


def _memory(settings: Settings) -> list[Row]:
    return [
        row(settings) for row in (functions.activations, functions.norm_softmax, functions.forces)
    ]


def _compute(settings: Settings) -> list[Row]:
    mlp = models.mlp(settings, "mlp-large", (784, 1024, 1024), batch=128)
    return [mlp, models.cnn(settings), models.transformer(settings)]


_EAGER = Speedup(OUR_EAGER, (TORCH_EAGER,))
_SPEEDUPS = (*(Speedup(form, PEERS) for form in (OURS, ON_ARRAYS, AS_LAYER)), _EAGER)
_OVER_PYTORCH = (Speedup(OURS, (TORCH_EAGER,)), Speedup(OURS, (TORCH_COMPILE,)), _EAGER)

GROUPS = [
    Group("numpy", plain.rows, (NUMPY,), (Speedup(OURS, (NUMPY,)), Speedup(OURS, (NUMBA,)))),
    Group("tracing", tracing.rows, (NUMPY, PYTHON, UNBROKEN), notes=tracing.notes),
    Group("overhead", _overhead, (TORCH_EAGER,), _SPEEDUPS, on_request=(NUMPY,), core=True),
    Group("memory", _memory, (TORCH_EAGER,), _SPEEDUPS, on_request=(NUMPY,), core=True),
    Group("compute", _compute, (TORCH_EAGER,), _SPEEDUPS, on_request=(NUMPY,), core=True),
    Group("models", pretrained.rows, (TORCH_EAGER, TRANSFORMERS), (Speedup(OURS, PEERS),)),
    Group("layers", layers.rows, (TORCH_EAGER,), _OVER_PYTORCH, on_request=(TORCH_COMPILE,)),
]
