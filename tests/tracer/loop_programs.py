"""Random programs with loops and branches, as source text.

A program takes a matrix `a`, vectors `u`, `v` and `w`, and positions `k`, all `n` long. It also has
vectors `x` and `y`, scalars `s` and `r`, and a Python int `c`. Every index is in range, and every
formula damps what it reads, so values stay bounded and rounding errors do not grow.
"""

import random
import textwrap
from typing import NamedTuple

import numpy as np

import stillframe as sf

RESULT = "return x, y, u, s, r, c"


class Style(NamedTuple):
    captured: bool = False  # has branches on data
    tensors: bool = False
    swaps: bool = False  # gives one array several names


class Program(NamedTuple):
    source: str
    style: Style

    def function(self):
        scope = {"np": np, "__name__": "generated"}
        exec(self.source, scope)
        function = scope["program"]
        return sf.capture_control_flow(function) if self.style.captured else function

    def __repr__(self):
        return f"{self.style}\n{self.source}"


def arguments(n):
    rng = np.random.default_rng(n)
    return rng.uniform(-1, 1, (n, n)), *rng.uniform(-1, 1, (3, n)), rng.integers(n, size=n)


def generate(seed, style):
    writer = _Writer(random.Random(seed), style)
    lines = ["n, c = len(w), 0"]
    if style.tensors:  # a leaf cannot be written to
        lines += ["a, u, v, s, r = a * 1, u * 1, v * 1, w[0] * 1, w[-1] * 1"]
    else:
        lines += [writer.pick("s, r = 0.0, w[0]", "s, r = 0, 0.5", "s = r = w[-1]")]
    lines += ["x, y = u * 0.5, v - w", *writer.block(0, 1), writer.loop(), *writer.block(0, 1)]
    return Program(_suite("def program(a, u, v, w, k):", [*lines, RESULT]), style)


def _suite(header, statements):
    return "\n".join([header, *(textwrap.indent(each, "    ") for each in statements)])


class _Writer:
    def __init__(self, chance, style):
        self.chance, self.style = chance, style
        self.indices = []  # of the loops that are open
        self.depth = 0

    def pick(self, *choices):
        return self.chance.choice(choices)

    def fill(self, *templates):
        """One of these, in which `{name}` stands for what the method of that name writes."""
        return self.pick(*templates).format_map(self)

    def __getitem__(self, name):
        return getattr(self, name)()

    # Expressions

    def i(self):
        return self.pick(*self.indices) if self.indices else self.pick("0", "1", "(n - 1)")

    def index(self):
        return self.fill(*["{i}"] * 4, "{i} - 1", "-{i}", "k[{i}]", "{i} // 2", "c % n", "-1")

    def name(self):
        return self.pick("u", "v", "x", "y")

    def whole(self):
        return self.fill(*["{name}"] * 4, "w", "a[{index}]", "a[:, {index}]", "{name}[::-1]")

    def span(self):
        return self.fill(":{i}", "{i}:", "{i}:{i}", "{i} + 1:", "{i}:{i} + 3", "{i}::-2", "1:-1")

    def number(self):
        span = self.span()
        return self.fill(
            *("s", "r", "{name}[{index}]", "a[{index}, {index}]", "({i} / n)", "(c % 5 / 5)"),
            *("{whole}.mean()", "(({whole} + w).max() / 2)", f"({{whole}}[{span}].sum() / n)"),
            f"(-{{whole}}[{span}] @ w[{span}] / n)",
            "({whole}[{mask}].sum() / n)",
        )

    def scalar(self):
        return self.fill("0.5 * {number} + 0.3 * {number} + 0.1", "{number} * w[{index}] - 0.2")

    def vector(self):
        return self.fill(
            "0.5 * {whole} - 0.4 * {whole} + w / 9",
            "np.tanh(({whole} + 0.2) * w) * 0.9",
            "0.6 * {whole} + 0.3 * {number}",
            "(a * 1) @ w / n + 0.1 * {whole}",
            "np.where({mask}, {whole} * 0.9, w)",
            "{whole}[k] * w",
        )

    def mask(self):
        return self.fill("{whole} > 0.0123", "w < {i} / n")

    def test(self):
        tests = ["{i} % 3 == 0", "{i} > 4", "{i} < {i}", "c & 1"]
        if self.style.captured:
            tests += ["{number} > 0.0123", "{name}[{index}] < w[{index}] * 0.77"] * 4
        first, second = self.fill(*tests), self.fill(*tests)
        return self.pick(*[first] * 4, f"{first} and not {second}", f"{first} or {second}")

    # Statements

    def simple(self):
        span, name, scalar = self.span(), self.name(), self.pick("s", "r")
        statements = [
            *["{name} = {vector}", "{name}[{index}] = {scalar}"] * 2,
            *("{name}[:] = {vector}", "a[{index}] = {vector}", "a[:, {index}] = -{whole}"),
            *("a[{index}, {index}] = {scalar}", "{name} *= w", "s, r = r, s"),
            *("c += {i}", "c = (c * 3 + 1) % 101", "{name}[1:] = {name}[:-1]"),
            f"{{name}}[{span}] = {{whole}}[{span}] * 0.7 + 0.1",
            f"a[{{index}}, {span}] *= w[{span}]",
            f"{scalar} = 0.4 * {scalar} + {{number}} / 2",
            f"{scalar} = r * 0.5 if {{test}} else s * 0.3 + {{number}} / 2",
            f"m = {{mask}}\n{name}[m] = {{whole}}[m] * 0.8",
            *("{name}[{mask}] *= 0.5", "{name}[k] = {vector}"),
        ]
        if self.style.swaps:
            statements += ["x, y = y, x", "u, v = v, u", "u, x, y = x, y, u", "{name} = {name}"] * 2
        return self.fill(*statements)

    def block(self, least, most):
        return [self.statement() for _ in range(self.chance.randint(least, most))]

    def statement(self):
        kinds = [self.simple] * 6
        if self.depth < 3:
            kinds += [self.branch, self.leave] + [self.loop] * (len(self.indices) < 2)
        return self.pick(*kinds)()

    def nested(self, header, before=(), after=()):
        self.depth += 1
        body = self.block(0 if after else 1, 3 if self.depth == 1 else 2)
        self.depth -= 1
        return _suite(header, [*before, *body, *after])

    def branch(self):
        arms = [self.nested(f"if {self.test()}:")]
        arms += [self.nested(each) for each in self.pick([], ["else:"], [f"elif {self.test()}:"])]
        return "\n".join(arms)

    def leave(self):
        way = self.pick("break", "continue", "break", "continue", RESULT) if self.indices else None
        return self.nested(f"if {self.test()}:", after=[way]) if way else self.simple()

    def loop(self):
        at = "ij"[len(self.indices)]
        ranges = ["range(n)", "range(1, n)", "range(n - 1, -1, -1)", "reversed(range(n))"]
        if self.indices:
            ranges += ["range(i)", "range(i + 1, n)", "range(i, 0, -2)", "range(2)", "range(k[i])"]
        header, before = f"for {at} in {self.pick(*ranges)}:", []
        if self.chance.random() < 0.15:
            header, before = f"for {at}, row in enumerate(a):", ["row *= 0.9"]
        elif self.style.captured and self.chance.random() < 0.3:
            header = self.fill(f"{at} = 0\nwhile {at} < n - 1 and {{number}} < 0.4321:")
            before = [f"{at} += 1"]
        self.indices.append(at)
        loop = self.nested(header, [*before, self.simple()])
        self.indices.pop()
        return loop if self.chance.random() < 0.9 else f"{loop}\n{_suite('else:', [self.simple()])}"
