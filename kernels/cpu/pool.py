"""The process's worker threads, as LLVM IR.

A job is a kernel and a number of chunks. The caller takes chunks from the front and workers from
the back, so nobody waits for a thread to wake, and each core tends to see the same data again.
Chunks do not depend on the number of threads, so neither do results.
"""

import sys
from collections.abc import Sequence

from stillframe.ir.types import BOOL, INDEX
from stillframe.kernels.cpu.builder import (
    ALIGNMENT,
    INT,
    POINTER,
    Function,
    Module,
    Operand,
    Value,
    Variable,
)
from stillframe.kernels.cpu.target import FAULT_BITS
from stillframe.kernels.cpu.threads import MOST_THREADS, SCRATCH_BYTES

# A waiting thread polls for some 50 microseconds, and then offers its core to others between polls.
# A worker sleeps after a few milliseconds of that: once woken, it may at first share a core.
_SPINS, _YIELDS = 100_000, 10_000
_YIELD = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
_HALF = 32  # `queue` holds the next chunk in its upper half, and the end in its lower half

_FIELDS = "busy started kernel arguments count grain faults _ queue _ _ _ _ _ _ _ done".split()
_WORKERS_AT = 24  # then a (sleeping, lock) pair for each
STATE_WORDS = _WORKERS_AT + 2 * MOST_THREADS


class _PoolCode(Function):
    def field(self, name: str) -> Value:
        return self.offset(self.const("@pool", POINTER), _FIELDS.index(name), INDEX)

    def worker(self, number: Operand) -> Value:
        return self.offset(self.const("@pool", POINTER), 2 * number + _WORKERS_AT, INDEX)

    def peek(self, address: Value) -> Value:
        return self.value(f"load atomic i64, {address} acquire, align 8", INDEX)

    def atomic(self, how: str, address: Value, operand: Operand) -> Value:
        return self.value(f"atomicrmw {how} {address}, {self.operand(operand)} seq_cst", INDEX)

    def swap_if(self, address: Value, old: Value, new: Value) -> Value:
        pair = self.value(f"cmpxchg {address}, {old}, {new} seq_cst seq_cst", INDEX)
        return self.value(f"extractvalue {{ i64, i1 }} {pair.name}, 1", BOOL)

    def wait(self, polls: Variable) -> None:
        polls.set(polls.get() + 1)
        with self.when(polls.get() > _SPINS):
            self.call(_YIELD, INT)

    def run_chunk(self, job: Sequence[Value], start: Value, scratch: Value) -> None:
        kernel, arguments, count, grain = job
        self.call(kernel.name, None, arguments, start, self.smaller(start + grain, count), scratch)


def define(module: Module, workers: int) -> None:
    """Adds `parallel(kernel, arguments, count, grain, scratch)`, which needs the symbol `pool`."""
    module.declarations["pool"] = "@pool = external global i64"
    _define_drain(module)
    _define_worker(module)
    _define_parallel(module, workers)


def _define_drain(module: Module) -> None:
    """`drain(is_worker, scratch)` runs chunks until none is left."""
    code = _PoolCode(module, None, BOOL, POINTER)
    is_worker, scratch = code.args
    all_faults = code.const(sum(FAULT_BITS.values()), INT)
    with code.repeat():
        queue = code.peek(code.field("queue"))
        front, end = queue >> _HALF, queue & (1 << _HALF) - 1
        with code.when(front >= end):
            code.leave()
        claimed = code.where(is_worker, queue - 1, queue + (1 << _HALF))
        with code.when(code.swap_if(code.field("queue"), queue, claimed)):
            # The job cannot end, so its fields cannot change, while a chunk is claimed.
            kernel, arguments = (code.load(code.field(n), POINTER) for n in ("kernel", "arguments"))
            grain, count = (code.load(code.field(name), INDEX) for name in ("grain", "count"))
            start = code.where(is_worker, end - 1, front) * grain
            code.run_chunk((kernel, arguments, count, grain), start, scratch)
            faults = code.call("fetestexcept", INT, all_faults)
            with code.when(is_worker & (faults != 0), rare=True):
                code.atomic("or", code.field("faults"), code.convert("zext", faults, INDEX))
                code.call("feclearexcept", INT, all_faults)
            code.atomic("add", code.field("done"), 1)
    module.define(code, "drain")


def _define_worker(module: Module) -> None:
    code = _PoolCode(module, None, POINTER)
    (sleeping,) = code.args
    lock = code.load(code.offset(sleeping, 1, INDEX), POINTER)
    code.call("feclearexcept", INT, code.const(sum(FAULT_BITS.values()), INT))
    block = code.call("PyMem_RawMalloc", POINTER, code.operand(SCRATCH_BYTES + ALIGNMENT))
    with code.when(block == code.const(None, POINTER), rare=True):
        code.leave()
    scratch = code.aligned_within(block)
    idle = code.variable(code.operand(0))
    with code.repeat():
        queue = code.peek(code.field("queue"))
        with code.when(queue >> _HALF < queue & (1 << _HALF) - 1):
            code.call("drain", None, code.const(True, BOOL), scratch)
            idle.set(0)
        code.wait(idle)
        with code.when(idle.get() > _SPINS + _YIELDS):
            # A job posted just now is missed, and its caller does it all.
            code.atomic("xchg", sleeping, 1)
            code.call("PyThread_acquire_lock", INT, lock, code.const(1, INT))
            idle.set(0)
    module.define(code, "work")


def _define_parallel(module: Module, workers: int) -> None:
    code = _PoolCode(module, None, POINTER, POINTER, INDEX, INDEX, POINTER)
    kernel, arguments, count, grain, scratch = code.args
    chunks = (count + grain - 1) / grain
    with (
        code.when((2 * count > 3 * grain) & (workers > 0)),
        code.when(code.atomic("xchg", code.field("busy"), 1) == 0),
    ):
        with code.when(code.atomic("xchg", code.field("started"), 1) == 0, rare=True):
            _start_workers(code, workers)
        job = {"kernel": kernel, "arguments": arguments, "count": count, "grain": grain}
        for name, value in (job | {"done": code.operand(0)}).items():
            code.store(value, code.field(name))
        code.atomic("xchg", code.field("queue"), chunks)
        with code.loop(0, code.smaller(chunks - 1, workers)) as number:
            sleeping = code.worker(number)
            with code.when(code.atomic("xchg", sleeping, 0) == 1):
                lock = code.load(code.offset(sleeping, 1, INDEX), POINTER)
                code.call("PyThread_release_lock", None, lock)
        code.call("drain", None, code.const(False, BOOL), scratch)
        polls = code.variable(code.operand(0))
        with code.repeat() as finished:
            with code.when(code.peek(code.field("done")) == chunks):
                code.jump(finished)
            code.wait(polls)
        faults = code.atomic("xchg", code.field("faults"), 0)
        with code.when(faults != 0, rare=True):
            code.call("feraiseexcept", INT, code.convert("trunc", faults, INT))
        code.atomic("xchg", code.field("busy"), 0)
        code.leave()
    with code.loop(0, count, grain) as start:
        code.run_chunk((kernel, arguments, count, grain), start, scratch)
    module.define(code, "parallel")


def _start_workers(code: _PoolCode, workers: int) -> None:
    """Python's portable threads and locks serve here, and need no interpreter."""
    with code.loop(0, workers) as number:
        lock = code.call("PyThread_allocate_lock", POINTER)
        with code.when(lock != code.const(None, POINTER)):
            code.call("PyThread_acquire_lock", INT, lock, code.const(1, INT))
            code.store(lock, code.offset(code.worker(number), 1, INDEX))
            code.call(
                "PyThread_start_new_thread",
                INDEX,
                code.const("@work", POINTER),
                code.worker(number),
            )
