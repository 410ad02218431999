"""Programs whose behaviour compilation must not change."""

import functools
import itertools
import os

import pytest

import stillframe as sf
from tests.conformance import cases, effects, language
from tests.conformance.compare import same

CASES = {
    name: case
    for module in (cases, language, effects)
    for name, case in vars(module).items()
    if name.startswith(("case_", "whole_"))
}

# One case calls a function with more kinds of argument than it gets translations.
pytestmark = pytest.mark.filterwarnings("ignore::stillframe.TranslationLimitWarning")


@pytest.mark.parametrize("backend", ["native", "array"])
@pytest.mark.parametrize("name", CASES)
def test_matches_plain_python(name, backend):
    case, whole = CASES[name], name.startswith("whole_")
    expected = case(lambda function: function)
    with sf.translation_cache() as cache:
        actual = case(functools.partial(sf.to_static, backend=backend, full_graph=whole))
    assert same(expected, actual) is None
    assert cache.graphs if whole else cache.translate_count


@pytest.mark.parametrize("name", CASES)
def test_matches_with_a_break_at_each_instruction(name):
    case = CASES[name]
    expected = case(lambda function: function)
    steps = itertools.count(1)
    if name not in vars(cases) and not os.environ.get("BREAK_EVERYWHERE"):
        steps = itertools.accumulate(itertools.count(1, 3))  # these are long, so take a sample
    for step in steps:
        with sf.translation_cache() as cache:
            cache.forced_break = step
            actual = case(functools.partial(sf.to_static, backend="array"))
        assert same(expected, actual) is None, f"with a break at instruction {step}"
        if not any(record.kind == "forced" for record in cache.graph_breaks):
            break
