"""What is translated, and how often."""

import numpy as np
import pytest

import stillframe as sf
from stillframe import nn, testing


@pytest.fixture
def cache():
    with sf.translation_cache() as fresh:
        yield fresh


def adder(amount):
    def add(x):
        return x + amount

    return add


class Base(nn.Layer):
    def double(self, x):
        return x * 2


class Plain(Base):
    def double(self, x):
        raise AssertionError("super() skips this")

    def forward(self, x):
        return super().double(x) + 1


class UnderBranch(Plain):
    def forward(self, x):
        if x > 0:
            return super(Plain, self).double(x)
        return super().forward(x)


class ThroughCell(Base):
    def forward(self, x):
        return super(__class__, self).double(x)  # noqa: UP008


class ThroughName(Base):
    def forward(self, x):
        return super(ThroughName, self).double(x)  # noqa: UP008


class OwnSuper(Base):
    def forward(self, x):
        def super():
            class Other:
                def double(self, x):
                    return x - 5

            return Other()

        return super().double(x * 3)


def factorial(n):
    return 1 if n <= 1 else n * factorial(n - 1)


@pytest.mark.parametrize("function", [adder(3), Plain(), ThroughCell(), ThroughName()])
def test_closures_and_super_are_one_graph(cache, function):
    testing.assert_results(function, sf.full([2], 1.5))
    assert (cache.translate_count, len(cache.graphs), cache.graph_breaks) == (1, 1, [])


@pytest.mark.parametrize("value", [2.0, -2.0])
def test_super_after_a_branch_on_data(cache, value):
    testing.assert_results(UnderBranch(), sf.to_tensor(value))
    assert (cache.translate_count, len(cache.graphs)) == (2, 2)


def test_a_local_function_named_super(cache):
    testing.assert_results(OwnSuper(), sf.full([2], 1.5))
    assert cache.graphs


def test_recursion_on_an_int(cache):
    result = sf.to_static(factorial, full_graph=True)(5)
    assert (type(result), result, cache.translate_count) == (int, 120, 1)


def nudge(x):
    if x.sum() > 0:
        x += 1
    else:
        x -= 1
    return x + 1


@pytest.mark.parametrize("full", [sf.full, np.full])
def test_each_arm_of_an_unmarked_branch_is_a_translation(cache, full):
    counts = [cache.translate_count]
    for value in (1, -1, 2, -2):
        testing.assert_results(nudge, full([3, 3], value))
        counts.append(cache.translate_count)
    assert counts == [0, 2, 3, 3, 3]


@pytest.mark.parametrize("full", [sf.full, np.full])
def test_a_marked_branch_is_part_of_its_caller(cache, full):
    marked = sf.capture_control_flow(nudge)

    def caller(x):
        return marked(x)

    for value in (1, -1):
        testing.assert_results(caller, full([3, 3], value))
        assert cache.translate_count == 1
    assert not cache.graph_breaks


class Branching(nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    @sf.capture_control_flow
    def shift(self, x):
        x = self.linear(x)
        if x.sum() > 0:
            x += sf.ones_like(x)
        else:
            x -= sf.zeros_like(x)
        return x

    def forward(self, x):
        return self.shift(x)


def test_a_marked_method_takes_parameters_as_inputs(cache):
    def run(layer, x):
        return layer(x)

    sf.seed(0)
    layer = Branching()
    for _ in range(10):
        testing.assert_results(run, layer, sf.randn([4, 8]))
        assert cache.translate_count == 1
    assert not cache.graph_breaks


def test_wrappers_with_equal_options_share_translations(cache):
    function, x = adder(1), np.ones(3)
    counts = []
    for options in ({}, {}, {"backend": "native"}, {"backend": "array"}, {"backend": "array"}):
        sf.to_static(function, **options)(x)
        counts.append(cache.translate_count)
    assert counts == [1, 1, 1, 2, 2]


@pytest.mark.parametrize(
    "arguments",
    [
        lambda n: (np.ones((n, 9)), 2),
        lambda n: (sf.ones([n, 9]), 2),
        lambda n: (np.ones((4, 9)), n),
    ],
    ids=["array size", "tensor size", "int"],
)
def test_a_changing_size_or_int_gives_one_general_translation(cache, arguments):
    def function(x, count):
        return x[:, :count].sum(axis=0) * count / len(x)

    counts = []
    for n in (2, 3, 5, 7):
        testing.assert_results(function, *arguments(n))
        counts.append(cache.translate_count)
    assert counts == [1, 2, 2, 2]
    assert not cache.graph_breaks
