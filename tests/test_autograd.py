"""`grad`, `custom_vjp` and `recompute`, eagerly and compiled."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import stillframe as sf
from stillframe import nn
from stillframe.kernels.cpu import support

MODES = {
    "eager": lambda f: f,
    "array": sf.to_static(backend="array", full_graph=True),
    "native": sf.to_static(full_graph=True),
}
X = np.array([0.5, -1.0, 2.0])


@pytest.fixture(params=MODES)
def jit(request):
    with sf.translation_cache():
        yield MODES[request.param]


def test_value_and_grad_of_nested_arguments(jit):
    def loss(params, unused, x):
        return (params["w"] * x).sum() ** 2 + params["rest"][0].sum()

    x = sf.to_tensor(X)
    params = {"w": sf.to_tensor(X), "rest": [sf.ones(2, np.float64)]}
    value, (grads, none) = jit(sf.value_and_grad(loss, (0, 1)))(params, x * 2, x)
    assert value.item() == 5.25**2 + 2 and not value.requires_grad
    assert_allclose(grads["w"], 2 * 5.25 * X)
    assert grads["rest"][0].tolist() == [1, 1] and none.tolist() == [0, 0, 0]
    assert not grads["w"].requires_grad and params["w"].grad is None


def test_higher_derivatives(jit):
    def f(x):
        return sf.sin(x) * sf.exp(x)

    x = sf.to_tensor(0.3, np.float64)
    assert_allclose(jit(sf.grad(sf.grad(f)))(x), 2 * np.cos(0.3) * np.exp(0.3))
    assert_allclose(
        jit(sf.grad(sf.grad(sf.grad(f))))(x), 2 * np.exp(0.3) * (np.cos(0.3) - np.sin(0.3))
    )


def test_a_gradient_penalty_reaches_the_parameters(jit):
    w = sf.to_tensor(X, requires_grad=True)
    penalty = jit(lambda x: (sf.grad(lambda x: ((w * x)[1:] ** 2).sum())(x) ** 2).sum())
    penalty(sf.to_tensor(X + 3)).backward()
    assert_allclose(w.grad, 16 * X**3 * (X + 3) ** 2 * [0, 1, 1])


def test_a_second_derivative_through_a_loop_is_right():
    def f(x):
        for _ in range(30):
            x = sf.sin(x)
        return x

    x, second = sf.to_tensor(0.3, np.float64), sf.grad(sf.grad(f))
    assert_allclose(sf.to_static(second)(x), second(x))
    assert_allclose(sf.grad(sf.to_static(f))(x), sf.grad(f)(x))
    with pytest.raises(NotImplementedError, match="second derivative"):
        sf.grad(sf.grad(sf.to_static(f)))(x)


def test_a_break_inside_a_differentiated_function():
    def f(x):
        y = x * x
        print(end="")
        return (y * x).sum()

    assert_allclose(sf.to_static(sf.grad(f))(sf.to_tensor(X)), 3 * X**2)


def test_grad_refuses_what_has_none():
    with pytest.raises(TypeError, match=r"has shape \(3,\)"):
        sf.grad(sf.sin)(sf.ones(3))
    with pytest.raises(TypeError, match="only floating"):
        sf.grad(sf.sum)(sf.arange(3))


@sf.custom_vjp
def clipped(x, limit):
    return x * x


clipped.defvjp(
    lambda x, limit: (x * x, (x, limit)),
    lambda saved, g: (sf.clip(2 * saved[0] * g, -saved[1], saved[1]), None),
)


@pytest.mark.parametrize("inside", [True, False])
def test_custom_vjp(jit, inside):
    def step(x, limit):
        y = (clipped(x, limit) * 3).sum()
        return y.backward() if inside else y

    for limit in (4.0, 7.0, 5.0):
        x = sf.to_tensor(X, requires_grad=True)
        y = jit(step)(x, limit)
        if not inside:
            y.backward()
        assert_allclose(x.grad, np.clip(6 * X, -limit, limit))


def test_a_rule_with_side_effects_has_them_in_the_backward_pass():
    seen, spy = [], sf.custom_vjp(lambda x: x)
    spy.defvjp(lambda x: (x, None), lambda _, g: (seen.append(g.sum().item()) or g,))
    x = sf.ones(3, requires_grad=True)
    y = sf.to_static(lambda x: (spy(x * 2) * 5).sum())(x)
    assert not seen
    y.backward()
    assert seen == [15] and x.grad.tolist() == [10] * 3


def test_new_tensors_take_the_innermost_flag(jit):
    def flags(old):
        with sf.recompute():
            made = [sf.zeros(2), old + 1, old.reshape(1, 3), old.detach()]
            with sf.recompute(False):
                made.append(old * 2)
            made.append(sf.randn(2))
        return [*made, old * 3], old.recompute, made[0].recompute

    made, *read = jit(flags)(sf.ones(3))
    assert [each.recompute for each in made] == [True] * 4 + [False, True, False]
    assert read == [False, True]


def test_the_flag_of_an_intermediate_and_after_an_exception():
    x = sf.ones(2, requires_grad=True)
    with pytest.raises(KeyError), sf.recompute():
        assert sf.from_numpy(X).recompute
        inner = sf.sin(x)
        raise KeyError
    y = sf.cos(inner)
    assert y.grad_fn.inputs[0].recompute and not y.recompute and not x.recompute


def chain(x, flag, keep_ends):
    for _ in range(8):
        with sf.recompute(flag):
            for _ in range(7):
                x = sf.sin(x)
            with sf.recompute(flag and not keep_ends):
                x = sf.sin(x[::-1] + x.mean())
    return x.sum()


@pytest.mark.parametrize("keep_ends", [True, False])
@pytest.mark.parametrize("inside", [True, False])
def test_recomputed_blocks_halve_the_memory(jit, inside, keep_ends):
    def run(flag):
        def step(x):
            y = chain(x, flag, keep_ends)
            return y.backward() if inside else y

        x = sf.to_tensor(np.linspace(0, 1, 200_000), requires_grad=True)
        compiled = jit(step)
        for is_measured in (False, True):  # the first call compiles
            x.grad = None
            support.free_arena()
            if is_measured:
                tracemalloc.start()
            y = compiled(x)
            if not inside:
                y.backward()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return x.grad.numpy(), peak

    (lean, small), (full, large) = run(True), run(False)
    assert_array_equal(lean, full)
    assert small < large / 2


def test_recomputing_survives_writes_and_replays_random_numbers(jit):
    def gradient(flag):
        sf.seed(1)
        layer, shift = nn.Linear(3, 3), sf.ones(3)

        def step(x):
            with sf.recompute(flag):
                y = sf.tanh(layer(x) + shift) * sf.rand(3)
                shift[...] += 1
                y = sf.tanh(y)
            y.sum().backward()

        jit(step)(sf.ones((2, 3)))
        return layer.weight.grad.numpy(), shift.numpy()

    np.testing.assert_equal(gradient(True), gradient(False))


def test_compiled_and_eager_draw_one_stream(jit):
    def draw(x):
        for _ in range(20):
            x = x + sf.rand(x.shape)
        return x, sf.randn(5000)

    sf.seed(3)
    expected = [draw(sf.zeros(4)) for _ in range(2)]
    sf.seed(3)
    for total, normal in expected:
        actual = jit(draw)(sf.zeros(4))
        assert_array_equal(actual[0], total)
        assert_allclose(actual[1], normal, atol=1e-5)
        assert abs(normal.mean().item()) < 0.05 and abs(normal.std().item() - 1) < 0.05
    assert (expected[0][0] != expected[1][0]).all()


def test_no_grad_on_a_generator_holds_only_while_it_runs():
    seen = []

    @sf.no_grad()
    def tokens():
        try:
            seen.append((yield sf.is_grad_enabled()))
            yield sf.is_grad_enabled()
        finally:
            seen.append(sf.is_grad_enabled())

    stream = tokens()
    assert next(stream) is False and sf.is_grad_enabled()
    assert stream.send("sent") is False
    stream.close()
    assert seen == ["sent", False] and sf.is_grad_enabled()
    assert list(tokens()) == [False, False]


def test_decorators_that_would_do_nothing_are_refused():
    async def later():
        pass

    with pytest.raises(TypeError, match="async"):
        sf.no_grad()(later)
    with pytest.raises(TypeError, match="parentheses"):
        sf.recompute(lambda x: x)
