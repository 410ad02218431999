"""`capture_control_flow`: branches and loops on data, and their gradients."""

import tracemalloc

import numpy as np
import pytest

import stillframe as sf
from stillframe import nn
from tests.conformance.compare import same
from tests.tracer.parity import BACKENDS, assert_parity, count_ops

CASES = []


def case(function):
    CASES.append(function)
    return function


@case
def chain_of_tests(x, w):
    if x.sum() > 9:
        y = x * w
    elif (x[0] < 0 and not x[1] > 1) or x[2] == 0.25:
        y = x - w * w
    else:
        y = np.exp(x) * w if w[0] > x[0] else w * 3
    return y


@case
def newton(x, w):
    y = x * x + w * w + 1
    root = y
    while abs(root * root - y).max() > 1e-9:
        root = 0.5 * (root + y / root)
    return root


@case
def starts_from_python_numbers(x, w):
    error, passes = 1.0, 0
    while error > 1e-3 and passes < 200:
        new = np.tanh(x * w) * 0.5 + 0.1
        error, x, passes = abs(new - x).max(), new, passes + 1
    return x * passes


@case
def break_and_continue(x, w):
    for i in range(40):
        x = x * 0.8 + w
        if x[0] > x[1]:
            continue
        x = x + w * w * i / 100
        if x.sum() > 7:
            break
    else:
        x = -x
    return x


@case
def short_loop_with_a_break(x, w):
    for _ in range(4):
        x = x * w + 1
        if x.sum() > 4:
            break
    return x


@case
def list_with_a_break(x, w):
    for factor in [w, 2 * w, w * w]:
        x = x * factor + 1
        if x.sum() > 4:
            break
    return x


@case
def returns_from_a_while(x, w):
    while True:
        y = x * x * 0.1 + w
        if y.sum() > 20:
            return y * 2
        if y.sum() < 3:
            return -y
        x = x + 1.5


@case
def returns_from_nested_loops(x, w):
    for i in range(20):
        for j in range(i, 20):
            x = x + w * w / 50
            if x.sum() > 12:
                return x * j
    return x * w


@case
def nested_whiles(x, w):
    total = x * w
    while abs(total).sum() < 50:
        step = abs(total) + 1
        while step.max() > 0.5:
            step = step * 0.3 * abs(w[0])
        total = total * 1.5 + step + abs(total)
    return total


@case
def count_from_data(x, w):
    for i in range((x > 0.3).sum()):
        w = w * x[i] + 1
    return w * x


@case
def accepts_or_rejects(x, w):
    time, step = (x[0] * 0), x[0] * 0 + 0.5
    while time < 1:
        trial = x - step * np.sin(x * w)
        error = abs(trial - x).max()
        if error < 0.05:
            x, time = trial, time + step
        step = step * min(max(0.04 / (error + 1e-3), step * 0 + 0.3), step * 0 + 2)
    return x


@case
def loop_writes_inside_an_arm(x, w):
    y = x * w
    if x[0] > 0:
        for i in range(40):
            y[i % 3] = y[i % 3 - 1] * w[0] * 0.5 + 1
    return y


@case
def breaks_while_it_writes_a_local(x, w):
    rows, total = np.stack([x * w] * 30), x * 1
    for i, row in enumerate(rows):
        row *= 0.9
        total = total + row * i / 30
        if total.sum() > 4:
            break
    return total


@case
def swaps_in_a_nested_arm(x, w):
    y, z = x * w, x - w
    if x[0] > -1:
        y, z = (z, y) if x[1] > x[2] else (y, z)
    return y * 2 + z


@case
def writes_in_place(x, w):
    y = np.concatenate([x * w] * 10)
    for i in range(1, 30):
        y[i] = y[i - 1] * w[0] + y[i]
    return y


@case
def keeps_the_best(x, w):
    best = x = x * w
    for _ in range(20):
        x = np.cos(x * 1.3) * w
        if x.sum() > best.sum():
            best = x
    return best + x


@case
def asserts(x, w):
    for _ in range(20):
        assert x.sum() < 1e9, f"too large: {x}"
        if x[0] != x[0]:
            raise ValueError("not a number")
        x = x * w * 0.5 + 1
    return x


@case
def selects(x, w):
    y = x * w
    return y[y > 0.1].sum() * x[x < 5]


INPUTS = [[0.5, 0.2, 0.9], [-1.0, 0.5, 0.25], [4.0, 3.0, 3.5], [0.1, 0.25, -2.0]]
W = [0.7, -0.4, 0.9]


@pytest.mark.parametrize("function", CASES, ids=lambda f: f.__name__)
def test_plain_arrays(function, python_runs):
    marked = sf.capture_control_flow(function)
    for x in INPUTS[:2]:
        assert_parity(marked, lambda x=x: (np.array(x), np.array(W)))
    assert not python_runs


def outcome(function, x, inside):
    x, w = (sf.to_tensor(each, np.float64, requires_grad=True) for each in (x, W))
    y = function(x, w)
    if not inside:
        (y * y).sum().backward()
    return [each if each is None else each.detach().numpy() for each in (y, x.grad, w.grad)]


@pytest.mark.parametrize("inside", [False, True], ids=["backward outside", "backward inside"])
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("function", CASES, ids=lambda f: f.__name__)
def test_gradients(function, backend, inside, python_runs):
    def step(x, w):
        y = function(x, w)
        if inside:
            (y * y).sum().backward()
        return y.detach() if inside else y

    compiled = sf.to_static(sf.capture_control_flow(step), backend, full_graph=True)
    with sf.translation_cache() as cache:
        for x in INPUTS:
            assert same(outcome(step, x, inside), outcome(compiled, x, inside)) is None
    assert cache.translate_count == 1
    assert not python_runs


@pytest.mark.parametrize("backend", BACKENDS)
def test_only_the_arm_taken_raises_or_writes(backend):
    @sf.to_static(backend=backend, full_graph=True)
    @sf.capture_control_flow
    def pick(x, at):
        x[0] += 1
        if at < 0:
            raise ValueError(f"negative: {at}")
        if at < len(x):
            x[at] = 7

    x = np.zeros(3)
    pick(x, np.array(2)), pick(x, np.array(50))
    with pytest.raises(ValueError, match="negative: -1"):
        pick(x, np.array(-1))
    assert x.tolist() == [3, 0, 7]


@pytest.mark.parametrize("limit", [9, 0.5, 0.3, 0.2, 0.1])
def test_arguments_that_swap_until_they_settle(limit, python_runs):
    @sf.capture_control_flow
    def settle(old, now):
        new = now * 0
        while True:
            new[1:] = 0.3 * (now[:-1] + old[1:])
            old, now, new = now, new, old
            if now.max() <= limit:
                return now

    assert_parity(settle, lambda: (np.linspace(0, 1, 9), np.linspace(0, 2, 9)))
    assert not python_runs


def differing_types(x):
    return x if x.sum() > 0 else "nothing"


def prints(x):
    while x.sum() < 9:
        x = x + 1
        print(end="")
    return x


def recurses(x):
    return x if x.sum() > 9 else recurses(x * 2)


def appends(x):
    seen = []
    while x.sum() < 9:
        x = x + 1
        seen.append(x)
    return seen


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (differing_types, "one arm gives"),
        (prints, "print"),
        (recurses, "recursion"),
        (appends, "changes a list"),
    ],
)
def test_what_cannot_be_merged_is_a_break_with_its_reason(function, reason):
    marked = sf.capture_control_flow(function)
    assert_parity(marked, lambda: (np.ones(3),), whole=False)
    assert reason in sf.explain(marked, np.ones(3)).graph_breaks[0].reason


def test_a_recurrent_layer_needs_no_marker(python_runs):
    sf.seed(0)
    cell, xs = nn.Linear(6, 4), sf.randn((50, 5, 2))

    def loss(xs):
        state = sf.zeros((5, 4))
        for x in xs:
            state = sf.tanh(cell(sf.concatenate([x, state], axis=1)))
        cell.weight.grad = cell.bias.grad = None
        state.sum().backward()
        return cell.weight.grad, cell.bias.grad

    expected = [each.numpy() for each in loss(xs)]
    with sf.translation_cache() as cache:
        actual = [each.numpy() for each in sf.to_static(loss, full_graph=True)(xs)]
    assert same(expected, actual) is None
    assert count_ops(cache.graphs[0], "loop") == 2 and not python_runs


def test_the_gradient_of_a_recurrence_takes_linear_memory():
    def smooth(x, rate):
        y = x.copy()
        for i in range(1, len(x)):
            y[i] = rate * y[i - 1] + x[i]
        y.sum().backward()

    size = 200_000
    x, rate = sf.ones(size, np.float64, requires_grad=True), sf.to_tensor(0.5, np.float64)
    rate.requires_grad = True
    tracemalloc.start()
    sf.to_static(smooth, full_graph=True)(x, rate)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30 * x.nbytes
    np.testing.assert_allclose(x.grad.numpy()[[0, -2, -1]], [2, 1.5, 1])


def test_a_total_has_the_attributes_of_its_class():
    @sf.capture_control_flow
    def total(x):
        found = 0.0
        for each in x:
            if each > 0:
                found = found + each
        return hasattr(found, "shape"), type(divmod(found, 2)[1])

    compiled = sf.to_static(total)
    for x in (np.ones(20, np.float32), -np.ones(20, np.float32)):
        assert compiled(x) == total(x)
