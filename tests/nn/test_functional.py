"""What a comparison with PyTorch does not show: randomness, plain arrays, precision and errors."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import stillframe as sf
import stillframe.nn.functional as F
from stillframe import nn


def ones(*shape):
    return sf.ones(shape)


def test_dropout_keeps_the_mean_and_draws_one_stream_in_both_modes():
    layer, results = nn.Dropout(0.25), []
    for run in (layer, sf.to_static(layer, full_graph=True)):
        sf.seed(0)
        x = sf.ones(4000, requires_grad=True)
        first, second = run(x), run(x)
        first.sum().backward()
        assert_array_equal(x.grad, first.detach())
        assert (first != second).any() and abs((first == 0).mean().item() - 0.25) < 0.03
        assert_allclose(first.max().item(), 4 / 3)
        results.append(second.detach())
    assert_array_equal(*results)
    assert layer.eval()(x) is x
    assert not F.dropout(x, 1.0).any()


def test_dropout2d_drops_whole_channels():
    sf.seed(0)
    out = nn.Dropout2d()(ones(4, 8, 3, 3))
    assert set(out.sum((2, 3)).reshape(-1).tolist()) == {0, 18}


@pytest.mark.parametrize(
    ("make", "call"),
    [
        (lambda: nn.GRU(4, 4, 2, dropout=0.5), lambda layer, x: layer(x)[0]),
        (lambda: nn.MultiheadAttention(4, 2, 0.5), lambda layer, x: layer(x, x, x)[0]),
    ],
)
def test_inner_dropout_follows_the_mode(make, call):
    layer, x = make(), sf.randn((5, 3, 4))
    assert (call(layer, x) != call(layer, x)).any()
    assert (call(layer.eval(), x) == call(layer, x)).all()


@pytest.mark.parametrize("compiled", [False, True])
def test_recomputation_replays_dropout_and_updates_statistics_once(compiled):
    def step(model, x, flag):
        with sf.recompute(flag):
            out = model(x)
        (out * out).sum().backward()

    states = []
    for flag in (False, True):
        sf.seed(0)
        model = nn.Sequential(
            nn.Conv2d(2, 3, 3, padding=1), nn.BatchNorm2d(3), nn.Dropout(), nn.MaxPool2d(3, 2)
        )
        (sf.to_static(step, full_graph=True) if compiled else step)(
            model, sf.randn((2, 2, 5, 5)), flag
        )
        states.append([model[0].weight.grad, *model.buffers()])
    for plain, recomputed in zip(*states):
        assert_array_equal(plain, recomputed)


def test_a_long_sequence_stays_a_loop():
    def size(steps):
        with sf.translation_cache() as cache:
            layer = nn.LSTM(2, 3, bidirectional=True)
            sf.to_static(layer, backend="array", full_graph=True)(ones(steps, 2, 2))
            return len(cache.graphs[0].nodes)

    assert size(40) == size(400)


@pytest.mark.parametrize(
    "function",
    [
        F.gelu,
        F.binary_tanh,
        lambda x: F.conv2d(x, x[:, :, :3, :2], x[:, 0, 0, 0], 2, 1),
        lambda x: F.max_pool2d(x, 3, 2, 1, True),
        lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
        lambda x: F.adaptive_avg_pool2d(x, 3),
        lambda x: F.layer_norm(x, 5),
        lambda x: F.batch_norm(x, None, None, training=True),
        lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    ],
)
def test_plain_arrays_give_what_tensors_give(function):
    x = np.random.default_rng(0).standard_normal((2, 3, 4, 5)).astype(np.float32)
    expected = function(sf.to_tensor(x)).numpy()
    for run in (function, sf.to_static(function, full_graph=True)):
        found = run(x)
        assert type(found) is np.ndarray
        assert_allclose(found, expected, atol=1e-5, strict=True)


def test_float16_sums_in_float32():
    # Counting in float16 stops at 2048.
    rows = sf.ones((5000, 2), np.float16)
    linear, table = nn.Linear(2, 2, dtype=np.float16), nn.Embedding(1, 2, dtype=np.float16)
    (linear(rows) + table(sf.zeros(5000, np.int64))).backward(rows)
    assert linear.bias.grad.tolist() == table.weight.grad[0].tolist() == [5000, 5000]
    assert F.rms_norm(rows * 1000, 2).tolist()[0] == [1, 1]  # whose squares overflow float16


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("index", [3, -1])
def test_an_index_outside_the_table_is_an_index_error(index, compiled):
    for function in (nn.Embedding(3, 2), lambda labels: F.cross_entropy(ones(2, 3), labels)):
        with pytest.raises(IndexError, match=f"must be from 0 to 2, but one is {index}"):
            (sf.to_static(function) if compiled else function)(sf.to_tensor([0, index]))


def test_an_empty_batch():
    model = nn.Sequential(nn.Conv2d(2, 3, 3, padding=1), nn.MaxPool2d(3, 2), nn.Flatten())
    for run in (model, sf.to_static(model, full_graph=True)):
        assert run(ones(0, 2, 5, 5)).shape == (0, 12)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, bool])
@pytest.mark.parametrize(
    "function",
    [
        lambda n: F.binary_cross_entropy(sf.full((3,), 0.3), n // 127),
        lambda n: F.mse_loss(n[::-1], n),
        lambda n: F.l1_loss(n[::-1], n),
        lambda n: F.rms_norm(n, 3),
        lambda n: F.gelu(n, "tanh"),
        F.hardsigmoid,
        F.softmax,
        F.log_softmax,
    ],
)
def test_small_integers_do_not_wrap_around(function, dtype):
    numbers = sf.to_tensor([0, 6, 127]).astype(dtype)
    expected = function(numbers.astype(np.float32)).numpy()
    assert_array_equal(function(numbers).numpy(), expected, strict=True)


@pytest.fixture
def uncompiled():
    sf.enable_to_static(False)
    yield
    sf.enable_to_static(True)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_long_sequence_compiles_its_loop_and_keeps_its_gradients(kind, uncompiled):
    layer = kind(2, 3, bidirectional=True, dtype=np.float64)

    def results(run):
        sf.seed(0)
        layer.zero_grad()
        x = sf.randn((37, 2, 2), np.float64, requires_grad=True)
        out = run(x)[0]
        out.backward(sf.randn(out.shape))
        return [out.detach(), x.grad, *(each.grad for each in layer.parameters())]

    expected = results(layer)
    assert not layer.weight_hh_l0.grad._is_native_gradient
    sf.enable_to_static(True)
    for run in (sf.to_static(layer, "array", full_graph=True), layer):
        for found, wanted in zip(results(run), expected):
            assert_allclose(found, wanted, atol=1e-13)
    assert layer.weight_hh_l0.grad._is_native_gradient


def test_a_long_sequence_has_a_second_derivative():
    layer, x = nn.GRU(1, 2, dtype=np.float64), sf.randn((20, 1), np.float64)
    slope = sf.grad(lambda scale: layer(x * scale)[0].sum())
    expected = (slope(np.float64(1 + 1e-5)) - slope(np.float64(1 - 1e-5))) / 2e-5
    assert_allclose(sf.grad(slope)(np.float64(1)).detach(), expected.detach(), rtol=1e-6)


def test_the_eager_backward_pass_of_a_sequence_is_not_quadratic(monkeypatch, uncompiled):
    sizes, original = [], sf.Tensor.__init__

    def counting(self, data):
        sizes.append(data.size)
        original(self, data)

    def elements(length):
        loss = nn.GRU(1, 8)(ones(length, 8, 1))[0].sum()
        sizes.clear()
        loss.backward()
        return sum(sizes)

    monkeypatch.setattr(sf.Tensor, "__init__", counting)
    assert 3 < elements(128) / elements(32) < 5


def test_a_certain_wrong_probability_has_a_finite_loss():
    assert F.binary_cross_entropy(sf.to_tensor([0.0, 1.0]), sf.to_tensor([1.0, 0.0])).item() == 100


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.Linear(3, 2)(ones(2, 4)), r"\(2, 4\) does not fit weight of shape \(2, 3\)"),
        (lambda: nn.Linear(-1, 2), "negative"),
        (lambda: nn.Embedding(3, 2, padding_idx=3), "outside a table of 3"),
        (lambda: nn.Conv2d(3, 4, 3)(ones(1, 2, 5, 5)), "does not fit input"),
        (lambda: nn.Conv2d(3, 4, 3)(ones(5, 5)), r"must be \(N, C, H, W\)"),
        (lambda: nn.Conv2d(3, 4, 3, dilation=3)(ones(1, 3, 5, 5)), "larger than the padded input"),
        (lambda: nn.Conv2d(3, 4, 3, groups=2), "2 groups"),
        (lambda: nn.Conv2d(3, 4, (3, 3, 3)), "kernel_size must be"),
        (lambda: nn.Conv1d(3, 4, 3, stride=0), "stride must be"),
        (lambda: nn.Conv1d(3, 4, 3, padding="full"), "padding must be"),
        (lambda: nn.Conv1d(3, 4, 3, 2, "same"), "needs a stride of 1"),
        (lambda: F.conv1d(ones(1, 1, 3), ones(2, 1, 1), ones(3)), "bias has shape"),
        (lambda: F.max_pool2d(ones(1, 1, 4, 4), 2, padding=2), "more than half"),
        (lambda: F.max_pool2d(ones(1, 1, 4, 4), 5), "larger than"),
        (lambda: F.adaptive_avg_pool2d(ones(1, 1, 4, 4), 0), "output_size"),
        (lambda: F.global_average_pooling(ones(2, 3)), r"\(N, C, ...\)"),
        (lambda: nn.BatchNorm2d(3)(ones(2, 3)), "takes 4 axes with 3 channels"),
        (lambda: nn.BatchNorm1d(3)(ones(1, 3)), "two values or more"),
        (lambda: F.batch_norm(ones(2, 3), None, None), "running statistics"),
        (lambda: nn.LayerNorm(3)(ones(3, 1)), "does not end in"),
        (lambda: nn.Dropout(1.5), "between 0 and 1"),
        (lambda: nn.LSTM(3, 2)(ones(4, 1, 2)), "3 features"),
        (lambda: nn.LSTM(3, 2)(ones(0, 1, 3)), "empty"),
        (lambda: nn.GRU(3, 2)(ones(4, 5, 3), ones(1, 1, 2)), r"needs \(1, 5, 2\)"),
        (lambda: nn.MultiheadAttention(5, 2), "2 heads"),
        (lambda: nn.MultiheadAttention(4, 2)(ones(3, 2, 4), *[ones(3, 1, 4)] * 2), "key has shape"),
        (lambda: F.scaled_dot_product_attention(ones(2, 3), ones(2, 4), ones(2, 4)), "must be"),
        (lambda: F.scaled_dot_product_attention(*[ones(2, 3)] * 4), "mask of shape"),
        (lambda: F.broadcast_like(ones(3), ones(2, 3), 0), "cannot expand"),
        (lambda: F.binary_cross_entropy(ones(3), ones(3), ones(3, 1)), "weight of shape"),
        (lambda: nn.BCEWithLogitsLoss(pos_weight=ones(3))(*[ones(3, 1)] * 2), "pos_weight of"),
        (lambda: F.gelu(ones(1), "fast"), "approximate"),
    ],
)
def test_misuse_is_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_compiled_layer_raises_the_same_error():
    with pytest.raises(ValueError, match="does not fit input"):
        sf.to_static(nn.Conv2d(3, 4, 3))(ones(1, 2, 5, 5))
