"""A Hypothesis strategy for array programs, as source text.

The builder runs each statement as it draws it, so the next one can be chosen to fit the real shapes
and dtypes, and one that NumPy rejects is dropped. A statement is a function from the builder to
source text, which may have several lines; a compound one gets its body from `Builder.statement`.

Every operation here is exactly rounded, so a difference can never be put down to rounding.
"""

import textwrap
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

DTYPES = ["float64", "float32", "int64", "int32", "int8", "uint8", "bool", "float16", "uint64"]
SHAPES = [(3, 4), (4,), (3, 1), (), (4, 4), (2, 3, 4), (1,), (0, 4), (37,), (3, 37)]
LAYOUTS = {
    "row-major": lambda x: x.copy(),
    "column-major": lambda x: x.copy(order="F"),
    "reversed": lambda x: np.flip(np.flip(x).copy()) if x.ndim else x.copy(),
    "strided": lambda x: np.stack([x, x], axis=-1)[..., 0],
}
NUMBERS = [
    "2",
    "0",
    "1",
    "-1",
    "3",
    "0.5",
    "-0.0",
    "True",
    "np.inf",
    "np.float32(2)",
    "np.int8(-3)",
]


class Program(NamedTuple):
    source: str
    inputs: list  # (values, the name of a layout)

    def function(self):
        scope = {"np": np, "__name__": "generated"}
        exec(self.source, scope)
        return scope["program"]

    def arguments(self):
        return tuple(LAYOUTS[layout](values) for values, layout in self.inputs)

    def __repr__(self):
        return "\n".join([self.source, *map(repr, self.inputs)])


def _values(dtype, shape, seed, special):
    pool = [0, 1, 2, 3, 5, 7] if dtype.kind != "b" else [0, 1]
    if dtype.kind in "if":
        pool += [-1, -2, -4] + [0.5, -2.5] * (dtype.kind == "f")
    if special and dtype.kind == "f":
        pool += [np.nan, np.inf, -np.inf, -0.0, np.finfo(dtype).max, np.finfo(dtype).tiny]
    elif special and dtype.kind != "b":
        pool += [np.iinfo(dtype).min, np.iinfo(dtype).max]
    return np.array(np.random.default_rng(seed).choice(np.array(pool, dtype), shape))


class Builder:
    def __init__(self, random, arguments):
        self.random = random
        self.variables = {f"x{at}": value for at, value in enumerate(arguments)}

    def choose(self, options):
        return self.random.choice(options.split() if isinstance(options, str) else list(options))

    def variable(self):
        return self.choose(self.variables)

    def new_variable(self):
        return f"x{len(self.variables)}"

    def operand(self):
        return self.choose([self.variable, self.view, lambda: self.choose(NUMBERS)])()

    def view(self):
        name = self.variable()
        entries = [self._entry(size) for size in self.variables[name].shape]
        entries = entries[: self.random.randint(0, len(entries))]
        entries += self.choose([[], [], ["..."], ["None"]])
        return f"{name}[{', '.join(entries) or '()'}]"

    def _entry(self, size):
        position = str(self.random.randint(-size, size - 1)) if size else ":"
        return self.choose([position, ":", "1:", ":-1", "::-1", "::2", "1:2"])

    def axis(self, name):
        return self.choose([None, *range(-1, self.variables[name].ndim)])

    def statement(self, kinds):
        """The source of a statement that ran, with its effects made on the variables."""
        for _ in range(20):
            source = self.choose(kinds)(self)
            scope = {"np": np, **self.variables}
            try:
                with np.errstate(all="ignore"):
                    exec(source, scope)
            except (TypeError, ValueError, IndexError, OverflowError):
                continue  # a single statement that raises has written nothing
            self.variables = {name: value for name, value in scope.items() if name.startswith("x")}
            return source
        return "pass"


def arithmetic(b):
    operator = b.choose("+ - * / // % + - * < <= == != & | ^ << >>")
    left, right = b.random.sample([b.variable(), b.operand()], 2)
    return f"{b.new_variable()} = ({left}) {operator} {right}"


def function(b):
    unary = "negative abs sign square sqrt floor ceil rint isnan isfinite logical_not invert copy"
    binary = "maximum minimum logical_and logical_xor"
    # Of equal zeros, NumPy's maximum gives whichever suits the processor.
    call = b.choose(
        [
            f"np.{b.choose(unary)}({b.variable()})",
            f"np.{b.choose(binary)}({b.variable()}, {b.operand()}) + False",
            f"np.where({b.variable()} > 1, {b.variable()}, {b.view()})",
        ]
    )
    return f"{b.new_variable()} = {call}"


def conversion(b):
    name = b.variable()
    # What a float outside an integer's range becomes is up to the processor.
    dtypes = DTYPES if b.variables[name].dtype.kind != "f" else "float64 float32 float16 bool"
    return f"{b.new_variable()} = {name}.astype('{b.choose(dtypes)}')"


def reduction(b):
    name = b.variable()
    is_float = b.variables[name].dtype.kind == "f"
    method = b.choose("max min any all argmax" + " sum prod cumsum" * (not is_float))
    options = f"axis={b.axis(name)}" + ", keepdims=True" * b.choose([0, 1])
    return f"{b.new_variable()} = {name}.{method}({options}) + False"


def rearrangement(b):
    name = b.variable()
    forms = [
        *(b.view(), b.view(), f"{name}.T", f"{name}.reshape(-1)", f"{name}.ravel()"),
        f"{name}[[0, -1, 0]].copy()",
        f"np.flip({name}, {b.axis(name)})",
        f"np.concatenate([{name}, {b.variable()}], axis=None)",
    ]
    return f"{b.new_variable()} = {b.choose(forms)}"


def write(b):
    name, view, value = b.variable(), b.view(), b.operand()
    forms = [
        f"{b.choose([name, view])} {b.choose('+= -= *= /= &=')} {value}",
        f"np.{b.choose('add subtract multiply')}({b.variable()}, {value}, out={view})",
        f"np.add({name}, {value}, out={name}, where={b.variable()} > 0)",
    ]
    targets = [view, view, f"{name}[[0, -1]]"]
    target = b.choose(targets)
    source = b.variable()
    if np.can_cast(b.variables[source].dtype, b.variables[target.partition("[")[0]].dtype):
        forms += [f"{target} = {source}{b.choose(['', '[::-1]', '[0]'])}"] * 3
    return b.choose([*forms, f"{target} = {b.choose('0 1 3')}", f"{name}[{name} > 1] = 1"])


STRAIGHT_LINE = [
    arithmetic,
    arithmetic,
    function,
    conversion,
    reduction,
    rearrangement,
    write,
    write,
]


@st.composite
def programs(draw, kinds=STRAIGHT_LINE):
    inputs = []
    for _ in range(draw(st.integers(1, 3))):
        dtype, shape, layout = (draw(st.sampled_from(x)) for x in (DTYPES, SHAPES, list(LAYOUTS)))
        seed, special = draw(st.integers(0, 99)), draw(st.booleans())
        inputs.append((_values(np.dtype(dtype), shape, seed, special), layout))
    builder = Builder(draw(st.randoms(use_true_random=True)), Program("", inputs).arguments())
    header = f"def program({', '.join(builder.variables)}):"
    body = [builder.statement(kinds) for _ in range(draw(st.integers(1, 14)))]
    kept = [name for name in builder.variables if builder.choose([0, 1])]
    body.append(f"return [{', '.join([*kept, [*builder.variables][-1]])}]")
    return Program("\n".join([header, textwrap.indent("\n".join(body), "    ")]), inputs)
