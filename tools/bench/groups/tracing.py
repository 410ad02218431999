"""What the tracer itself costs: a break, a call with no arrays, and translation."""

import itertools
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

import stillframe as sf
from tools.bench.report import duration
from tools.bench.row import NUMPY, OURS, PYTHON, UNBROKEN, Result, Row, Settings, Setups, Writing

OPS = 1_000, 10_000
STEPS = 100, 100_000
TEXTS = [f"to be or not to be, that is question {number}" for number in range(100)]


@sf.not_to_static
def _pause() -> None:
    pass


def _unbroken(x: Any, y: Any) -> Any:
    return x * y + 1


def _broken(x: Any, y: Any) -> Any:
    product = x * y
    _pause()
    return product + 1


def _count_words(text: str) -> list[int]:
    counts: dict[str, int] = {}
    for word in text.split():
        counts[word] = counts.get(word, 0) + 1
    return sorted(counts.values())


def _wrapped(function: Any) -> Any:
    return lambda *args, **kwargs: function(*args, **kwargs)


def _straight_line(ops: int) -> Any:
    """Source with no loop in it, five ops to a line. The constants differ, so no line repeats."""
    rng = np.random.default_rng(ops)
    lines = [
        f"    x, y = y, x * {rng.uniform(0.1, 0.5)} {rng.choice(['+', '-'])} abs(y - {at}) / {ops}"
        for at in range(1, ops // 5 + 1)
    ]
    scope: dict[str, Any] = {"__name__": __name__}
    exec("\n".join(["def straight_line(x, y):", *lines, "    return x, y"]), scope)
    return scope["straight_line"]


def _stencil(steps: int) -> Any:
    def stencil(u: Any) -> None:
        for _ in range(steps):
            u[1:-1] += 1e-4 * (u[2:] - 2 * u[1:-1] + u[:-2])

    return stencil


def _beside_numpy(make: Any, *arguments: Any) -> Setups:
    return {
        OURS: lambda: Writing(sf.to_static(make()), arguments),
        NUMPY: lambda: Writing(make(), arguments),
    }


def rows(settings: Settings) -> Iterator[Row]:
    x, y = np.random.default_rng(0).standard_normal((2, 12)).astype(settings.dtype)
    setups: Setups = {
        OURS: lambda: partial(sf.to_static(_broken), x, y),
        UNBROKEN: lambda: partial(sf.to_static(_unbroken), x, y),
        NUMPY: lambda: partial(_unbroken, x, y),
    }
    yield Row("break", "x * y + 1 on 12 elements, with a break between the ops", setups, breaks=1)

    # The text changes, or a translation would hold the answer as a constant.
    def counting(wrap: Any) -> Any:
        function, texts = wrap(_count_words), itertools.cycle(TEXTS)
        return lambda: function(next(texts))

    setups = {OURS: partial(counting, sf.to_static), PYTHON: partial(counting, _wrapped)}
    yield Row("no-arrays", "count words; Python gets one wrapper call", setups, settles=False)

    for ops in OPS:
        setups = _beside_numpy(partial(_straight_line, ops), x, y)
        yield Row(f"ops-{ops}", f"{ops:,} ops in a straight line", setups)
    for steps in STEPS:
        setups = _beside_numpy(partial(_stencil, steps), x.astype(np.float64))
        yield Row(f"stencil-{steps}", f"{steps:,} steps on 12 points", setups)


def notes(results: Mapping[str, Result]) -> Iterator[str]:
    if "break" in results:
        seconds = results["break"].per_call
        cost = seconds[OURS] - seconds[UNBROKEN]
        yield f"a break costs {duration(cost)}: {cost / seconds[NUMPY]:.2f}x NumPy's x * y + 1"
    if "no-arrays" in results:
        seconds = results["no-arrays"].per_call
        yield f"a call with no arrays takes {seconds[OURS] / seconds[PYTHON]:.2f}x Python's time"
    for name, counts in (("ops", OPS), ("stencil", STEPS)):
        names = [f"{name}-{count}" for count in counts]
        if all(each in results for each in names):
            few, many = (results[n].first_call[OURS] - results[n].per_call[OURS] for n in names)
            yield (
                f"compiling {names[1]} takes {duration(many)}: {many / few:.2f}x"
                f" the {duration(few)} of {names[0]}"
            )
