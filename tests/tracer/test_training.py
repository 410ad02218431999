"""Compiled training follows eager training, step for step."""

import tracemalloc
import weakref

import numpy as np
import pytest

import stillframe as sf
import stillframe.nn.functional as F
from stillframe import nn, optim
from stillframe.runtime import backends
from stillframe.testing.comparison import assert_same

OPTIMIZERS = {
    "sgd": lambda parameters: optim.SGD(parameters, lr=0.1),
    "momentum": lambda parameters: optim.SGD(parameters, lr=0.1, momentum=0.9),
    "adam": lambda parameters: optim.Adam(parameters, lr=0.01),
}


@pytest.fixture(params=["native", "array"])
def backend(request):
    return request.param


@pytest.fixture
def cache():
    with sf.translation_cache() as fresh:
        yield fresh


def unchanged(function):
    return function


def train(optimizer, wrap_step=unchanged, wrap_model=unchanged, sizes=(16,) * 6):
    sf.seed(0)
    model = nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 3))
    opt, forward = OPTIMIZERS[optimizer](model.parameters()), wrap_model(model)

    @wrap_step
    def step(x, y):
        opt.zero_grad()
        loss = F.cross_entropy(forward(x), y)
        loss.backward()
        opt.step()
        return loss

    rng, losses = np.random.default_rng(0), []
    for size in sizes:
        x = rng.normal(size=(size, 6)).astype(np.float32)
        losses.append(step(sf.to_tensor(x), sf.to_tensor(x[:, :3].argmax(axis=1))))
    return losses, list(model.parameters())


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_whole_step_is_one_graph(cache, backend, optimizer):
    compiled = train(optimizer, wrap_step=sf.to_static(backend=backend, full_graph=True))
    assert_same(compiled, train(optimizer), "training")
    assert len(cache.graphs) == cache.translate_count <= 3 <= cache.hit_count


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_compiled_layer_with_backward_outside(cache, backend, optimizer):
    compiled = train(optimizer, wrap_model=sf.to_static(backend=backend, full_graph=True))
    assert_same(compiled, train(optimizer), "training")
    assert (cache.translate_count, cache.hit_count) == (1, 5)


@pytest.mark.parametrize("wrapped", ["wrap_step", "wrap_model"])
def test_batches_of_changing_size(cache, backend, wrapped):
    sizes = (16, 9, 20, 7, 32, 5)
    wrap = {wrapped: sf.to_static(backend=backend, full_graph=True)}
    assert_same(train("sgd", sizes=sizes, **wrap), train("sgd", sizes=sizes), "training")
    assert cache.translate_count <= 3


def gradients(function, sign=1, inside=False, wrap=unchanged):
    """The loss, and the leaves with their gradients, after two passes that accumulate."""
    x = sf.to_tensor([0.5 * sign, 1.0 * sign, 2.0 * sign], requires_grad=True)
    w = sf.to_tensor([1.5, -0.5, 0.25], requires_grad=True)
    for _ in range(2):
        loss = wrap(with_backward if inside else call)(function, x, w)
        if not inside:
            loss.backward()
    return loss, x, w


def call(function, x, w):
    return function(x, w)


def with_backward(function, x, w):
    loss = function(x, w)
    loss.backward()
    return loss


@sf.capture_control_flow
def two_arms(x, w):
    h = x * w
    if x.sum() > 0:
        return sf.tanh(h).sum()
    return (h * h * w).mean()


@sf.capture_control_flow
def nested_arms(x, w):
    h = sf.exp(x) * w
    if x.min() > 0:
        h = sf.log(x) * h if w.sum() > 0 else h / x
    return (h * h).sum()


@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize("function", [two_arms, nested_arms])
def test_gradients_through_captured_branches(cache, backend, function, inside):
    wrap, counts = sf.to_static(backend=backend, full_graph=True), []
    for sign in (1, -1):
        assert_same(gradients(function, sign, inside, wrap), gradients(function, sign, inside), "")
        counts.append(cache.translate_count)
    assert counts[0] == counts[1] == len(cache.graphs)


def test_an_arm_not_taken_gives_its_parameter_no_gradient(cache, backend):
    @sf.capture_control_flow
    def function(x, w):
        return (x * w).sum() if x.sum() > 0 else (x * x).sum()

    actual = gradients(function, -1, wrap=sf.to_static(backend=backend, full_graph=True))
    assert actual[2].grad is None
    assert_same(actual, gradients(function, -1), "")


@pytest.mark.parametrize("inside", [True, False])
def test_the_tape_lives_across_a_break(cache, backend, inside):
    def function(x, w):
        h = sf.tanh(x * w)
        view = h[1:]
        scale = h.sum().item()
        return (h * w).sum() * scale + (view * x[:-1]).sum()

    actual = gradients(function, 1, inside, sf.to_static(backend=backend))
    assert_same(actual, gradients(function, 1, inside), "")
    assert len(cache.graphs) >= 2 and cache.graph_breaks


@pytest.mark.parametrize("inside", [True, False])
def test_a_saved_value_overwritten_inside_is_an_error(cache, backend, inside):
    def function(x, w):
        h = sf.exp(x * w)
        h += 1
        return h.sum()

    for wrap in (unchanged, sf.to_static(backend=backend)):
        with pytest.raises(RuntimeError, match="overwritten in place"):
            gradients(function, 1, inside, wrap)
    assert cache.graphs


def test_a_saved_argument_overwritten_outside_is_an_error(backend):
    x, w = sf.ones([3]), sf.ones([3], requires_grad=True)
    loss = sf.to_static(lambda x, w: (x * w).sum(), backend, full_graph=True)(x, w)
    x += 1
    with pytest.raises(RuntimeError, match="overwritten in place"):
        loss.backward()


def test_each_call_keeps_its_own_saved_values(backend):
    def function(x, w):
        return sf.tanh(x * w)

    def thrice(step):
        return lambda x, w: step(step(step(x, w), w), w).sum()

    compiled = sf.to_static(function, backend, full_graph=True)
    assert_same(gradients(thrice(compiled)), gradients(thrice(function)), "")


def test_old_gradients_are_freed_before_the_step_runs():
    weight = sf.ones(1_000_000, requires_grad=True)

    @sf.to_static(full_graph=True)
    def step():
        weight.grad = None
        (weight * weight).sum().backward()

    step()
    tracemalloc.start()
    try:
        step()
        tracemalloc.reset_peak()
        step()
        assert tracemalloc.get_traced_memory()[1] < 1.5 * weight.nbytes
    finally:
        tracemalloc.stop()


def test_a_step_that_fails_before_clearing_keeps_the_gradients():
    weight = sf.ones(3, requires_grad=True)
    weight.grad = sf.ones(3)

    @sf.to_static
    def step(at):
        loss = weight[at].sum()
        weight.grad = None
        loss.backward()

    with pytest.raises(IndexError):
        step(sf.to_tensor([7]))
    assert weight.grad.tolist() == [1, 1, 1]


def test_the_loss_and_the_update_of_a_compiled_model_are_compiled(monkeypatch):
    def train(compile):
        sf.seed(0)
        model, x, y = sf.nn.Linear(5, 3), sf.randn((8, 5)), sf.arange(8) % 3
        forward, opt, losses = compile(model), sf.optim.Adam(model.parameters(), 0.1), []
        for _ in range(4):
            opt.zero_grad()
            losses.append(sf.nn.functional.cross_entropy(forward(x), y))
            losses[-1].backward()
            opt.step()
        return [loss.item() for loss in losses]

    built, original = [], backends.build
    monkeypatch.setattr(backends, "build", lambda *args: built.append(args) or original(*args))
    expected = train(lambda model: model)
    assert not built
    with sf.translation_cache() as cache:
        np.testing.assert_allclose(train(sf.to_static), expected, rtol=1e-5)
    assert cache.translate_count == 1
    assert sum(bool(graph.writes) for graph, *_ in built) == 1
    assert train(sf.to_static) == train(sf.to_static)
    logits = sf.to_static(sf.nn.Linear(5, 3))(sf.ones((2, 5)))
    assert "compiled" in repr(sf.nn.functional.mse_loss(logits, sf.ones((2, 3))).grad_fn)


def test_an_optimizer_that_has_compiled_its_update_is_freed():
    weight = sf.ones(1 << 16, requires_grad=True)
    opt = sf.optim.SGD([weight], 0.5)
    opt.minimize(weight.sum())
    assert set(weight.tolist()) == {0.5}
    alive = weakref.ref(weight)
    del opt, weight
    assert alive() is None


@pytest.mark.parametrize("compile", [lambda function: function, sf.to_static])
def test_the_float16_gradient_of_indexing_sums_in_float32(compile):
    weight = sf.ones(2, sf.float16, requires_grad=True)
    compile(lambda at: weight[at].astype(sf.float32).sum().backward())(sf.zeros(5000, sf.int64))
    assert weight.grad.tolist() == [5000, 0]


class Tagged(sf.nn.Parameter):
    share = 1.0

    def shared(self):
        return self * self.share


class Counting(Tagged):
    sums = 0

    def sum(self):
        self.sums += 1
        return super().sum()


@pytest.mark.parametrize("kind", [Tagged, Counting])
def test_a_subclass_of_parameter_trains(kind, monkeypatch):
    def train(compile):
        weight = kind(sf.ones(3))
        opt = sf.optim.SGD([weight], 0.125)

        @compile
        def step(x):
            opt.zero_grad()
            ((x * weight.shared()).sum() + weight.sum()).backward()
            opt.step()

        for share in (1.0, 1.0, 3.0, 2.0):
            monkeypatch.setattr(Tagged, "share", share)
            step(sf.ones(3))
        return weight.tolist(), weight.grad.tolist(), getattr(weight, "sums", None)

    with sf.translation_cache() as cache:
        assert train(sf.to_static) == train(lambda step: step)
    assert bool(cache.graph_breaks) == (kind is Counting)


@pytest.mark.parametrize("kind", [Tagged, Counting])
def test_a_subclass_of_parameter_is_made_in_a_compiled_function(kind):
    made, total = sf.to_static(lambda x: (weight := kind(x * 2), weight.sum()))(sf.ones(3))
    assert type(made) is kind and made.tolist() == [2, 2, 2]
    total.backward()
    assert made.grad.tolist() == [1, 1, 1]
    assert getattr(made, "sums", 1) == 1


def test_backward_into_two_earlier_results_breaks_with_its_reason():
    weight = sf.ones(2, requires_grad=True)
    with sf.translation_cache() as cache:
        sf.to_static(lambda a, b: (a * b).sum().backward())(weight * 2, weight * 3)
    assert [each.kind for each in cache.graph_breaks] == ["outer-tape"]
    assert weight.grad.tolist() == [12, 12]
