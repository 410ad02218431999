"""Layers and losses give PyTorch's values and gradients, eagerly and as one graph."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose

import stillframe as sf
import stillframe.nn.functional as F
from stillframe import nn

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

# Relative to the largest expected element. The reference is float64 on the same rounded inputs.
TOLERANCE = {np.float16: 2e-3, np.float32: 1e-5, np.float64: 1e-12}
RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape)


def chances(*shape):
    return RANDOM.uniform(0.05, 0.95, shape)


class Fixed:
    """A floating argument that has no gradient."""

    def __init__(self, array):
        self.array = array


def convert(value, make):
    if isinstance(value, tuple | list):
        return tuple(convert(item, make) for item in value)
    if isinstance(value, dict):
        names = {"axis": "dim"} if make.__name__ == "theirs" else {}
        return {names.get(name, name): convert(item, make) for name, item in value.items()}
    if isinstance(value, Fixed):
        return make(value.array, False)
    return make(value, value.dtype.kind == "f") if isinstance(value, np.ndarray) else value


def flat(value):
    if isinstance(value, tuple | list | dict):
        items = value.values() if isinstance(value, dict) else value
        return [leaf for item in items for leaf in flat(item)]
    return [value] if isinstance(value, sf.Tensor | torch.Tensor) else []


def makers(dtype):
    def ours(array, tracked):
        return sf.to_tensor(array, dtype if array.dtype.kind == "f" else None, None, tracked)

    def theirs(array, tracked):
        rounded = array.astype(dtype).astype(float) if array.dtype.kind == "f" else array
        return torch.tensor(rounded, requires_grad=tracked)

    return ours, theirs


def assert_close(found, expected, dtype, label):
    found, expected = found.detach().numpy(), expected.detach().numpy()
    assert found.shape == expected.shape, label
    assert found.dtype == (dtype if expected.dtype.kind == "f" else expected.dtype), label
    scale = max(np.abs(expected).max(initial=0), 1)
    assert_allclose(found, expected, rtol=0, atol=TOLERANCE[dtype] * scale, err_msg=label)


def compare(function, reference, args, kwargs, dtype, call=lambda f, *a, **k: f(*a, **k)):
    """Values, gradients and state, run eagerly and with the backward pass in the graph."""
    ours, theirs = makers(dtype)
    given = convert(args, theirs), convert(kwargs, theirs)
    expected = flat(call(reference, *given[0], **given[1]))
    seeds = [np.random.default_rng(1).standard_normal(tuple(each.shape)) for each in expected]
    sum((out * theirs(seed, False)).sum() for out, seed in zip(expected, seeds)).backward()

    def step(function, args, kwargs, seeds):
        result = call(function, *args, **kwargs)
        outputs = []
        for part in result if isinstance(result, tuple) else [result]:
            outputs += part if isinstance(part, tuple) else [] if part is None else [part]
        sum((out * seed).sum() for out, seed in zip(outputs, seeds)).backward()
        return [out.detach() for out in outputs]

    for mode, run in (("eager", step), ("compiled", sf.to_static(step, full_graph=True))):
        subject, inputs = copy.deepcopy(function), (convert(args, ours), convert(kwargs, ours))
        with sf.translation_cache():
            outputs = run(subject, *inputs, [ours(seed, False) for seed in seeds])
        for at, pair in enumerate(zip(outputs, expected, strict=True)):
            assert_close(*pair, dtype, f"{mode} output {at}")
        leaves = dict(enumerate(zip(flat(inputs), flat(given), strict=True)))
        if isinstance(subject, nn.Layer):
            parameters = dict(reference.named_parameters())
            leaves |= {name: (x, parameters[name]) for name, x in subject.named_parameters()}
            for name, value in reference.state_dict().items():
                assert_close(subject.state_dict()[name], value, dtype, f"{mode} {name}")
        for name, (leaf, twin) in leaves.items():
            assert (leaf.grad is None) == (twin.grad is None), name
            if twin.grad is not None:
                assert_close(leaf.grad, twin.grad, dtype, f"{mode} gradient of {name}")


def twins(name, args, kwargs, dtype):
    """Our layer and PyTorch's, with one random state."""
    ours, theirs = makers(dtype)
    layer = getattr(nn, name)(*args, **convert(kwargs, ours)).to(dtype)
    reference = getattr(torch.nn, name)(*args, **convert(kwargs, theirs)).double()
    assert list(layer.state_dict()) == list(reference.state_dict())
    rng = np.random.default_rng(2)
    state = {
        key: theirs(
            rng.uniform(0.1 if "var" in key or "Loss" in name else -0.6, 0.6, tuple(value.shape)),
            False,
        )
        if value.is_floating_point()
        else value + 3
        for key, value in reference.state_dict().items()
    }
    reference.load_state_dict(state)
    layer.load_state_dict({key: value.numpy() for key, value in state.items()})
    return layer, reference


class Case:
    def __init__(self, name, *args, **kwargs):
        self.name, self.settings, self.training = name, (args, kwargs), True

    def on(self, *args, **kwargs):
        self.inputs = args, kwargs
        return self

    def eval(self):
        self.training = False
        return self

    def check(self, dtype):
        layer, reference = twins(self.name, *self.settings, dtype)
        compare(layer.train(self.training), reference.train(self.training), *self.inputs, dtype)


def by_name(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


IMAGES, SIGNALS, STEPS = normal(2, 4, 7, 6), normal(2, 4, 9), normal(3, 2, 4)
SPREAD = np.array([[-30, -6, -3.5, -1, -0.3], [0, 0.4, 1, 2.5, 6], [7, 25, -2, 1.5, 4]], float)
SCORES, LABELS = normal(5, 4), np.array([0, 3, -100, 1, 3])
ACTIVATIONS = "ReLU ReLU6 LeakyReLU ELU SELU SiLU Mish Sigmoid LogSigmoid Tanh Hardtanh"
CLASS_WEIGHT = Fixed(chances(4))
FORBIDDEN = np.triu(np.ones((3, 5), bool), 2)
PADDING = np.array([[False] * 5, [False] * 3 + [True] * 2])

# These run in every precision.
MAIN = [
    Case("Linear", 4, 3).on(STEPS),
    Case("Embedding", 5, 3, padding_idx=-1).on(np.array([[0, 4, 2], [2, 2, 1]])),
    Case("Conv1d", 4, 6, 3, stride=2, padding=2, dilation=2, groups=2).on(SIGNALS),
    Case("Conv2d", 4, 5, 3, padding=1).on(IMAGES),
    Case("MaxPool2d", 3, 2, 1).on(IMAGES),
    Case("AvgPool2d", 3, 2, 1, ceil_mode=True).on(IMAGES),
    Case("AdaptiveAvgPool2d", (3, 4)).on(IMAGES),
    Case("BatchNorm2d", 4).on(IMAGES),
    Case("LayerNorm", 4).on(STEPS),
    Case("RMSNorm", 4, eps=1e-6).on(STEPS),
    Case("LSTM", 4, 3).on(STEPS),
    Case("GRU", 4, 3).on(STEPS),
    Case("MultiheadAttention", 4, 2).on(STEPS, normal(5, 2, 4), normal(5, 2, 4)),
    Case("GELU").on(SPREAD),
    Case("Softmax", axis=0).on(SPREAD),
    Case("CrossEntropyLoss").on(SCORES, LABELS),
    Case("BCEWithLogitsLoss").on(SPREAD, chances(3, 5)),
]

VARIANTS = [
    Case("Conv1d", 4, 2, 4, padding="same", bias=False).on(SIGNALS[0]),
    Case("Conv2d", 4, 6, (3, 2), (2, 1), (1, 2), (1, 2), groups=2).on(IMAGES),
    Case("Conv2d", 4, 4, 3, groups=4, padding="valid").on(IMAGES[0]),
    Case("Conv2d", 4, 3, 1, stride=2, bias=False).on(IMAGES),
    Case("Conv2d", 4, 3, (7, 6)).on(IMAGES),
    Case("MaxPool1d", 2, 3, 1, 2, ceil_mode=True).on(SIGNALS),
    Case("MaxPool2d", 2).on(np.round(normal(3, 4, 6))),
    Case("MaxPool2d", 2, 2, 1, ceil_mode=True).on(np.round(IMAGES)),
    Case("MaxPool2d", 8, 3, ceil_mode=True).on(IMAGES),
    Case("AvgPool1d", 3).on(SIGNALS),
    Case("AvgPool2d", (3, 2), 2, 1, count_include_pad=False).on(IMAGES),
    Case("AvgPool2d", 2, divisor_override=3).on(IMAGES),
    Case("AdaptiveAvgPool1d", 12).on(SIGNALS),
    Case("AdaptiveAvgPool2d", 1).on(IMAGES),
    Case("AdaptiveAvgPool2d", (None, 3)).on(IMAGES[0]),
    Case("AdaptiveMaxPool1d", 4).on(SIGNALS),
    Case("AdaptiveMaxPool2d", (3, 2)).on(np.round(IMAGES)),
    Case("BatchNorm1d", 4, momentum=None).on(SCORES),
    Case("BatchNorm1d", 4, affine=False, track_running_stats=False).on(SIGNALS).eval(),
    Case("BatchNorm2d", 4).on(IMAGES).eval(),
    Case("LayerNorm", (2, 4), bias=False).on(STEPS),
    Case("RMSNorm", [2, 4], elementwise_affine=False).on(STEPS),
    Case("GroupNorm", 2, 4).on(IMAGES),
    Case("Dropout").on(STEPS).eval(),
    Case("Flatten").on(IMAGES),
    Case("Identity", 3).on(STEPS),
    Case("LSTMCell", 4, 3).on(SCORES, (normal(5, 3), normal(5, 3))),
    Case("GRUCell", 4, 3, bias=False).on(SCORES[0]),
    Case("LSTM", 4, 3, 2, batch_first=True).on(STEPS, (normal(2, 3, 3), normal(2, 3, 3))),
    Case("LSTM", 4, 3, bidirectional=True).on(normal(20, 2, 4)),
    Case("GRU", 4, 3, 2, bidirectional=True, bias=False).on(normal(18, 4), normal(4, 3)),
    Case("MultiheadAttention", 4, 2, kdim=3, vdim=6, batch_first=True).on(
        normal(2, 3, 4), normal(2, 5, 3), normal(2, 5, 6), PADDING, attn_mask=FORBIDDEN
    ),
    Case("MultiheadAttention", 4, 2, bias=False).on(
        normal(3, 4), SCORES, SCORES, attn_mask=normal(2, 3, 5), average_attn_weights=False
    ),
    *(Case(name).on(SPREAD) for name in ACTIVATIONS.split()),
    Case("GELU", "tanh").on(SPREAD),
    Case("Softplus", 2.0, 5.0).on(SPREAD),
    Case("Hardswish").on(SPREAD),
    Case("PReLU", 4).on(SIGNALS),
    Case("GLU", axis=1).on(SIGNALS),
    Case("LogSoftmax", axis=1).on(SIGNALS),
    Case("MSELoss", reduction="sum").on(SCORES, normal(5, 4)),
    Case("L1Loss").on(SCORES, normal(5, 4)),
    Case("HuberLoss", delta=0.7, reduction="none").on(SCORES, normal(5, 4)),
    Case("SmoothL1Loss", beta=0.5).on(SCORES, normal(5, 4)),
    Case("KLDivLoss", reduction="batchmean").on(SCORES, Fixed(np.maximum(normal(5, 4), 0))),
    Case("KLDivLoss", reduction="sum", log_target=True).on(SCORES, normal(5, 4)),
    Case("NLLLoss", weight=CLASS_WEIGHT, ignore_index=3).on(SCORES, np.array([0, 3, 2, 1, 3])),
    Case("CrossEntropyLoss", weight=CLASS_WEIGHT, label_smoothing=0.2).on(SCORES, LABELS),
    Case("CrossEntropyLoss", weight=CLASS_WEIGHT, label_smoothing=0.1).on(
        SIGNALS, chances(2, 4, 9)
    ),
    Case("BCELoss", weight=CLASS_WEIGHT).on(chances(5, 4), Fixed(chances(5, 4))),
    Case("BCEWithLogitsLoss", pos_weight=CLASS_WEIGHT).on(SCORES, Fixed(chances(5, 4))),
]


@pytest.mark.parametrize("dtype", TOLERANCE)
@by_name(MAIN)
def test_in_every_precision(case, dtype):
    case.check(dtype)


@by_name(VARIANTS)
def test_variants(case):
    case.check(np.float64)


def test_hardsigmoid():
    # PyTorch's gradient has only the precision of float32.
    Case("Hardsigmoid").on(SPREAD).check(np.float32)


def test_causal_self_attention():
    def attend(layer, x, mask):
        return layer(x, x, x, need_weights=False, attn_mask=mask, is_causal=True)

    pair = twins("MultiheadAttention", (4, 2), {}, np.float64)
    compare(*pair, (STEPS, np.triu(np.ones((3, 3), bool), 1)), {}, np.float64, attend)


@pytest.mark.parametrize(
    ("heads", "options"),
    [
        (4, {}),
        (4, {"is_causal": True, "scale": 0.3}),
        (4, {"attn_mask": np.tril(np.ones((3, 5), bool), -1)}),  # the first query sees nothing
        (4, {"attn_mask": normal(2, 1, 3, 5)}),
        (2, {"enable_gqa": True}),
    ],
)
def test_scaled_dot_product_attention(heads, options):
    args = normal(2, 4, 3, 6), normal(2, heads, 5, 6), normal(2, heads, 5, 2)
    reference = torch.nn.functional.scaled_dot_product_attention
    compare(F.scaled_dot_product_attention, reference, args, options, np.float64)


@pytest.mark.parametrize(
    ("case", "shapes"),
    [
        (Case("Conv2d", 2, 3, 3, 2, 1), [(n, 2, n + 3, 2 * n + 1) for n in range(2, 7)]),
        (Case("MaxPool2d", 3, 2, 1), [(n, 2, n + 3, 2 * n + 1) for n in range(2, 7)]),
        (Case("BatchNorm1d", 3), [(n, 3) for n in range(2, 7)]),
        (Case("GRU", 2, 3), [(n + 17, n, 2) for n in range(2, 7)]),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_changing_sizes_share_a_translation(case, shapes):
    layer, reference = twins(case.name, *case.settings, np.float64)
    compiled = sf.to_static(layer, full_graph=True)
    with sf.translation_cache() as cache:
        for shape in shapes:
            x, twin = (make(np.random.default_rng(3).random(shape), True) for make in makers(float))
            found, expected = flat(compiled(x))[0], flat(reference(twin))[0]
            (found**3).sum().backward()
            (expected**3).sum().backward()
            assert_close(found, expected, np.float64, f"output for {shape}")
            assert_close(x.grad, twin.grad, np.float64, f"gradient for {shape}")
        assert cache.translate_count == 2
