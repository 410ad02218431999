"""Generated loops and branches give the same results and gradients eagerly and compiled."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import stillframe as sf
from tests.conformance.compare import same
from tests.tracer.loop_programs import Style, arguments, generate
from tests.tracer.parity import BACKENDS, count_ops, observe

LONG = (19,)
FREE = (19, 21, 3, 18)


def outcome_on_arrays(function):
    def run(n, wrap):
        seen = observe(wrap(function), arguments(n))
        return seen.result, seen.arguments, seen.memory(), seen.warned

    return run


def outcome_on_tensors(function, inside):
    def loss_of(*inputs):
        x, y, u, s, r, _ = function(*inputs)
        loss = (x * y + u).sum() + s * r
        if inside:
            loss.backward()
        return loss

    def run(n, wrap):
        *values, k = arguments(n)
        leaves = [sf.to_tensor(each, requires_grad=True) for each in values]
        loss = wrap(loss_of)(*leaves, k)
        if not inside:
            loss.backward()
        return loss.item(), [None if x.grad is None else x.grad.numpy() for x in leaves]

    return run


def compare(run, sizes):
    """Returns the cache of the last back end."""
    expected = [run(n, lambda function: function) for n in sizes]
    for backend in BACKENDS:
        with sf.translation_cache() as cache:
            for n, wanted in zip(sizes, expected):
                actual = run(n, lambda function, on=backend: sf.to_static(function, on))
                problem = same(wanted, actual)
                assert problem is None, f"{backend}, n = {n}: {problem}"
    return cache


def is_short(program):
    """One that cannot be rolled takes seconds to unroll if it is long."""
    return program.source.count("\n") < 16


def check(program, sizes, inside=False):
    function = program.function()
    if program.style.tensors:
        return compare(outcome_on_tensors(function, inside), sizes)
    return compare(outcome_on_arrays(function), sizes)


@pytest.mark.parametrize(
    ("style", "sizes", "inside", "count"),
    [
        pytest.param(Style(), LONG, False, 20, id="loops"),
        pytest.param(Style(swaps=True), LONG, False, 8, id="swaps"),
        pytest.param(Style(captured=True), LONG, False, 15, id="branches"),
        pytest.param(Style(captured=True), FREE, False, 5, id="free sizes"),
        pytest.param(Style(captured=True, tensors=True), LONG, True, 8, id="backward inside"),
        pytest.param(Style(captured=True, tensors=True), LONG, False, 8, id="backward outside"),
        pytest.param(Style(tensors=True), FREE, False, 4, id="gradients of free sizes"),
    ],
)
def test_programs(style, sizes, inside, count):
    whole = []  # the graphs of the programs that did not break

    @settings(
        max_examples=count,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.integers(0, 2**32).map(lambda seed: generate(seed, style)).filter(is_short))
    def each(program):
        cache = check(program, sizes, inside)
        whole.extend([] if cache.graph_breaks else cache.graphs[-1:])

    each()
    assert np.count_nonzero([count_ops(graph, "loop") for graph in whole]) >= count / 2
    assert np.count_nonzero([count_ops(graph, "cond") for graph in whole]) >= count // 5


def test_a_leaf_that_only_the_other_arm_reads_has_no_gradient():
    @sf.capture_control_flow
    def program(a, u, v, w, k):
        x, y = u * 1, v * 1
        for i in range(19):
            x, y = x * w + a[i], y * w
        s = x.sum() if w[0] > 1 else y.sum()
        return y, y, y, s, s, 0

    compare(outcome_on_tensors(program, inside=True), LONG)
