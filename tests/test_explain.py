"""`explain` as text, HTML, Graphviz and a profile; and names that look like code."""

import shutil
import subprocess
import types
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest

import stillframe as sf

X = np.linspace(-1, 1, 12).reshape(3, 4)
NAMES = [
    '"]; injected [label="',
    "<script>alert(1)</script> &lt;",
    "'); raise SystemExit #",
    '"""\nraise SystemExit\n"""',
    "{0} {x} %s }{",
    "back\\N\\",
    "\x1b[2J\r\u202e",
    "nul\0",
    "lone\udc80",
    "class",
    "\ufb01",  # as an identifier it would become "fi"
    "'long" * 40,
]


def layered(x, w):
    hidden = np.tanh(x @ w)
    ordered = np.sort(hidden)
    return ordered.sum(axis=1)


@sf.capture_control_flow
def nested(x):
    while x.sum() < 100:
        x = x * 2 + 1 if x.min() > 0 else np.exp(x)
    return x


def line_of(function, offset):
    code = function.__code__
    return code.co_filename, code.co_firstlineno + offset, code.co_name


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(source)
        source.encode()

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def drawn(source):
    """The text in the picture."""
    if not shutil.which("dot"):
        pytest.skip("needs Graphviz")
    done = subprocess.run(["dot", "-Tsvg"], input=source.encode(), capture_output=True, check=True)
    return [each.text for each in ElementTree.fromstring(done.stdout).iterfind(".//{*}text")]


def test_the_text_quotes_each_line_above_its_nodes():
    lines = repr(sf.explain(layered, X, X.T)).splitlines()
    assert lines[0] == "1 graph, 0 graph breaks"
    at = lines.index(
        f"  # test_explain.py:{line_of(layered, 1)[1]}, in layered: hidden = np.tanh(x @ w)"
    )
    assert "matmul" in lines[at + 1] and "tanh" in lines[at + 2] and "np.sort" in lines[at + 3]


def test_the_html_has_the_breaks_and_the_graphs():
    def broken(x):
        return x * 2 if x.sum() < 1 else x

    report = sf.explain(broken, X)
    page = Page(report._repr_html_())
    assert str(report.graph_breaks[0]) in page.text and "multiply" in page.text


def test_regions_are_clusters_inside_their_graph():
    source = sf.explain(nested, X).to_dot()
    depths = {
        line.strip(): len(line) - len(line.lstrip())
        for line in source.splitlines()
        if line.lstrip().startswith("label=")
    }
    assert depths['label="graph 0";'] < depths['label="each pass";']
    assert {"each pass", "if true", "if false", "exp()"} <= set(drawn(source))


def test_a_profile_gives_each_kernel_its_lines():
    x = np.random.default_rng(0).normal(size=(200, 200))
    profile = sf.explain(layered, x, x).profile(calls=3)
    lines = {kernel.name: kernel.origins for kernel in profile.kernels}
    assert lines["[200, 200] @ [200, 200]"] == [line_of(layered, 1)]
    assert lines["call sort"] == [line_of(layered, 2)]
    assert [line_of(layered, 3)] in lines.values()
    seconds = [kernel.seconds for kernel in profile.kernels]
    assert seconds == sorted(seconds, reverse=True) and 0 < sum(seconds) < profile.seconds
    assert profile.calls == 3 and all(kernel.runs == 1 for kernel in profile.kernels)
    assert "np.sort(hidden)" in repr(profile) and "np.sort" in Page(profile._repr_html_()).text


def test_a_fused_kernel_names_all_of_its_lines():
    def chain(x):
        y = x * 2
        return y + 1

    (kernel,) = sf.explain(chain, X).profile().kernels
    assert kernel.origins == [line_of(chain, 1), line_of(chain, 2)]


def test_a_profile_counts_the_passes_of_a_loop_and_changes_no_result():
    results = []

    @sf.capture_control_flow
    def doubling(x):
        while x.sum() < 1000:
            x = x * 2
        results.append(x)

    profile = sf.explain(doubling, np.ones(100)).profile(calls=2)
    assert max(kernel.runs for kernel in profile.kernels) in (4, 5)
    np.testing.assert_array_equal(results, np.full((4, 100), 16))
    assert "PerfCounter" not in sf.explain(doubling, np.ones(100)).kernel_sources()[0]


def test_a_profile_leaves_out_calls_that_compile():
    seen = []

    def growing(x):
        seen.append(x)
        return np.stack(seen) * 2

    report = sf.explain(growing, X)
    assert "none was timed" in repr(report.profile(calls=2))
    with pytest.raises(ValueError, match="at least 1"):
        report.profile(calls=0)


def renamed(function, name):
    filename = name.replace("/", "").replace("\0", "") + ".py"
    code = function.__code__.replace(co_name=name, co_qualname=name, co_filename=filename)
    return types.FunctionType(code, function.__globals__, name, None, function.__closure__)


@pytest.mark.parametrize("name", NAMES, ids=ascii)
def test_names_are_only_text_in_a_report(name):
    def original(x):
        y = x * 2
        return y + y.sum().item()

    report = sf.explain(renamed(original, name), X)
    profile = report.profile(calls=1)
    assert report.graph_breaks and profile.kernels
    for each in report, profile:
        assert repr(each).replace("\n", "").isprintable()
        page = Page(each._repr_html_())
        assert page.tags <= {"p", "b", "pre", "details", "summary", "table", "tr", "th", "td"}
        assert name in page.text or not name.isprintable()
    assert all("SystemExit" not in source for source in report.kernel_sources())
    texts = drawn(report.to_dot())
    assert any(text.endswith(f", in {name}") for text in texts) or not name.isprintable()
    assert "injected" not in texts


@pytest.mark.parametrize("name", NAMES, ids=ascii)
def test_names_are_only_data_in_guards_and_effects(name):
    def original(x, holder, table, **named):
        y = x * getattr(holder, name) + table[name] + named[name] + scale  # noqa: F821
        setattr(holder, name + "!", y)
        table[name + "!"] = y
        del table[name * 2]
        return {name: y}, f"{name}{len(x)}"

    class Holder:
        pass

    Holder.__qualname__ = name
    code = renamed(original, name).__code__
    code = code.replace(
        co_names=tuple(name + "g" if each == "scale" else each for each in code.co_names),
        co_varnames=(name + "x", *code.co_varnames[1:]),
    )
    scope = {name + "g": 1000, "__name__": name, "__builtins__": __builtins__}
    run = sf.to_static(types.FunctionType(code, scope, name, None, original.__closure__))
    with sf.translation_cache() as cache:
        for factor in (2, 2, X, 3):
            holder, table = Holder(), {name: 10, name * 2: 0}
            setattr(holder, name, factor)
            result, text = run(X, holder, table, **{name: 100})
            np.testing.assert_allclose(result[name], X * factor + 1110)
            assert list(table) == [name, name + "!"] and text == f"{name}3"
            assert getattr(holder, name + "!") is table[name + "!"] is result[name]
    assert cache.hit_count and cache.retranslations and not cache.graph_breaks
    assert all(map(str, cache.retranslations))


def test_a_profile_of_our_own_layer_names_no_line():
    kernels = sf.explain(sf.nn.Linear(2, 2), sf.ones((1, 2))).profile(1).kernels
    assert kernels and not any(kernel.origins for kernel in kernels)
