"""Each test starts this file under `mpiexec`, with the names of the programs to run."""

import importlib.util
import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import stillframe as sf
from stillframe import distributed, nn, optim
from stillframe.deploying import standalone
from stillframe.runtime import job

ROOT = Path(__file__).parent.parent
MPIEXEC = shutil.which("mpiexec", path=os.path.dirname(sys.executable)) or shutil.which("mpiexec")
needs_mpi = pytest.mark.skipif(
    not (MPIEXEC and importlib.util.find_spec("mpi4py")), reason="needs mpi4py and mpiexec"
)


def launch(ranks, *arguments):
    command = [MPIEXEC, "-n", str(ranks), sys.executable, *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "STILLFRAME_NUM_THREADS": "1"}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as process:
        try:
            output, _ = process.communicate(timeout=120)
        except subprocess.TimeoutExpired:
            process.terminate()  # which, unlike a kill, the launcher passes on
            pytest.fail(f"the job hangs:\n{process.communicate()[0]}")
    return process.returncode, output


# Programs for two ranks. Each is given its rank, and a decorator that may compile.

PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


def same(tensor, expected):
    np.testing.assert_allclose(tensor.numpy(), expected, rtol=1e-6)


def in_step(rank):
    """One exchange too many or too few would pair this one with another."""
    same(distributed.average(sf.full((7,), 100.0 * rank)), 50)


@program
def broadcast(rank, compiled):
    sf.seed(rank)
    model = nn.Linear(3, 2)
    extras = {"n": sf.full((), rank), "mask": sf.full((2, 3), bool(rank)).T, "none": sf.zeros(0)}

    @compiled(full_graph=True)
    def share():
        distributed.broadcast_parameters(model, root=1)
        distributed.broadcast_parameters(extras, root=1)
        distributed.broadcast_parameters([])

    share()
    sf.seed(1)
    same(model.weight, nn.Linear(3, 2).weight.numpy())
    assert extras["n"].item() == 1 and extras["mask"].all() and model.weight.requires_grad


@program
def buckets_of_mixed_dtypes(rank, compiled):
    kinds = [(40, "f4"), ((), "f8"), ((3, 50), "f4"), (5, "f2"), (0, "f4"), (9, "f4")]
    params = [sf.zeros(shape, dtype, requires_grad=True) for shape, dtype in kinds]
    for at, param in enumerate(params):
        param.grad = sf.full_like(param, 10_000 * (at + 1) - 64 * rank).detach()
    before, usual, job.BUCKET_BYTES = params[0].grad, job.BUCKET_BYTES, 200
    compiled(lambda: distributed.average_gradients([*params, params[0]]), full_graph=True)()
    job.BUCKET_BYTES = usual
    assert params[0].grad is before
    for at, param in enumerate(params):
        assert param.grad.dtype == param.dtype
        same(param.grad, 10_000 * (at + 1) - 32)


@program
def none_is_dropped_merged_or_moved(rank, compiled):
    def exchange(x, y):
        first = distributed.average(x)
        distributed.average(y)
        return distributed.average(x + 1), distributed.average(x), first

    run = compiled(exchange, full_graph=True) if rank else exchange
    for size in (2, 3, 4):
        for result, mean in zip(run(sf.full((size,), 2.0 * rank), sf.ones(5)), (2, 1, 1)):
            same(result, mean)


@program
def gradients_that_are_none(rank, compiled):
    shared, lonely, unused = params = [nn.Parameter(sf.ones(2)) for _ in range(3)]
    opt = optim.SGD(params, lr=1)

    @compiled(full_graph=True)
    def step(uses_lonely):
        opt.zero_grad()
        (shared.sum() + (4 * lonely.sum() if uses_lonely else 0)).backward()
        distributed.average_gradients(params)
        opt.step()

    for users in ([0], [], [1], [0, 1], [0]):
        step(rank in users)
        assert unused.grad is None and (lonely.grad is None) == (not users)
    same(shared, -4), same(lonely, -9), same(unused, 1)


@program
def all_ranks_skip_a_step_that_overflows_on_one(rank, compiled):
    param = nn.Parameter(sf.zeros(2, np.float16))
    opt = optim.SGD([param], lr=1)
    opt.loss_scaling(scale=1024.0)

    @compiled(full_graph=True)
    def step(x):
        opt.minimize((param * x).sum(), after_backward=distributed.average_gradients)

    with np.errstate(over="ignore", invalid="ignore"):
        for slopes in [(1, 3), (1, 100), (2, 4)]:
            step(sf.full(2, slopes[rank], np.float16))
    same(param, -5)


def lookup(table, index):
    try:
        return table[index]
    except IndexError:
        return table[0] * 0


@program
def a_check_fails_on_one_rank(rank, compiled):
    def after(x, index):
        mean = distributed.average(x)
        return distributed.average(lookup(mean, index))

    def before(x, index):
        return distributed.average(lookup(x, index))

    def across_a_break(x, index):
        """Python finishes `inner`, and the exchanges are met again in another graph."""
        x = inner(x)
        mean = distributed.average(x)
        return distributed.average(lookup(mean, index))

    def inner(x):
        return x + x.sum().item() * 0

    for function, failed in ((after, 1), (before, 0.5), (across_a_break, 1)):
        run = compiled(function)
        for fails in (False, True, False, True):
            index = sf.to_tensor(9 if fails and rank else 1)
            same(run(sf.full((3,), 1.0 + 2 * rank), index), failed if fails else 2)
            in_step(rank)


@program
def an_error_after_the_exchange(rank, compiled):
    run = compiled(lambda x, index: distributed.average(x)[index])
    if rank:
        with pytest.raises(IndexError):
            run(sf.ones(3), sf.to_tensor(9))
    else:
        same(run(sf.ones(3), sf.to_tensor(0)), 1)


@program
def a_warning_that_is_an_error(rank, compiled):
    """A graph reports it at the end, so Python raises before it has used what was exchanged."""
    with warnings.catch_warnings(), sf.translation_cache() as cache:
        warnings.simplefilter("error")
        run = compiled(lambda x: distributed.average(1 / x))
        run(sf.ones(7))
        if cache.graphs and rank:
            with pytest.raises(RuntimeWarning, match="divide by zero"):
                run(sf.zeros(7))
        elif cache.graphs:
            run(sf.ones(7))


@program
def branches_and_loops(rank, compiled):
    @compiled
    @sf.capture_control_flow
    def run(x, count):
        for _ in range(count):
            x = distributed.average(x) + 1 if x.sum() > 2 else 1 + distributed.average(x)
        return x

    for count in (1, 2, 40):
        same(run(sf.full((2,), 2.0 * rank), count), 1 + count)


@program
def calls_that_do_not_match(rank, compiled):
    with pytest.raises(RuntimeError, match=f"rank {1 - rank} made another call"):
        compiled(lambda x: distributed.average(x))(sf.ones(2 + rank))


@program
def bad_arguments(rank, compiled):
    with pytest.raises(TypeError, match="floating"):
        compiled(lambda x: distributed.average(x))(sf.arange(2))
    with pytest.raises(TypeError, match="not a ndarray"):
        compiled(lambda x: distributed.average_gradients([x]))(np.ones(2))
    with pytest.raises(ValueError, match="no rank 2"):
        compiled(lambda x: distributed.broadcast_parameters(x, root=2))(sf.ones(2))


def run_programs(backend):
    warnings.simplefilter("error", sf.InternalFaultWarning)

    def compiled(function=None, **options):
        if backend == "eager":
            return function or compiled
        return sf.to_static(function, backend, **options)

    for each in PROGRAMS:
        each(distributed.rank(), compiled)
        in_step(distributed.rank())
        print(f"{each.__name__} holds", flush=True)


def fail(how):
    if how == "early" and "1" in (os.environ.get("PMI_RANK"), os.environ.get("PMIX_RANK")):
        raise FileNotFoundError("no data")
    step = sf.to_static(lambda x, index: distributed.average(x[index]))
    for number in range(5):
        is_due = number == 3 and distributed.rank() == 1
        if is_due and how == "exit":
            sys.exit("out of data")
        if is_due and how == "return":
            return
        if is_due and how == "crash":
            os._exit(3)
        step(sf.ones(3), sf.to_tensor(9 if is_due else 0))


@needs_mpi
@pytest.mark.parametrize("backend", ["eager", "array", "native"])
def test_programs(backend):
    status, output = launch(2, __file__, "run_programs", backend)
    assert status == 0 and output.count(" holds") == 2 * len(PROGRAMS), output


@needs_mpi
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_ranks_together_equal_one_process_on_the_joined_batch(ranks):
    status, output = launch(ranks, ROOT / "examples" / "train_parallel.py")
    assert status == 0 and f"world size {ranks}: the weights are within" in output, output


@needs_mpi
@pytest.mark.parametrize(
    ("how", "messages"),
    [
        ("raise", ["rank 1 failed", "IndexError"]),
        ("exit", ["out of data", "rank 1 is exiting"]),
        ("return", ["rank 1 is exiting"]),
        ("crash", []),
        ("early", ["no data"]),
    ],
)
def test_a_rank_that_fails_ends_the_job(how, messages):
    status, output = launch(2, __file__, "fail", how)
    assert status != 0 and all(message in output for message in messages), output


def test_a_function_that_communicates_cannot_be_exported():
    with pytest.raises(sf.GraphBreakError, match="other ranks"):
        standalone(lambda x: distributed.average(x), [sf.ones(3)])


def test_without_mpi4py_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", None)
    with pytest.raises(ImportError, match="pip install mpi4py"):
        job.current.__wrapped__()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
