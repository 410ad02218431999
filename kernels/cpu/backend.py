"""The "native" back end: a graph becomes a builtin function."""

from collections.abc import Callable
from contextvars import ContextVar

from stillframe.ir.graph import Graph, Node
from stillframe.ir.op import Elementwise, Reduction
from stillframe.ir.ops.elementwise import cast
from stillframe.ir.ops.indexing import scatter
from stillframe.ir.ops.reductions import matmul
from stillframe.ir.sizes import example, product
from stillframe.kernels.cpu import mathlib, support, target
from stillframe.kernels.cpu.builder import FLOATS, Module
from stillframe.kernels.cpu.entry import Entry
from stillframe.kernels.cpu.pairs import PART_OF
from stillframe.kernels.executable import Executable
from stillframe.kernels.scheduling import schedule

_FEW_PRODUCTS = 20_000
_FEW = 128  # elements, on which the C library beats a call into NumPy's vector loops

# Profiling sets a kind that times itself.
make_entry: ContextVar[Callable[..., Entry]] = ContextVar("make_entry", default=Entry)


def render(graph: Graph, processor: target.Target) -> tuple[str, list[object]]:
    """The LLVM IR of a graph, and the Python objects that it uses."""
    module = Module(processor)
    entry = make_entry.get()(module, schedule(graph, _renders), bool(graph.writes))
    module.define(entry, "entry")
    return str(module), entry.objects


def compile_graph(graph: Graph) -> Executable:
    processor = target.host()
    source, objects = render(graph, processor)
    code = target.link(processor.compile(source), ["entry"], support.symbols())
    return support.as_builtin(code["entry"], (*objects, code))


def _renders(node: Node) -> bool:
    op = node.op
    if not isinstance(op, Elementwise | Reduction) and op not in (matmul, scatter):
        return False
    dtypes = [each.dtype for each in (node, *node.inputs)]
    if not all(dtype.kind in "biu" or dtype in FLOATS or dtype in PART_OF for dtype in dtypes):
        return False
    if dtypes[-1] in PART_OF:
        if op is matmul:  # which has no tile for these
            return example(product(node.shape) * node.inputs[0].shape[-1]) <= _FEW_PRODUCTS
        if op is cast:  # NumPy warns when it drops an imaginary part
            return node.dtype.kind in "bc"
    if isinstance(op, Reduction):
        return node.dtype.kind in op.combine.kinds
    if not isinstance(op, Elementwise):
        return True
    if (
        op.function
        and not mathlib.is_vectorised(op.function)
        and example(product(node.shape)) > _FEW
    ):
        return False
    return op.has_form_for(dtypes[1:])
