"""Runs a NumPy function eagerly and on each back end, and compares all that a caller can see."""

import itertools
import warnings
from typing import NamedTuple

import numpy as np

import stillframe as sf
from tests.conformance.compare import same

BACKENDS = ("array", "native")


class Outcome(NamedTuple):
    result: object
    arguments: tuple
    warned: set

    def memory(self):
        """The layout of each array, and which of them are one object or share memory."""
        arrays = list(_arrays_in((self.arguments, self.result)))
        flags = [(a.flags.c_contiguous, a.flags.f_contiguous, a.flags.writeable) for a in arrays]
        pairs = itertools.combinations(arrays, 2)
        return flags, [(a is b, np.shares_memory(a, b)) for a, b in pairs]


def _arrays_in(value):
    if isinstance(value, np.ndarray):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _arrays_in(item)


def observe(function, arguments):
    with warnings.catch_warnings(record=True, action="always") as caught:
        result = function(*arguments)
    # Native code cannot name the ufunc after "encountered in".
    warned = {(each.category, str(each.message).partition(" encountered")[0]) for each in caught}
    return Outcome(result, arguments, warned)


def assert_parity(function, make_arguments, whole=True, exact=False):
    """`whole` forbids any break. Each run gets its own arguments, from `make_arguments()`.

    Returns the graphs.
    """
    expected = observe(function, make_arguments())
    for backend in BACKENDS:
        with sf.translation_cache() as cache:
            actual = observe(sf.to_static(function, backend, full_graph=whole), make_arguments())
        assert cache.translate_count
        assert same(expected.result, actual.result) is None, backend
        assert same(expected.arguments, actual.arguments) is None, backend
        if exact:
            np.testing.assert_equal(actual[:2], expected[:2], backend)
        assert actual.memory() == expected.memory(), backend
        assert actual.warned == expected.warned, backend
    return cache.graphs


def count_ops(graph, name=None):
    return sum(name in (None, node.op.name) for node in graph.walk())
