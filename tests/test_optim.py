import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose

import stillframe as sf
import stillframe.nn.functional as F
from stillframe import nn, optim


def sgd(p, grads, lr=1e-3, momentum=0, dampening=0, weight_decay=0, nesterov=False):
    buffer = None
    for g in grads:
        g = g + weight_decay * p
        if momentum:
            buffer = g if buffer is None else momentum * buffer + (1 - dampening) * g
            g = g + momentum * buffer if nesterov else buffer
        p = p - lr * g
    return p


def adam(p, grads, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, amsgrad=False):
    m = v = top = 0
    for t, g in enumerate(grads, 1):
        g = g + weight_decay * p
        m = betas[0] * m + (1 - betas[0]) * g
        v = betas[1] * v + (1 - betas[1]) * g**2
        top = np.maximum(top, v) if amsgrad else v
        p = p - lr * m / (1 - betas[0] ** t) / (np.sqrt(top / (1 - betas[1] ** t)) + eps)
    return p


CASES = [
    (optim.SGD, sgd, {}),
    (optim.SGD, sgd, {"lr": 0.1, "momentum": 0.9}),
    (optim.SGD, sgd, {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    (optim.SGD, sgd, {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
    (optim.Adam, adam, {}),
    (optim.Adam, adam, {"lr": 0.1, "betas": (0.0, 0.5), "eps": 0.1, "weight_decay": 0.1}),
    (optim.Adam, adam, {"lr": 0.1, "betas": (0.8, 0.5), "amsgrad": True}),
]


@pytest.mark.parametrize(("kind", "reference", "settings"), CASES)
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(np.float16, 5e-3), (np.float32, 1e-6), (np.float64, 1e-13)]
)
def test_updates_follow_the_formulas(kind, reference, settings, dtype, tolerance):
    values = np.random.default_rng(0).standard_normal((9, 5)).astype(dtype).astype(np.float64)
    start, grads = values[0], values[1:]
    always, sometimes = (nn.Parameter(start.astype(dtype)) for _ in range(2))
    opt = kind([always, sometimes], **settings)
    for at, grad in enumerate(grads):
        opt.zero_grad()
        always.grad = sf.to_tensor(grad, dtype)
        if at % 2:
            sometimes.grad = sf.to_tensor(grad, dtype)
        opt.step()
        assert always.grad.tolist() == grad.tolist()
    assert always.dtype == dtype and always.requires_grad and always.grad_fn is None
    assert_allclose(always, reference(start, grads, **settings), tolerance, tolerance)
    assert_allclose(sometimes, reference(start, grads[1::2], **settings), tolerance, tolerance)


@pytest.mark.parametrize(("kind", "reference", "settings"), CASES)
def test_a_step_changes_no_python_value(kind, reference, settings):
    """Anything else would fail a guard of a compiled step."""
    parameter = nn.Parameter([1.0])
    opt = kind([parameter], **settings)
    (group,) = opt.param_groups
    namespaces = [vars(opt), group, vars(group["state"][0])]
    before = [dict(each) for each in namespaces]
    parameter.grad = sf.ones(1)
    opt.step()
    for old, new in zip(before, namespaces):
        assert old.keys() == new.keys() and all(old[name] is new[name] for name in old)


def test_half_precision_gradients_are_squared_in_float32():
    parameter = nn.Parameter(sf.zeros(2, np.float16))
    parameter.grad = sf.to_tensor([1e-4, 6e4], np.float16)
    optim.Adam([parameter], lr=0.5).step()
    assert_allclose(parameter, [-0.5, -0.5], rtol=1e-3)


def test_groups_have_their_own_writable_settings():
    a, b = nn.Parameter([0.0]), nn.Parameter([0.0])
    opt = optim.SGD([{"params": [a]}, {"params": b, "lr": 2}], lr=1)
    a.grad, b.grad = sf.ones(1), sf.ones(1)
    opt.step()
    assert (a.item(), b.item()) == (-1, -2)
    opt.param_groups[0].update(lr=4, momentum=0.5)
    opt.step()
    opt.step()
    assert (a.item(), b.item()) == (-11, -6)
    opt.zero_grad()
    assert a.grad is None and b.grad is None


def test_a_copied_optimizer_follows_the_copied_model():
    model = nn.Linear(1, 1)
    twin, opt = copy.deepcopy((model, optim.SGD(model.parameters(), lr=1)))
    twin(sf.ones(1)).backward()
    opt.step()
    assert_allclose(twin.bias, model.bias.numpy() - 1)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda p: optim.SGD(p), TypeError, "model.parameters"),
        (lambda p: optim.SGD(nn.Linear(1, 1)), TypeError, "model.parameters"),
        (lambda p: optim.SGD([]), ValueError, "no parameters"),
        (lambda p: optim.SGD([np.ones(1)]), TypeError, "only Tensors"),
        (lambda p: optim.SGD([p * 2]), ValueError, "only leaves"),
        (lambda p: optim.SGD([p, p]), ValueError, "twice"),
        (lambda p: optim.SGD([{"params": [p], "lr": -1}]), ValueError, "lr"),
        (lambda p: optim.SGD([p], nesterov=True), ValueError, "nesterov"),
        (lambda p: optim.Adam([p], betas=(0.9, 1)), ValueError, "betas"),
        (lambda p: optim.Adam([p], eps=np.nan), ValueError, "eps"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make(nn.Parameter([1.0]))


@pytest.mark.parametrize(("kind", "lr"), [(optim.SGD, 0.1), (optim.Adam, 0.05)])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_linear_model_learns_a_hyperplane(kind, lr, dtype):
    sf.seed(0)
    model, normal = nn.Linear(10, 2, dtype=dtype), sf.randn(10, dtype)
    opt = kind(model.parameters(), lr=lr)
    for _ in range(100):
        x = sf.randn((32, 10), dtype)
        opt.zero_grad()
        F.cross_entropy(model(x), (x @ normal > 0).astype(np.int64)).backward()
        opt.step()
    x = sf.randn((500, 10), dtype)
    assert (model(x).argmax(axis=1) == (x @ normal > 0)).mean() > 0.9
