"""Forms that a graph may not hold. Whether it breaks or not, the outcome is Python's."""

import numpy as np
import pytest

import stillframe as sf
from tests.tracer.parity import assert_parity, count_ops


def view_made_in_a_branch(x, k):
    flat = np.zeros(16)
    if k[0] > 1:
        flat = x[:, : k[0]].reshape(16)
    flat[0] = 99


def view_made_in_a_loop(x, k):
    flat = np.zeros(16)
    for _ in range(20):
        flat[0] += 1
        flat = x[:, : k[0]].reshape(16)
    x[1] = 99
    return flat[4]


def view_across_a_break(x, k):
    flat = x[:, : k[0]].ravel()
    print(end="")
    flat[...] = 0


def view_that_is_returned(x, k):
    return np.ascontiguousarray(x[:, : k[0]])


def view_that_is_assigned_to_its_source(x, k):
    x.ravel()[::2] = x[:, : k[0]].ravel()[:8]


@pytest.mark.parametrize(
    "function",
    [
        view_made_in_a_branch,
        view_made_in_a_loop,
        view_across_a_break,
        view_that_is_returned,
        view_that_is_assigned_to_its_source,
    ],
)
def test_a_view_at_only_some_sizes(function):
    marked = sf.capture_control_flow(function)
    assert_parity(marked, lambda: (np.arange(16.0).reshape(4, 4), np.array([4])), whole=False)


def test_a_view_at_every_size_stays_in_the_graph():
    def split(x, k):
        pairs = x[: k[0], :2].reshape(2, -1, 2)
        pairs[1] = 0
        for i in range(len(x)):
            x[i:, i:].flat[0] = i
        chosen, _ = np.broadcast_arrays(k[k > 0], np.ones(2))
        chosen[0] = 7
        return pairs, chosen, x[x[:, 0] > 9].T.ravel()

    (graph,) = assert_parity(split, lambda: (np.arange(400.0).reshape(20, 20), np.array([4, 2])))
    assert count_ops(graph, "loop")


def outcome(function, *args):
    try:
        return repr(function(*args))
    except (ArithmeticError, TypeError) as error:
        return repr(error)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (float(x[0]) == [1], float(x[0]) != (1, 2)),
        lambda x: float(x[0]) + [1],  # noqa: RUF005
        lambda x: divmod(np.int8(7), int(x[0])),
        lambda x: np.concatenate([x.astype(np.float32), float(x[0]), 2.5], axis=None),
        lambda x: np.result_type(float(x[0]), np.float32),
        lambda x: round(int(x[0]) * 25, -1),
        lambda x: 0 ** complex(x[0], x[0]),
        lambda x: (-float(x[0] - 1)) ** 0.5,
        lambda x: sf.to_tensor([complex(x[0], x[0])]),
        lambda x: np.array([x[0] * 300], np.int8),
        lambda x: np.full(2, x.astype(int)[0] if x[0] < 0 else 200, np.int8),
        lambda x: np.ix_(x[x > 5], []),
    ],
)
def test_numbers_that_a_graph_computes(function):
    compiled = sf.to_static(sf.capture_control_flow(function), "array")
    assert outcome(compiled, np.ones(1)) == outcome(function, np.ones(1))


class Scaled(sf.nn.Parameter):
    scale = 3


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (f"{x * 2}", format(x.sum())),
        lambda x: x * x.scale,
        lambda x: vars(x)["scale"],
        lambda x: isinstance(x if x.sum() > 0 else x * 2, sf.nn.Parameter),
        lambda x: type(x if x.sum() > 0 else x * 2),
        lambda x: getattr(x if x.sum() > 0 else x * 2, "scale", None),
    ],
)
def test_the_text_the_class_and_the_attributes_of_a_tensor(function):
    x = Scaled([1.0, 2.0])
    x.scale = 5
    assert outcome(sf.to_static(sf.capture_control_flow(function)), x) == outcome(function, x)
