"""Linear systems, over stacks of square matrices in float32 or wider."""

from stillframe.ir.op import Op, Value
from stillframe.ir.ops.elementwise import where
from stillframe.ir.ops.reductions import matmul, transposed
from stillframe.ir.ops.sources import iota
from stillframe.ir.ops.views import permute, reshape
from stillframe.ir.sizes import equal
from stillframe.ir.types import ArrayType


def _t(x: Value) -> Value:
    return permute(x, to=transposed(len(x.shape)))


def _square(x: ArrayType) -> ArrayType:
    if len(x.shape) < 2 or not equal(*x.shape[-2:]):
        raise ValueError(f"the last two axes of {x} must be square")
    return x


# The right-hand side is a stack of matrices too.
solve: Op = Op(
    name="solve",
    infer=lambda x, y: matmul.infer(_square(x), y),
    array=lambda xp, x, y: xp.linalg.solve(x, y),
    grads=(lambda g, x, out: -matmul(solve(_t(x), g), _t(out)), lambda g, x: solve(_t(x), g)),
    may_fail=True,
)

inv = Op(
    name="inv",
    infer=_square,
    array=lambda xp, x: xp.linalg.inv(x),
    grads=(lambda g, out: -matmul(_t(out), matmul(g, _t(out))),),
    may_fail=True,
)


def _cholesky_grad(g: Value, out: Value) -> Value:
    """The operand stands for a symmetric matrix, so its gradient is symmetric."""
    columns = iota.like(g, count=out.shape[-1])
    rows = reshape(columns, to=(out.shape[-1], 1))
    inner = matmul(_t(out), g)
    mirrored = where(rows >= columns, inner, _t(inner))
    return solve(_t(out), _t(solve(_t(out), mirrored))) * 0.5


cholesky = Op(
    name="cholesky",
    infer=_square,
    array=lambda xp, x: xp.linalg.cholesky(x),
    grads=(_cholesky_grad,),
    may_fail=True,
)
