"""Ordinary Python that must trace whole, with few translations, and keep its meaning."""

import collections
import copy
import enum
import gc
import math
import random
import sys
import types
import weakref

import numpy as np
import pytest

import stillframe as sf
from tests.tracer.parity import assert_parity, count_ops


def define(body, parameters="x, s, k"):
    """A function from statements separated by `;`."""
    scope = {"math": math, "np": np}
    exec(f"def f({parameters}):\n " + body.replace("; ", "\n "), scope)
    return scope["f"]


def outcome(function, *args):
    try:
        return repr(function(*args))
    except (IndexError, KeyError, TypeError, ValueError) as error:
        return repr(error)


def count_translations(function, state, keys=range(3, 23), whole=True):
    """Calls it eagerly and compiled, each with its own copy of the state, and compares."""
    mine, x = copy.deepcopy(state), np.ones(2)
    with sf.translation_cache() as cache:
        compiled = sf.to_static(function, "array", full_graph=whole)
        for k in keys:
            assert outcome(compiled, x, mine, k) == outcome(function, x, state, k)
            assert repr(mine) == repr(state)
    assert cache.graphs or not whole
    return cache.translate_count


# Lists and deques from outside

EITHER = [
    "s.append(x.sum() * k); return x / s[-1]",
    "s.append(k); return x * s[-2] + s[0] + len(s)",
    "s.extend([k, k + 1]); return x * s[-2]",
    "s += (k,); return x * len(s)",
    "return x * s.pop() + s[-1]",
    "s[-1] = k; s.append(0.5); return x * s[-2]",
    "s[k] = k; return x * s[k] + s[1]",
    "del s[0]; return x * s[0] if s else x",
    "s.append(k); for _ in range(99): x = x + s[-1]; return x",
]
LISTS = [
    "s.append(k); return x * sum(s[-3:])",
    "s.insert(0, k); return x * s[1] + s.pop(2)",
    "s.extend([k, k]); del s[:-35]; return x * s[0] + len(s)",
    "s.clear(); s.append(k); return x * s[0] * len(s)",
]
DEQUES = ["s.appendleft(k); return x * s[0] + s[-1]", "return x * s.popleft() + s[0]"]
SEQUENCES = {
    "list": list,
    "deque": collections.deque,
    "window": lambda items: collections.deque(items, 35),
}


@pytest.mark.parametrize(
    ("kind", "body"),
    [(kind, body) for kind in SEQUENCES for body in EITHER + (LISTS if kind == "list" else DEQUES)],
)
def test_a_changing_length_is_not_pinned(kind, body):
    assert count_translations(define(body), SEQUENCES[kind](map(float, range(30)))) <= 5


def random_statement(rng):
    i, j = (rng.choice([-3, -2, -1, 0, 1, 2, "k", "-k", "len(s) - 1"]) for _ in "ij")
    value = rng.choice(["k", rng.randrange(100, 999)])
    return rng.choice(
        f"s.append({value})|s.append({value})|s.extend([k, 7])|r.append(s[{i}])|r.append(s[{i}])|"
        f"s[{i}] = {value}|r.append(s.pop())|r.append(len(s))|del s[{i}]|r.append(list(s))|"
        f"s.insert({i}, 5) if len(s) < 3 else 0|s.clear() if k == 2 else 0|"
        f"r.append(s[{i}:{j}] if type(s) is list else s.popleft())|"
        f"r.append(s[{i}:] if type(s) is list else s.appendleft(k))|"
        f"s.__delitem__(slice({i}, {j})) if type(s) is list else 0|"
        f"r.append(s.pop({i})) if type(s) is list else 0".split("|")
    )


@pytest.mark.parametrize("seed", range(30))
def test_random_changes_to_a_sequence(seed):
    rng = random.Random(seed)
    function = define(
        f"r = []; {'; '.join(random_statement(rng) for _ in range(5))}; return x + 1, r"
    )
    state = collections.deque(range(5), rng.choice([None, 6])) if seed % 2 else list(range(5))
    assert count_translations(function, state, rng.choices(range(4), k=10), whole=False)


def test_one_list_under_two_names():
    def function(x, lists, k):
        lists[0].append(k)
        return x * lists[1][-1]

    compiled, shared = sf.to_static(function, "array", full_graph=True), [1]
    for lists, last in (([[1], [2]], 2), ([shared, shared], 5), ([[1], [3]], 3)):
        assert compiled(np.ones(1), lists, 5) == last


# Changing numbers as keys and keyword arguments


@pytest.mark.parametrize(
    ("state", "body"),
    [
        (set(), "s.add(k); return x * 2"),
        (set(), "s.add(k); return x * (k in s) + (5 in s)"),
        (set(range(9)), "n = len(s); s.discard(k); return x * n + (k in s)"),
        ({}, "s[k] = s.get(k, 0) + 1; return x * s[k]"),
        (None, "return x + 1 if k in {4, 9} else x * 2"),
        (None, "return x * {4: 2.0, 5: 3.0}.get(k, 1.0)"),
        (None, "return {4: x + 1, 5: x * 3}.get(k, -x)"),
        (None, "return x * {n: n / 2 for n in range(30)}[k]"),
        (None, "return {k: x + 1}"),
        (None, "return {4: x, k: x + 1, 'last': k}"),
        (None, "d = {}; d[k / 2] = x + 1; return d[k / 2], d"),
        (None, "return x + 1, '{s}'.format(s=k)"),
        (None, "return x * round(k / 3, ndigits=1)"),
        (None, "return x + 1 if math.isclose(k, 4, rel_tol=1 / k**9) else x * 2"),
        (None, "return x + 1, 'abcdefghijklmnopqrstuvwxyz'[k:]"),
        (None, "return x * slice(1, k).indices(9)[1]"),
        (None, "return x * max([k, 5, 2 * k - 9])"),
    ],
)
def test_a_changing_number_gives_few_translations(state, body):
    assert count_translations(define(body), state) <= 4


@pytest.mark.parametrize(
    "body",
    [
        "d = {}; view = d.keys(); d[k] = 1; return x + 1, list(view)",
        "d = {1: 2, k: 3}; return x + len(d), d[1], list(d)",
        "d = {k: 3}; del d[k]; d[2] = k; return x + 1, d, k in d",
        "s[k] = 1; s[2] = 5; return x + s[k], s.pop(1, None)",
        "return x + {1: 2, 2.5: 'a', 3: 4}[k]",
        "return x + (k in {1, 2.5}), {k * 1: 0, k * 1.0: 1}",
    ],
)
def test_keys_that_are_equal_or_not_a_number(body):
    keys = [3, 4, 1, 2, 2.5, 1.0, 2.0, True, np.int64(1), np.float32(2.5), math.nan, 3]
    assert count_translations(define(body), {}, keys, whole=False)


# Nested iterators


@pytest.mark.parametrize(
    "header",
    [
        "i, (a, b) in enumerate(zip(t[:-1], t[1:]))",
        "(i, a), b in zip(enumerate(t, 3), t[5:])",
        "i, (a, b) in enumerate(enumerate(reversed(t)))",
        "(i, a), (b, _) in zip(zip(reversed(range(200)), t), enumerate(t))",
    ],
)
def test_nested_wrappers_are_rolled(header):
    function = define(f"for {header}: y = y + (b - a) * i; return y", "y, t")
    for graph in assert_parity(function, lambda: (np.ones(3), np.arange(300.0) ** 2)):
        assert count_ops(graph) < 60


@pytest.mark.parametrize(
    "body",
    [
        "z = zip(t, t); next(z); for i, (a, b) in enumerate(z): y = y + a * i; return y",
        "z = iter(t); for i, a in zip(range(20), z): y = y + a; return y + next(z)",
        "z = iter(t); for a, b in zip(z, z): y = y + a - b; return y",
        "z = iter(t); e = enumerate(z); next(z); return y + next(e)[1]",
        "z = iter(t); for a in z: y = y + a * next(enumerate(z))[1]; return y",
        "z = iter(t); for _ in range(20): y = y + next(enumerate(z))[1]; return y",
    ],
)
def test_a_wrapped_iterator_that_is_also_used_by_itself(body):
    assert_parity(define(body, "y, t"), lambda: (np.ones(3), np.arange(24.0)))


# Lifetimes


class Resource:
    def __init__(self, log):
        self.log = log

    def __del__(self):
        self.log.append("closed")


class Slotted:
    __slots__ = ("r",)

    def __init__(self, r):
        self.r = r


@pytest.mark.parametrize(
    ("hold", "drop"),
    [
        (lambda r: types.SimpleNamespace(r=r), "s.r = None"),
        (lambda r: types.SimpleNamespace(r=r), "bool(s.r); del s.r"),
        (Slotted, "s.r = 1"),
        (types.CellType, "s.cell_contents = 1"),
        (lambda r: type("Holder", (), {"r": r}), "s.r = None"),
        (lambda r: {"r": r}, "s['r'] = 0"),
        (lambda r: {"r": r}, "s.clear()"),
        (lambda r: [r], "s[0] = None"),
        (lambda r: [r], "del s[:]"),
        (lambda r: [r], "list(s).clear(); s.clear()"),
        (lambda r: collections.deque([r], 1), "s.append(0)"),
    ],
)
def test_a_finaliser_runs_when_the_last_reference_goes(hold, drop):
    function = define(f"y = x + 1; {drop}; return y * len(log)", "x, s, log")
    compiled = sf.to_static(function, "array")
    with sf.translation_cache() as cache:
        for has_finaliser in (False, True, True, False):
            log = []
            holder = hold(Resource(log) if has_finaliser else 1.5)
            assert compiled(np.ones(1), holder, log) == 2 * has_finaliser
            assert cache.graph_breaks or not has_finaliser
    assert {each.kind for each in cache.graph_breaks} == {"lifetime"}


def test_a_finaliser_inside_what_is_dropped():
    log = []
    holder = Slotted([{"r": Resource(log)}])
    compiled = sf.to_static(define("s.r = []; return x * len(log)", "x, s, log"), "array")
    assert compiled(np.ones(1), holder, log) == 1


def in_own_namespace(source, weights):
    scope = {"weights": weights, "pause": sf.not_to_static(lambda: None)}
    exec(source, scope)
    return scope["callee"]


def test_the_cache_does_not_keep_the_globals_of_a_callee():
    compiled = sf.to_static(lambda callee, x: callee(x), "array", full_graph=True)
    callee = in_own_namespace("def callee(x): return x * weights", np.full(2, 3.0))
    assert compiled(callee, np.ones(2)).tolist() == [3, 3]
    weights = weakref.ref(callee.__globals__["weights"])
    del callee
    gc.collect()
    assert weights() is None


@pytest.mark.parametrize("first", ["pass", "pause()"])
def test_one_code_object_in_two_namespaces(first):
    source = compile(f"def callee(x): {first}; return x * weights", "<test>", "exec")
    compiled = sf.to_static(lambda callee, x: callee(x + 1), "array")
    callees = {n: in_own_namespace(source, np.full(1, n)) for n in (2, 3)}
    for n in (2, 3, 2):
        assert compiled(callees[n], np.ones(1)) == 2 * n


# Builtins and the standard library


@pytest.mark.parametrize("values", [[1, 5, 5, -2], [math.nan, 1, 2], [1, math.nan, 2], [0.0, -0.0]])
def test_max_and_min_of_elements(values):
    def function(x):
        return max(x), min(x), max([x[0], x[1]]), min(abs(each) for each in x), max((), default=1)

    assert_parity(function, lambda: (np.array(values),), exact=True)


def test_max_of_a_long_array_is_rolled():
    (graph,) = assert_parity(lambda x: max(x), lambda: (np.sin(np.arange(500)),), exact=True)
    assert count_ops(graph) < 40


def test_max_of_no_elements_raises():
    with pytest.raises(ValueError, match="empty"):
        sf.to_static(lambda x: max(x))(np.ones(0))
    with pytest.raises(ValueError, match="empty"):
        sf.to_static(lambda x: max(x[x > 1]))(np.ones(3))


@pytest.mark.parametrize("base", [enum.IntFlag, enum.Flag])
def test_a_new_combination_of_flags(base):
    bits = base("Bits", "A B C")
    compiled = sf.to_static(lambda x: (x + 1, bits.A | bits.B, ~bits.B), "array", full_graph=True)
    _, both, others = compiled(np.ones(1))
    assert both is bits(3) and others is bits(5)


def test_the_version_of_python():
    def function(x):
        return x + (sys.version_info >= (3, 8)) + sys.version_info[:2][1] + sys.version_info.major

    assert_parity(function, lambda: (np.ones(2),))


def test_a_local_class_that_reads_a_local_and_has_annotations():
    def function(x):
        class Settings:
            scale: int = 3
            offset = x + 1

        return Settings.offset * Settings().scale

    assert_parity(function, lambda: (np.ones(2),))


class Absorbing:
    def __radd__(self, other):
        return "absorbed"

    def __iter__(self):
        return iter([0])


@pytest.mark.parametrize("other", [np.float64(2), Absorbing()])
def test_adding_to_a_list_in_place_asks_the_other_operand_first(other):
    def grow(x, other):
        items = [1.0, 2.0]
        items += other
        return x + 1, items

    assert repr(sf.to_static(grow)(np.ones(1), other)) == repr(grow(np.ones(1), other))


def test_a_dict_keeps_the_first_of_equal_keys():
    @sf.to_static(full_graph=True)
    def fill(table):
        table[1.0] = "a"
        table[1] = "b"

    fill(table := {})
    assert repr(table) == "{1.0: 'b'}"
