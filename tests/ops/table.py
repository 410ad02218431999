"""The one table of ops. Each function serves as its own reference, on NumPy's arrays."""

# ruff: noqa: E501  (a row to a line)
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import stillframe as sf
from stillframe.ir.op import OPS


class Case(NamedTuple):
    function: Callable
    shapes: tuple
    domain: tuple | None  # by default the magnitudes are in (0.2, 0.9), with either sign
    plain: bool  # whether a trace of plain arrays has it too

    def inputs(self, dtype, strided=False):
        """No two elements are so close that float16 or a finite difference would swap them."""
        rng, sizes = np.random.default_rng(0), [int(np.prod(shape)) for shape in self.shapes]
        values = rng.permutation(np.geomspace(*(self.domain or (0.21, 0.89)), sum(sizes)))
        values = values if self.domain else values * rng.choice([1, -1], len(values))
        pieces = np.split(values.astype(dtype), np.cumsum(sizes)[:-1])
        arrays = [piece.reshape(shape) for piece, shape in zip(pieces, self.shapes)]
        return [scattered(each) for each in arrays] if strided else arrays


def scattered(x):
    """The same elements, column-major, with gaps, and backwards along every axis."""
    room = np.zeros([2 * size for size in x.shape], x.dtype, order="F")
    view = room[(*[slice(None, None, -2)] * x.ndim, ...)]
    view[...] = x
    return view


def case(function, *shapes, domain=None, plain=True):
    return Case(function, shapes, domain, plain)


POSITIVE = (0.3, 1.9)
DOMAINS = dict.fromkeys("sqrt log log2 log10 power".split(), POSITIVE) | {"arccosh": (1.2, 3)}
MASK = [True, False, True]  # a list suits every device
CUBE = (2, 3, 2)


def elementwise(ufunc):
    function = (lambda x: ufunc(x)) if ufunc.nin == 1 else (lambda x, y: ufunc(x, y))
    return case(function, *[(2, 1, 3), (4, 1)][: ufunc.nin], domain=DOMAINS.get(ufunc.__name__))


def scalar_and_in_place(f):
    def forms(x, y):
        first, second = x * 1, x * 1
        return f(x, 0.6), f(0.6, y), f(first, y, out=first), f(y, second, out=second)

    return case(forms, (2, 3), (3,), domain=POSITIVE)


def reduction(f):
    return case(lambda x: (f(x), f(x, 1), f(x, (0, -1), keepdims=True)), CUBE)


def assigned(key):
    def write(x, y):
        x = x * 1
        x[key] = y
        return x

    return write


def written_through_views(x, y):
    base = x * 1
    row, column = base[1], base.T[::-1][0]
    row *= y
    column += np.sin(y[:2])
    return base * row


def written_into_a_constant(x):
    base = np.zeros_like(x, order="C")
    flat = base.reshape(-1)
    base[:, 1:] = x[:, :2] ** 2
    return flat


def shifted_onto_itself(x):
    x = x * 1
    x[1:] *= x[:-1]
    return x


def added_at(x, y):
    x = x * 1
    np.add.at(x, [1, 1, 0], y)
    return x


def sorted_in_place(x):
    x = x * 1
    x.sort(0)
    return x


def identity_like(x):
    return np.triu(np.tril(np.ones_like(x)))


def definite(x):
    return (x + x.mT) * 0.25 + identity_like(x) * 2


def regular(x):
    return x + identity_like(x) * 3


def padded(mode):
    return case(lambda x: (sf.pad(x, ((1, 0), (2, 7)), mode), sf.pad(x[:1], 2, mode)), (2, 3))


def einsum(subscripts, *shapes, **options):
    return case(lambda *xs: sf.einsum(subscripts, *xs), *shapes, **options)


ARITHMETIC = "add subtract multiply divide power maximum minimum".split()
COMPARISONS = "less less_equal greater greater_equal equal not_equal".split()
LOGIC = "logical_and logical_or logical_xor".split()
TESTS = [getattr(sf, name) for name in COMPARISONS + LOGIC]
BITS = [getattr(sf, f"bitwise_{name}") for name in "and or xor left_shift right_shift".split()]

# fmt: off
TABLE = {
    **{name: elementwise(op.ufunc) for name, op in OPS.items() if op.grads and getattr(op, "ufunc", None)},
    **{f"{name} forms": scalar_and_in_place(getattr(sf, name)) for name in ARITHMETIC},
    **{name: reduction(getattr(sf, name)) for name in "sum prod max min mean var std".split()},
    **{f"pad {mode}": padded(mode) for mode in "constant edge reflect symmetric wrap".split()},
    "comparisons": case(lambda x, y: [f(x, z) for f in TESTS for z in (y, 0.5)], (2, 3), (3,)),
    "classes": case(lambda x: (sf.isnan(x), sf.isinf(x), sf.isfinite(x), sf.signbit(x)), (3,)),
    "bits": case(lambda x: [f(sf.argsort(x), 2) for f in BITS], (5,)),
    "clip and round": case(lambda x: (sf.clip(x, -0.5, 0.5), sf.round(x * 3), x.round(1)), (4,)),
    "real and imag": case(lambda x: (sf.real(x) * x.real, sf.imag(x) + x.conj()), (3,)),
    "cast": case(lambda x: x.astype(np.float64).astype(x.dtype), (3,)),
    "where": case(lambda x, y: sf.where(MASK, x, y), (2, 1), (3,)),
    "correction": case(lambda x: (sf.var(x, correction=1), sf.std(x, 0, ddof=1)), (3, 2)),
    "counts": case(lambda x: (sf.count_nonzero(x > 0, 1), sf.any(x > 0), sf.all(x > 0, 0)), CUBE),
    "cumsum": case(lambda x: (sf.cumsum(x), x.cumsum(1), np.add.accumulate(x)), CUBE),
    "cumprod": case(lambda x: (sf.cumprod(x, -1), x.cumprod(0)), (2, 5)),
    "cumulative": case(lambda x: (sf.cumulative_sum(x, axis=1, include_initial=True), sf.cumulative_prod(x[0], include_initial=True)), (2, 3)),
    "diff": case(lambda x, y: (sf.diff(x, 2), sf.diff(x, axis=0, prepend=y, append=x[:1])), (2, 4), ()),
    "vector products": case(lambda x, y: (x @ y, y @ x.mT, y @ y, sf.outer(y, x)), (2, 2, 3), (3,)),
    "matmul": case(lambda x, y: (x @ y, x @ y[0], x[0, 0] @ y[0], sf.dot(x, y[0]), sf.dot(x[0, 0, 0], y)), (2, 1, 2, 3), (3, 3, 2)),
    "tensordot": case(lambda x, y: (sf.tensordot(x, y), sf.tensordot(x, y, ([1, 0], [0, 1])), sf.tensordot(y, y, 0), sf.tensordot(y, y)), CUBE, (3, 2)),
    "vecdot": case(lambda x, y: (sf.vecdot(x, y), sf.linalg.vecdot(x, y, axis=-2)), CUBE, (3, 2)),
    "einsum product": einsum("ij,jk->ki", (2, 3), (3, 4)),
    "einsum batch": einsum("...qd,...kd", (2, 1, 2, 3), (2, 4, 3)),
    "einsum chain": einsum("ab,cd,bc,d->a", (2, 3), (2, 4), (3, 2), (4,)),
    "einsum broadcast": einsum("ij,ij,k->ki", (2, 1), (2, 3), (2,)),
    "einsum trace": einsum("iji,j", (2, 3, 2), (3,)),
    "einsum diagonal": einsum("ii->i", (3, 3), plain=False),
    "einsum lists": case(lambda x: (sf.einsum(x, [1, 0]), sf.einsum(x, [0, 1], x, [2, 1], [2])), (2, 3)),
    "solve": case(lambda a, b: (sf.linalg.solve(regular(a), b), sf.linalg.solve(regular(a), b[:, 0])), (2, 3, 3), (3, 2)),
    "inv": case(lambda a: sf.linalg.inv(regular(a)), (2, 3, 3)),
    "cholesky": case(lambda a: (sf.linalg.cholesky(definite(a)), sf.linalg.cholesky(definite(a[0]), upper=True)), (2, 3, 3)),
    "vector norms": case(lambda x: [sf.linalg.norm(x, p, 1) for p in (None, 0, 1, 3, -1, np.inf, -np.inf)], (2, 3)),
    "matrix norms": case(lambda x: [sf.linalg.norm(x, p, (2, 1), True) for p in ("fro", 1, -1, np.inf)], CUBE),
    "whole norms": case(lambda x: (sf.linalg.norm(x), sf.linalg.vector_norm(x, ord=1), sf.linalg.matrix_norm(x)), CUBE),
    "select": case(lambda x: x[1, None, ::-2], (2, 3)),
    "permute": case(lambda x: (sf.permute_dims(x, (1, 2, 0)), sf.moveaxis(x, 0, -1), sf.matrix_transpose(x)), CUBE),
    "reshape": case(lambda x: (x.T.reshape(-1), sf.squeeze(sf.expand_dims(x, (0, 2)), 0)), (2, 3)),
    "flip": case(lambda x: (sf.flip(x), sf.fliplr(x), sf.flipud(x)), (2, 3)),
    "broadcast_to": case(lambda x, y: [sf.broadcast_to(y, (2, 1, 2, 3, 2)[5 - n :]) for n in range(6)] + [sf.broadcast_to(x, (2, 1, 2, 3, 2))], (3, 1), ()),
    "broadcast_arrays": case(lambda x, y: [each * 2 for each in sf.broadcast_arrays(x, y)], (2, 1), (3,)),
    "concat": case(lambda x, y: (sf.concat([x, y, x], 1), sf.stack([y, y], -1), sf.concat([x, y], None)), (2, 1), (2, 3)),
    "split": case(lambda x: (*sf.split(x, 2, -1), sf.split(x, [1, 2])[1], sf.split(x, [3, 9], 1)[2]), (3, 4)),
    "array_split": case(lambda x: sf.array_split(x, 3, 1), (2, 5)),
    "unstack": case(lambda x: (*sf.unstack(x, axis=1), *sf.unstack(x[0])), (2, 3)),
    "roll": case(lambda x: (sf.roll(x, 8), sf.roll(x, (1, -1), (0, 1)), sf.roll(x, (1, 1), 1)), (2, 3)),
    "tile": case(lambda x: (sf.tile(x, 2), sf.tile(x, (2, 1, 2)), sf.tile(x, 1)), (2, 3)),
    "repeat": case(lambda x: (sf.repeat(x, 2), x.repeat(3, 0), sf.repeat(x, [2, 0, 1], 1)), (2, 3)),
    "repeat by data": case(lambda x: sf.repeat(x, sf.argsort(x[0]), 1), (2, 3)),
    "pad with values": case(lambda x, y: (sf.pad(x, (1, 2), constant_values=y), sf.pad(x, 1, constant_values=0.5)), (2, 3), (2, 2)),
    "triangles": case(lambda x: (sf.tril(x), sf.triu(x, 1), sf.tril(x[0, :, 0], -1)), CUBE),
    "diagonal": case(lambda x: (sf.diagonal(x, -1, 1, 2), sf.diag(x[0], 1)), CUBE, plain=False),
    "diag and trace": case(lambda x: (sf.diag(x[0], -1), sf.diag(x[0], 2), sf.trace(x), x.trace(1)), (2, 3)),
    "meshgrid": case(lambda x, y: (*sf.meshgrid(x, y), *sf.meshgrid(x, y, x, indexing="ij", sparse=True)), (2,), (3,)),
    "sort": case(lambda x: (sf.sort(x), sf.sort(x, None), sorted_in_place(x), x.argsort(0)), (3, 4)),
    "search": case(lambda x, y: (sf.searchsorted(sf.sort(x), y), sf.argmax(y, 1), sf.argmin(y), sf.isin(y, x)), (4,), (2, 3)),
    "unique": case(lambda x: sf.unique_all(sf.stack([x, x[::-1]])), (3,)),
    "nonzero": case(lambda x: (x[x > 0], sf.nonzero(x > 0)[1] + 0), (2, 3)),
    "take": case(lambda x: (sf.take(x, [2, 2], 1), sf.take_along_axis(x, sf.argsort(x, 0) // 2, 0)), (3, 3)),
    "gather": case(lambda x: [each.copy() for each in (x[[0, 0, -1]], x[MASK], x[:, [[1], [1]], [0, 1]])], (3, 2, 2)),
    "update": case(assigned(np.s_[:, 1:]), (2, 3), (2,)),
    "update by mask": case(assigned(MASK), (3, 2), ()),
    "update through views": case(written_through_views, (2, 3), (3,)),
    "update of a constant": case(written_into_a_constant, (2, 3)),
    "update onto itself": case(shifted_onto_itself, (4,)),
    "scatter": case(assigned([1, 1, 0]), (3, 2), (3, 2)),
    "scatter columns": case(assigned(np.s_[:, [2, 0, 2]]), (2, 3), (3,)),
    "scatter by mask": case(assigned(MASK), (3,), (2,)),
    "scatter add": case(added_at, (3, 2), (3, 1)),
}
# fmt: on
