"""The verifier, the printer and the passes."""

import numpy as np
import pytest

import stillframe as sf
from stillframe.ir.graph import Graph, Node, parameter
from stillframe.ir.ops.elementwise import add, exp, multiply
from stillframe.ir.ops.indexing import check_index, gather
from stillframe.ir.passes import simplify
from stillframe.ir.types import ArrayType
from stillframe.ir.verifier import InvalidGraph, verify


def argument(dtype="float32", shape=(2, 3)):
    return Node(parameter, type=ArrayType(np.dtype(dtype), shape))


def ops(function, *args):
    (graph,) = sf.explain(function, *args).graphs
    verify(graph)
    return [node.op.name for node in graph.nodes if node.op.name != "constant"]


def test_the_verifier_accepts_a_sound_graph():
    x, i = argument(), argument("int64", (4,))
    checked = Node(check_index, i, size=2, axis=0)
    verify(Graph((x, i), (Node(gather, x, checked),), {x: Node(exp, x)}, (checked,)))


def test_the_verifier_names_what_is_wrong():
    x, y, i = argument(), argument(), argument("int64", (4,))
    mistyped = Node(exp, x)
    mistyped.type = i.type
    broken = {
        "listed twice": Graph((x, x), (x,)),
        "outside its graph": Graph((x,), (Node(add, x, y),)),
        "not a check": Graph((i,), (Node(check_index, i, size=2, axis=0),)),
        "unchecked index": Graph((x, i), (Node(gather, x, Node(add, i, i)),)),
        "is written to": Graph((x, i), (), {x: i}),
        "should have type": Graph((x,), (mistyped,)),
    }
    for problem, graph in broken.items():
        with pytest.raises(InvalidGraph, match=problem):
            verify(graph)


def test_the_printer_shows_types_constants_and_writes():
    def function(x, y):
        x *= 2
        return np.exp(x) + y

    report = sf.explain(function, np.ones((2, 3), np.float32), np.ones(3, np.float32))
    assert str(report.graphs[0]).splitlines() == [
        "graph(%0: float32[2, 3], %1: float32[3]):",
        "  %2: float32[2, 3] = multiply(%0, 2.0)",
        "  %3: float32[2, 3] = exp(%2)",
        "  %4: float32[2, 3] = add(%3, %1)",
        "  %0 <- %2",
        "  return %4",
    ]
    assert report.to_dot().startswith("digraph {") and "multiply" in report.to_dot()


def test_equal_nodes_become_one():
    x = argument()
    graph = simplify(Graph((x,), (Node(multiply, Node(exp, x), Node(exp, x)),)))
    assert [node.op for node in graph.nodes] == [exp, multiply]


def test_dead_code_goes_unless_it_may_fail():
    x, i = np.ones(3), np.array([0, 1])
    assert ops(lambda x: (np.exp(x), -x)[1], x) == ["negative"]
    assert ops(lambda x, i: (x[i], -x)[1], x, i) == ["check_index", "negative"]


def test_views_and_copies_that_change_nothing_go():
    assert ops(lambda x: -x.T.T.copy().reshape(6).reshape(2, 3), np.ones((2, 3))) == ["negative"]


def test_algebra_that_changes_special_values_is_left_alone():
    x = np.ones(3)
    assert ops(lambda x: (x * 0, x - x), x) == ["multiply", "subtract"]
    assert ops(lambda x: (x * 0.0, x * -0.0), x) == ["multiply", "multiply"]
