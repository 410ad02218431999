"""Programs whose behaviour compilation must not change."""

import functools
import itertools

import pytest

import stillframe as sf
from tests.conformance import cases
from tests.conformance.compare import same

NAMES = [name for name in vars(cases) if name.startswith(("case_", "whole_"))]

# One case calls a function with more kinds of argument than it gets translations.
pytestmark = pytest.mark.filterwarnings("ignore::stillframe.TranslationLimitWarning")


@pytest.mark.parametrize("backend", ["native", "array"])
@pytest.mark.parametrize("name", NAMES)
def test_matches_plain_python(name, backend):
    case, whole = getattr(cases, name), name.startswith("whole_")
    expected = case(lambda function: function)
    with sf.translation_cache() as cache:
        actual = case(functools.partial(sf.to_static, backend=backend, full_graph=whole))
    assert same(expected, actual) is None
    assert cache.graphs if whole else cache.translate_count


@pytest.mark.parametrize("name", NAMES)
def test_matches_with_a_break_at_each_instruction(name):
    case = getattr(cases, name)
    expected = case(lambda function: function)
    for step in itertools.count(1):
        with sf.translation_cache() as cache:
            cache.forced_break = step
            actual = case(functools.partial(sf.to_static, backend="array"))
        assert same(expected, actual) is None, f"with a break at instruction {step}"
        if not any(record.kind == "forced" for record in cache.graph_breaks):
            break
