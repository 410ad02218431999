"""A graph as one CUDA module, and what to launch from it for each step."""

from __future__ import annotations

import functools
import itertools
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
        self.program = program = schedule(graph, _renders, for_caches=False)
        outputs = [each.buffer for each in program.outputs if program.is_known(each.shape)]
        # What is somewhere else in each call, by its place in a table of addresses.
        self.table = {each: at for at, each in enumerate([*program.inputs, *outputs]) if replays}
        self.launches: dict[Step, list[Launch]] = {}
        self.growing: dict[Step, list[Buffer]] = {}  # whose sizes come from the data
        self.scratch: list[Buffer] = []  # each serves one step, so all can share their memory
        steps, texts = list(flatten(program.steps)), dict[str, int]()
        self.fails = {step for step in steps if isinstance(step, Loop) and step.may_fail()}
        new_code = functools.partial(Code, self.table.__contains__, heeds_checks=bool(self.fails))
        for step in steps:
            loop = sum_of_products(*step.operands, *step.results) if _is_small(step) else step
            if isinstance(loop, Loop):
                rendered, scratch = nests.render(loop, new_code)
                written = [*step.writes(), *filter(None, [scratch])]
                self.growing[step] = [each for each in written if not program.is_known(each.size)]
                if scratch and program.is_known(scratch.size):
                    self.scratch.append(scratch)
                self.launches[step] = [
                    Launch(
                        texts.setdefault(code.text(), len(texts)),
                        list(code.arguments),
                        tasks,
                        per_block,
                    )
                    for code, tasks, per_block in rendered
                ]
        # The schedule plans no memory for single elements, which a CPU keeps in registers.
        singles = {b.memory for step in steps for b in step.writes() if b.memory.size == 1}
        singles -= {*program.inputs, *(region.buffer for region in program.outputs)}
        self.slots = [*program.slots, *(each.dtype.itemsize for each in singles)]
        self.slot_of = program.slot_of | dict(zip(singles, itertools.count(len(program.slots))))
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
