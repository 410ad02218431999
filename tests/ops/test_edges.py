"""What finite differences at ordinary values cannot show."""

import numpy as np
import pytest

import stillframe as sf
from stillframe import testing
from stillframe.runtime import devices
from tests.conformance.compare import same
from tests.tracer.parity import assert_parity

MODES = [{}, {"backend": "array"}, {"backend": "native"}]


def each(*programs):
    return pytest.mark.parametrize(
        "program", programs, ids=lambda program: f"line{program.__code__.co_firstlineno}"
    )


@pytest.fixture(autouse=True)
def cache():
    with sf.translation_cache() as fresh:
        yield fresh


def values(tensors):
    return [tensor.numpy() for tensor in tensors]


@testing.inject_backend_tests(None, MODES)
class TestTensors:
    @pytest.mark.parametrize(
        ("function", "x", "expected"),
        [
            (np.max, [[1, 3], [3, 3]], [[0, 1], [0, 0]]),
            (lambda x: x.min(axis=0), [[1, 3], [1, 2]], [[1, 0], [0, 1]]),
            (lambda x: np.maximum(x[0], x[1]), [2, 2], [0, 1]),
            (lambda x: np.minimum(x[0], x[1]), [2, 2], [0, 1]),
            (lambda x: np.sort(x)[0], [2, 1, 1], [0, 1, 0]),
            (np.unique_values, [2, 1, 2], [1, 1, 0]),
            (np.prod, [2, 0, 3], [0, 6, 0]),
            (np.prod, [0, 0, 3], [0, 0, 0]),
            (np.cumprod, [2, 0, 3, 0], [1, 8, 0, 0]),
            (np.cumprod, [], []),
            (np.abs, [-2, 0], [-1, 0]),
            (np.linalg.norm, [0, 0], [0, 0]),
            (lambda x: x**0, [0, 2], [0, 0]),
            (lambda x: 0.0**x, [2], [0]),
            (lambda x: np.logaddexp(x, 0), [-np.inf, 0, 1e30], [0, 0.5, 1]),
            (lambda x: np.linalg.cholesky(x)[1, 0], [[1, 0], [0, 1]], [[0, 0.5], [0.5, 0]]),
        ],
    )
    def test_ties_and_zeros(self, backend_config, function, x, expected):
        leaf = sf.to_tensor(x, np.float32, requires_grad=True)
        backend_config.wrap(lambda x: function(x).sum().backward())(leaf)
        assert leaf.grad.tolist() == expected

    def test_a_gradient_has_the_dtype_of_its_leaf(self, backend_config):
        x = sf.ones(2, np.float16, requires_grad=True)
        y = devices.move(np.array([2.0, 3.0]), x.device)
        backend_config.wrap(lambda x, y: (x * y).sum().backward())(x, y)
        assert x.grad.dtype == np.float16 and x.grad.tolist() == [2, 3]

    def test_float16_accumulates_in_float32(self, backend_config):
        def sums(x, bias):
            (x + bias).backward(x)
            totals = x.sum(0), x.cumsum(0)[-1], sf.einsum("ij->j", x), sf.vecdot(x, x, axis=0)
            wide = sf.var(x.cumsum(0) % 2 * 128, 0), sf.linalg.norm(x * 64, axis=0)
            return *totals, bias.grad, sf.tensordot(x, x, (0, 0))[0], *wide

        x, bias = sf.ones((4096, 2), np.float16), sf.zeros(2, np.float16, requires_grad=True)
        found = backend_config.wrap(sums)(x, bias)
        assert [each.tolist() for each in found] == [[4096] * 2] * 6 + [[3072] * 2, [4096] * 2]

    @each(
        lambda k: (
            np.cumsum(k),
            np.cumprod(k, 1, np.int8),
            np.diff(k > 0),
            np.trace(k),
            k.round(-1),
        ),
        lambda k: (np.einsum("ij,kj", k, k), np.einsum("ij,ij->i", k > 0, k < 2), np.triu(k > 0)),
        lambda k: (np.pad(k, 1, "maximum"), np.pad(k, {1: 2}), np.pad(k[:0], 1), np.diag(k, 5)),
        lambda k: (*np.unique_all(k % 3), *np.unique_counts(k[:0]), np.cumsum(k[0, 0])),
        lambda k: (
            np.repeat(k, k[0] * 0, 1),
            np.repeat(k, 0, 1),
            np.tile(k, (0, 2)),
            np.roll(k[:0], 2),
        ),
    )
    def test_integers_and_empty_arrays(self, backend_config, program):
        k = np.arange(-2, 4, dtype=np.int32).reshape(2, 3)
        found = backend_config.wrap(program)(sf.to_tensor(k))
        assert same([np.asarray(x) for x in program(k)], values(found)) is None

    def test_factories(self, backend_config):
        def make():
            return sf.eye(2, 3, 1), sf.linspace(0, 1, 4), sf.linspace(-3, 4, 3, False, dtype=int)

        expected = np.eye(2, 3, 1, "f"), np.linspace(0, 1, 4, dtype="f"), np.array([-3, -1, 1])
        assert same(list(expected), values(backend_config.wrap(make)())) is None


@testing.parameterize(*testing.product({"function": [np.prod, np.cumprod], "zeros": [1, 2, 3]}))
def test_second_derivatives_of_products_at_zeros(function, zeros):
    x = np.array([2, 0.5, -3, 1.5, 4])
    x[[1, 3, 0][:zeros]] = 0
    testing.function_tester(function, function, [x], second_order=True, backends=())


@pytest.mark.parametrize("convert", [np.array, sf.to_tensor])
@each(
    lambda x: np.linalg.solve(x[:, :2] * 0, x),
    lambda x: np.linalg.cholesky(-x[:, :2]),
    lambda x: np.linalg.inv(x),
    lambda x: np.linalg.norm(x[0], "fro"),
    lambda x: np.einsum("ij,ij", x, x.T),
    lambda x: np.einsum("ii", x),
    lambda x: np.einsum("i", x),
    lambda x: np.einsum("ij->k", x),
    lambda x: np.einsum("...j->j", x),
    lambda x: np.tensordot(x, x.T),
    lambda x: np.vecdot(x, x[:, :1]),
    lambda x: np.pad(x, -1),
    lambda x: np.pad(x[:0], 1, "edge"),
    lambda x: np.repeat(x, -x[0].astype(int), 1),
    lambda x: np.repeat(x, [1, 2], 1),
    lambda x: np.split(x, 2, 1),
    lambda x: np.cumulative_sum(x),
    lambda x: np.diff(x[0, 0]),
)
def test_errors_are_numpys(program, convert):
    with pytest.raises(ValueError) as expected:
        program(np.ones((2, 3)))
    for function in (program, sf.to_static(program)):
        with pytest.raises(expected.type):
            function(convert(np.ones((2, 3))))


@each(lambda x: np.linalg.norm(x, 2), lambda x: np.pad(x, 1, "mean"))
def test_a_form_that_numpy_computes_refuses_a_gradient(program):
    with pytest.raises(NotImplementedError, match="no gradient"):
        program(sf.ones((2, 2), requires_grad=True))


@each(
    lambda x: (np.pad(x, 2, "reflect"), np.pad(x, 1), np.tile(x, (2, 1)), np.repeat(x, 2, 0)),
    lambda x: (np.cumprod(x, 0), np.sort(x, 0), np.diff(x, axis=0), np.roll(x, 2, 0), np.triu(x)),
    lambda x: (np.einsum("ij,kj->ik", x, x), np.tensordot(x, x, (0, 0)), np.linalg.norm(x, axis=0)),
    lambda x: (np.linalg.inv(x @ x.T + sf.eye(len(x))), np.trace(x @ x.T), np.diag(x[:, 0])),
)
def test_a_changing_size_takes_two_translations(program, cache):
    gradient = sf.grad(lambda x: sum([(out * out).sum() for out in program(x)]))
    compiled, rng = sf.to_static(gradient, full_graph=True), np.random.default_rng(0)
    for rows in range(5, 10):
        x = sf.to_tensor(rng.normal(size=(rows, 3)))
        np.testing.assert_allclose(compiled(x), gradient(x), 1e-9, 1e-12)
    assert cache.translate_count == 2


@each(
    lambda a: (np.pad(a, 1), np.tile(a, 2), np.repeat(a, 2, 0), np.triu(a), np.diff(a, 2)),
    lambda a: (np.einsum("ij,kj", a, a), np.tensordot(a, a), np.linalg.norm(a), np.vecdot(a, a)),
)
def test_plain_arrays_need_no_call_into_numpy(program):
    (graph,) = assert_parity(program, lambda: (np.arange(12.0).reshape(3, 4),))
    assert not any(node.op.name == "library" for node in graph.walk())


@pytest.mark.parametrize("backend", ["array", "native"])
def test_gradients_through_a_captured_loop(backend):
    @sf.capture_control_flow
    def relax(x):
        while x.sum() < 40:
            x = x + np.linalg.solve(np.diag(x.cumsum()), np.sort(np.pad(x, 1, "wrap")[:3]) ** 2)
        return x.sum()

    x = sf.to_tensor([3, 1, 2], np.float64)
    compiled = sf.to_static(sf.grad(relax), backend, full_graph=True)
    np.testing.assert_allclose(compiled(x), sf.grad(relax)(x), 1e-11)


def test_logaddexp_of_special_values():
    x = np.array([np.nan, np.inf, -np.inf, 0, 1e308, -700, 1])
    for start in (0, 1):
        assert_parity(lambda x: np.logaddexp(x[:, None], x), lambda start=start: (x[start:],))


def test_generated_einsums_have_numpys_values_and_layout():
    rng = np.random.default_rng(0)
    for _ in range(15):
        sizes = dict(zip("ijkl", rng.integers(1, 4, 4)))
        terms = ["".join(rng.choice([*sizes], rng.integers(4))) for _ in range(rng.integers(2, 4))]
        output = "".join(rng.permutation(sorted(set("".join(terms))))[: rng.integers(4)])
        arrays = [rng.normal(size=[sizes[label] for label in term]) for term in terms]
        arguments = (
            f"{','.join(terms)}->{output}",
            *(x.copy(rng.choice(["C", "F"])) for x in arrays),
        )
        assert_parity(lambda *args: np.einsum(*args), lambda arguments=arguments: arguments)
