"""Generated control flow around small array operations gives what plain Python gives."""

import contextlib
import textwrap

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import stillframe as sf
from tests.conformance.compare import same

pytestmark = [
    pytest.mark.filterwarnings("ignore::SyntaxWarning"),  # for a jump out of `finally`
    pytest.mark.filterwarnings("ignore::stillframe.TranslationLimitWarning"),
]

SIMPLE = [
    "x = x * 2 - y",
    "y = x[::-1] + n",
    "x += 1",
    "y[0] = x.sum()",
    "x, y = y, x",
    "n += 1",
    "log.append(x * n)",
    "log.append(n)",
    "x = pause(x + 1)",
    "pause(log).append('paused')",
    "y = helper(y, n)",
    "x = x + y[n]",
    "y = y + 6 // n",
    "x = sum(x * k for k in range(n % 3)) + y",
    "y = [pause(v) + 1 for v in (x, y)][n % 2]",
    "x = (lambda: x - n)()",
    "z = x - y",
    "x = z + 1",
    "del z",
    "raise KeyError(n)",
    "raise",
    "return x + y",
    "return 0",
]
CONDITIONS = ["n > 1", "n % 2", "x.sum() > 4", "pause(n) and y[0] > 0", "0 < len(log) < 3"]
ITERABLES = ["range(2)", "range(n % 3)", "(1, 2)", "steps(log)", "enumerate([x, y])", "pause([0])"]
MANAGERS = ["Scope(log, False)", "Scope(log, True)", "scope(log)", "contextlib.suppress(KeyError)"]
CAUGHT = ["KeyError", "(IndexError, ZeroDivisionError)", "Exception as error"]


@sf.not_to_static
def pause(value):
    return value


def helper(y, n):
    try:
        return pause(y - 1) if n % 2 else y / 2
    finally:
        y += 1


def steps(log):
    for k in range(2):
        log.append("step")
        yield k


class Scope:
    def __init__(self, log, swallows):
        self.log, self.swallows = log, swallows

    def __enter__(self):
        self.log.append("enter")

    def __exit__(self, kind, error, traceback):
        self.log.append(kind)
        return self.swallows


@contextlib.contextmanager
def scope(log):
    try:
        yield
    finally:
        log.append("left")


@st.composite
def blocks(draw, depth, in_loop=False):
    def pick(options):
        return draw(st.sampled_from(options))

    def clause(head, in_loop=in_loop):
        return f"{head}:\n{draw(blocks(depth - 1, in_loop))}"

    def maybe(head):
        return [clause(head)] if draw(st.booleans()) else []

    lines = []
    for _ in range(draw(st.integers(1, 3))):
        match (
            pick(["simple", "if", "for", "while", "try", "finally", "with"]) if depth else "simple"
        ):
            case "simple":
                lines += [pick(SIMPLE + ["break", "continue"] * 2 * in_loop)]
            case "if":
                lines += [clause(f"if {pick(CONDITIONS)}"), *maybe("else")]
            case "for":
                lines += [clause(f"for item in {pick(ITERABLES)}", True), *maybe("else")]
            case "while":
                lines += [clause(f"while (fuel := fuel - 1) > 0 and ({pick(CONDITIONS)})", True)]
            case "try":
                lines += [clause("try"), clause(f"except {pick(CAUGHT)}"), *maybe("else")]
            case "finally":
                lines += [clause("try"), clause("finally")]
            case "with":
                lines += [clause(f"with {pick(MANAGERS)}")]
    return textwrap.indent("\n".join(lines), "    ")


def observe(function):
    seen = []
    for n in (0, 1, 3, 1):
        x, y, log = np.arange(3.0) + n, np.ones(3), []
        try:
            result = function(x, y, n, log)
        except Exception as error:
            result = repr(error), repr(error.__context__)
        seen.append((result, x, y, log))
    return seen


def check(body, backend):
    scope = dict(globals())
    exec(f"def f(x, y, n, log):\n    fuel, z = 4, x\n{body}\n    return x, y, n", scope)
    with sf.translation_cache():
        assert same(observe(scope["f"]), observe(sf.to_static(scope["f"], backend))) is None


seeded = settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


@settings(seeded, max_examples=100)
@given(blocks(depth=2))
def test_array_back_end(body):
    check(body, "array")


@settings(seeded, max_examples=15)
@given(blocks(depth=2))
def test_native_back_end(body):
    check(body, "native")
