"""The translation cache: its guards, bounds and records, and the ways it falls back to Python."""

import gc
import sys
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import stillframe as sf
from stillframe import nn
from stillframe.tracer import cache as cache_module
from stillframe.tracer import interpreter, sites, translator
from stillframe.tracer.code import decoder

X = np.arange(3.0)


@pytest.fixture(autouse=True)
def cache():
    with sf.translation_cache() as fresh:
        yield fresh


def compiled(function, **options):
    return sf.to_static(function, backend="array", **options)


def line_of(function, offset):
    return __file__, function.__code__.co_firstlineno + offset


@sf.not_to_static
def pause(value):
    return value


def test_a_second_call_is_a_hit(cache):
    g = compiled(lambda x: x + 1)
    g(X), g(X + 1)
    assert (cache.translate_count, cache.hit_count, len(cache.graphs)) == (1, 1, 1)


@pytest.mark.parametrize("backend", ["native", "array"])
def test_threads_each_get_their_own_variant(cache, backend):
    def f(x, mode):
        return pause(x * 2) + 1 if mode is None else x - 1

    g, barrier = sf.to_static(f, backend), threading.Barrier(4)

    def work(at):
        x, mode = X.astype("fd"[at % 2]) + at, [None, True][at // 2]
        barrier.wait()
        for _ in range(200):
            assert_array_equal(g(x, mode), f(x, mode), strict=True)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert cache.translate_count == 6


# Lifetimes


class Model:
    def __init__(self):
        self.weight = np.ones(3)

    def run(self, x):
        return pause(x * self.weight) + self.weight


def test_arguments_and_results_are_not_kept():
    g, model, x = compiled(lambda model, x: model.run(x)), Model(), X.copy()
    refs = [weakref.ref(each) for each in (model, model.weight, x, g(model, x))]
    del model, x
    gc.collect()
    assert [ref() for ref in refs] == [None] * 4


def test_a_closure_and_its_class_are_not_kept():
    def build():
        weight = np.ones(3)

        class Local:
            def run(self, x):
                return pause(x * weight) + isinstance(self, Model)

        model = Local()
        compiled(lambda x: model.run(x))(X)
        return weakref.ref(weight), weakref.ref(Local)

    refs = build()
    gc.collect()
    assert [ref() for ref in refs] == [None, None]


def test_a_layer_is_not_kept():
    layer = nn.Linear(3, 2)
    compiled(layer)(sf.ones((1, 3))).sum().backward()
    refs = weakref.ref(layer), weakref.ref(layer.weight)
    del layer
    gc.collect()
    assert [ref() for ref in refs] == [None, None]


def test_a_finaliser_runs_when_it_would_in_python():
    log = []

    class Resource:
        def __del__(self):
            log.append("freed")

    def f(x):
        resource = Resource()
        del resource
        log.append("after")
        return x + 1

    compiled(f)(X)
    assert log == ["freed", "after"]


@pytest.mark.parametrize("note", [lambda value: value, pause])
def test_an_abandoned_generator_is_closed_when_it_would_be_in_python(note):
    log = []

    def source(x):
        try:
            yield note(x + 1)
            yield x + 2
        finally:
            log.append("closed")

    def f(x):
        for item in source(x):
            log.append("got")
            if item.ndim:
                break
        log.append("after")

    compiled(f)(X)
    assert log == ["got", "closed", "after"]


# Bounds


def test_the_bound_warns_once_and_still_serves_its_variants(cache, monkeypatch):
    monkeypatch.setattr(sites, "MOST_TRANSLATIONS", 4)
    g = compiled(lambda x, terms: x + sum(terms))
    with pytest.warns(sf.TranslationLimitWarning, match=r"len\(terms\) == 3") as caught:
        for count in range(10):
            assert_array_equal(g(X, (X,) * count), X * (count + 1))
    assert (len(caught), caught[0].filename, cache.translate_count) == (1, __file__, 4)
    hits = cache.hit_count
    g(X, (X, X))
    assert cache.hit_count == hits + 1


def scaled(x, n):
    return x * (n / 7) + n


def counted(x, n):
    for step in range(40):
        x = pause(x) + step * n
    return x


def counted_by_hand(x, n):
    step = 0
    while step < n:
        x, step = pause(x) * 0.5 + step, step + 1
    return x


def enumerated(x, n):
    log = {}
    for step, rate in enumerate([0.5] * 40):
        x = pause(x) * rate + step * n
        log[f"step {step}"] = step
    return x + len(log)


def decayed(x, n):
    return x * 0.9**n if n % 5 else x / (1 + n)


def sliced(x, n):
    return np.ones(50)[:n].sum() + x


@pytest.mark.parametrize("f", [scaled, counted, counted_by_hand, enumerated, decayed, sliced])
def test_changing_numbers_cause_no_storm(cache, f):
    g = compiled(f)
    for n in range(20):
        np.testing.assert_allclose(g(X, n), f(X, n))
    settled = cache.translate_count
    for n in range(20, 45):
        np.testing.assert_allclose(g(X, n), f(X, n))
    assert cache.translate_count == settled < 20


def test_a_counter_and_a_history_cause_no_storm(cache):
    model = Model()
    model.steps, model.history = 0, []

    def f(x):
        model.steps += 1
        model.history.append(x.sum() / model.steps)

    g = compiled(f)
    for _ in range(50):
        g(X)
    assert model.history == [3 / step for step in range(1, 51)]
    assert cache.translate_count == 2


# Seeing why


def branching(x):
    y = x + 1
    if y.sum() > 0:
        y = y * 2
    return y


def test_a_break_names_the_line_in_the_innermost_function(cache):
    compiled(lambda x: branching(x) - 1)(X)
    (record,) = cache.graph_breaks
    assert (record.filename, record.lineno) == line_of(branching, 2)
    assert "if y.sum() > 0:" in str(record)
    assert "capture_control_flow" in str(record)


def test_explain_leaves_the_cache_alone(cache):
    report = sf.explain(branching, X)
    assert str(report).startswith("2 graphs, 1 graph break\n")
    assert report.graph_breaks[0].lineno == line_of(branching, 2)[1]
    assert cache.translate_count == 0


def test_full_graph_raises_before_any_effect():
    def f(x, log):
        log.append(1)
        return branching(x)

    g, log = compiled(f, full_graph=True), []
    for _ in range(2):
        with pytest.raises(sf.GraphBreakError) as caught:
            g(X, log)
        assert (caught.value.filename, caught.value.lineno) == line_of(branching, 2)
    assert log == []


def test_a_retranslation_names_the_guard(cache):
    g = compiled(scaled)
    g(X, 1), g(X.astype(np.float32), 1)
    (record,) = cache.retranslations
    assert (record.filename, record.lineno) == line_of(scaled, 0)
    assert "x.dtype == float64" in record.reason


# Falling back


def test_an_internal_fault_warns_and_gives_the_right_result(monkeypatch):
    monkeypatch.setattr(translator.backends, "build", lambda *args: 1 / 0)
    g, x = compiled(lambda x: np.add(x, 1, out=x)), X.copy()
    with pytest.warns(sf.InternalFaultWarning, match="ZeroDivisionError") as caught:
        g(x), g(x)
    assert len(caught) == 1
    assert_array_equal(x, X + 2)


def test_a_newer_python_runs_eagerly_with_one_warning(cache, monkeypatch):
    monkeypatch.setattr(decoder, "NEWEST", (3, 10))
    monkeypatch.setattr(cache_module, "_has_warned", False)
    with pytest.warns(RuntimeWarning, match="up to 3.10") as caught:
        for f in (scaled, decayed):
            assert_array_equal(compiled(f)(X, 2), f(X, 2))
    assert ([each.filename for each in caught], cache.translate_count) == ([__file__], 0)


def nested(x, n):
    return nested(x + 1, n - 1) if n else x


def chained(x, n):
    return [x := x + 1 for _ in range(n)][-1]


@pytest.mark.parametrize(
    ("f", "limit", "words"), [(nested, "DEEPEST_CALL", "deep"), (chained, "MOST_OPS", "ops")]
)
def test_beyond_a_limit_python_runs_and_it_says_so(cache, monkeypatch, f, limit, words):
    monkeypatch.setattr(interpreter, limit, 20)
    assert_array_equal(compiled(f)(X, 50), X + 50)
    (record,) = cache.graph_breaks
    assert (record.kind, record.filename) == ("too-large", __file__)
    assert f"more than 20 {words}" in record.reason
    with pytest.raises(sf.GraphBreakError):
        compiled(f, full_graph=True)(X, 50)


def test_a_function_without_arrays_backs_off_and_stays_right(cache):
    def f(values, log):
        log.append(len(values))
        return sum(value * value for value in values)

    g, log = compiled(f), []
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for n in range(300):
            assert g(list(range(n % 50)), log) == f(range(n % 50), [])
    assert log == [n % 50 for n in range(300)]
    assert cache.translate_count + cache.hit_count < 10
    assert_array_equal(g([X, X], log), 2 * X * X)


def test_many_branches_on_data_are_translated_quickly():
    scope, lines = {}, (f"    if x[{at}] > 0.5: y = y + {at}\n" for at in range(40))
    exec(f"def f(x, y):\n{''.join(lines)}    return y", scope)
    compiled = sf.to_static(scope["f"], "array")
    for x in np.random.default_rng(0).random((10, 40)):
        assert compiled(x, np.ones(1)) == scope["f"](x, np.ones(1))


def quicksort(a):
    if len(a) <= 1:
        return a
    return np.concatenate([quicksort(a[a < a[0]]), a[a == a[0]], quicksort(a[a > a[0]])])


def test_recursion_through_a_break_has_one_limit():
    compiled = sf.to_static(quicksort, "array")
    with sf.translation_cache() as cache, pytest.warns(sf.TranslationLimitWarning):
        for a in np.random.default_rng(0).random((4, 60)):
            assert compiled(a).tolist() == sorted(a)
    assert cache.translate_count <= 64


def test_deep_recursion_takes_one_more_frame_a_call():
    @sf.to_static(backend="array")
    def count(x, n):
        return x if n == 0 else count(x, n - 1) + 1

    with warnings.catch_warnings(action="ignore", category=sf.TranslationLimitWarning):
        assert count(np.zeros(1), 300) == 300


def test_guards_tell_apart_what_compares_equal():
    sign, total = sf.to_static(lambda x, k: np.copysign(x, k)), sf.to_static(lambda x: x.sum())
    assert [sign(np.ones(1), k).item() for k in (np.nan, -np.nan)] == [1, -1]
    assert [total(np.ones(2, code)).dtype.char for code in "ql"] == ["q", "l"]


def test_columns_of_one_matrix_do_not_overlap(python_runs):
    def add(a, b):
        a += b

    matrix = np.arange(80.0).reshape(40, 2)
    sf.to_static(add, full_graph=True)(matrix[:, 0], matrix[:, 1])
    assert matrix.tolist() == [[4 * row + 1, 2 * row + 1] for row in range(40)] and not python_runs
