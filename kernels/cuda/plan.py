"""A graph as one CUDA module, and what to launch from it for each step."""

from __future__ import annotations

from typing import NamedTuple, TypeGuard

from stillframe.ir.graph import Graph, Node
from stillframe.ir.op import Elementwise, Reduction
from stillframe.ir.ops.indexing import scatter
from stillframe.ir.ops.reductions import matmul
from stillframe.ir.sizes import Size, Symbol, example, product
from stillframe.kernels.cuda import nests
from stillframe.kernels.cuda.source import HALF, PRELUDE, Code
from stillframe.kernels.loops import Buffer, Loop, Product, Step, flatten, sum_of_products
from stillframe.kernels.scheduling import schedule

# Multiplications. cuBLAS gains nothing on fewer, and CuPy cannot record a call to it.
_SMALL_PRODUCT = 2_000_000


class Launch(NamedTuple):
    kernel: int
    arguments: list[Buffer | Symbol]
    tasks: Size
    per_block: int


class Plan:
    def __init__(self, graph: Graph, replays: bool = False) -> None:
        self.program = program = schedule(graph, _renders, in_bands=False)
        outputs = [each.buffer for each in program.outputs if program.is_known(each.shape)]
        # What is somewhere else in each call, by its place in a table of addresses.
        self.table = {each: at for at, each in enumerate([*program.inputs, *outputs]) if replays}
        self.launches: dict[Step, list[Launch]] = {}
        self.scratch: list[Buffer] = []
        texts: dict[str, int] = {}
        for step in flatten(program.steps):
            loop = sum_of_products(*step.operands, *step.results) if _is_small(step) else step
            if isinstance(loop, Loop):
                rendered, scratch = nests.render(loop, lambda: Code(self.table.__contains__))
                self.scratch += scratch
                self.launches[step] = [
                    Launch(
                        texts.setdefault(code.text(), len(texts)),
                        list(code.arguments),
                        tasks,
                        per_block,
                    )
                    for code, tasks, per_block in rendered
                ]
        self.fails = {step for step in self.launches if step.may_fail()}
        self.growing = {
            step: [each for each in step.writes() if not program.is_known(each.size)]
            for step in self.launches
        }
        self.names = [f"kernel{number}" for number in range(len(texts))]
        heading = f'extern "C" __global__ void __launch_bounds__({nests.BLOCK})'
        self.source = PRELUDE + "".join(
            f"{heading} {n}{text}\n" for n, text in zip(self.names, texts)
        )


def _is_small(step: Step) -> TypeGuard[Product]:
    if not isinstance(step, Product) or step.results[0].buffer.dtype == HALF:
        return False
    return example(product(step.results[0].shape) * step.operands[0].shape[-1]) <= _SMALL_PRODUCT


def _renders(node: Node) -> bool:
    if not isinstance(node.op, Elementwise | Reduction) and node.op not in (matmul, scatter):
        return False
    if any(each.dtype.kind == "c" for each in (node, *node.inputs)):
        return False
    if node.op is matmul and node.dtype == HALF:  # whose products must not be rounded
        return not {0, 1} & {*node.shape[-2:], node.inputs[0].shape[-1]}
    return not isinstance(node.op, Elementwise) or node.op.has_form_for(
        [x.dtype for x in node.inputs]
    )
