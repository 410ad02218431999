"""Long runs, threads, other processes and failing disks. SOAK=1 runs them at full size."""

import copy
import gc
import inspect
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import stillframe as sf
from stillframe import nn, optim
from stillframe.kernels.cpu import target

FULL = os.environ.get("SOAK", "") not in ("", "0")
ROOT = Path(__file__).parent.parent
X = np.linspace(0, 1, 8)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses /proc, fork or rlimits")


def plain(x, scale=2):
    return np.tanh(x) * scale + x.sum()


@sf.to_static
def decorated(x):
    return plain(x)


def rebound(x):
    return plain(x)


rebound = sf.to_static(rebound)
made = sf.to_static(plain, full_graph=True, input_spec=[sf.InputSpec([None], "float64")])


class Scaler:
    def __init__(self):
        self.scale = 2
        self.fast = sf.to_static(self.slow)

    def slow(self, x):
        return plain(x, self.scale)

    def __call__(self, x):
        return self.slow(x)

    @sf.to_static
    def method(self, x):
        return self.slow(x)

    assigned = sf.to_static(slow)


def resident():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def python(source, *arguments, **settings):
    command = [sys.executable, "-c", source, *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | {k: str(v) for k, v in settings.items()}
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def output_of(process):
    with process:
        try:
            output, _ = process.communicate(timeout=120)
        finally:
            process.kill()
    assert process.returncode == 0
    return output


# Memory


def one_graph():
    return lambda: decorated(X)


def training():
    model, x = nn.Linear(4, 2), sf.ones((3, 4))
    opt = optim.SGD(model.parameters(), lr=0.01)

    @sf.to_static
    def step():
        opt.zero_grad()
        (model(x) ** 2).mean().backward()
        opt.step()

    return step


def breaks_and_callbacks():
    @sf.to_static
    def run(x):
        kept = np.sort(x)[x > 0.5]
        return kept * 2 if kept.sum() > 0 else kept

    return lambda: run(X)


def failing_checks():
    @sf.to_static
    def run(x, index):
        try:
            return x[index] * 2
        except IndexError:
            return x

    index = np.array([9])
    return lambda: run(X, index)


@on_linux
@pytest.mark.parametrize("make", [one_graph, training, breaks_and_callbacks, failing_checks])
def test_memory_is_flat_over_many_calls(make):
    call, calls = make(), 1_000_000 if FULL else 20_000
    for _ in range(2000):
        call()
    before, blocks = resident(), sys.getallocatedblocks()
    for _ in range(calls):
        call()
    growth, blocks = resident() - before, sys.getallocatedblocks() - blocks
    print(f"{calls} calls: {growth} bytes, {blocks} objects")
    assert growth < 1 << 20 and blocks < 1000


@on_linux
def test_dropped_functions_free_their_code(monkeypatch):
    libraries, link = weakref.WeakValueDictionary(), target.link

    def noting(*args):
        library = link(*args)
        libraries[id(library)] = library
        return library

    def make_and_drop(numbers):
        for number in numbers:
            scope = {}
            exec(f"def function(x): return x * {number}", scope)
            assert sf.to_static(scope.pop("function"))(X)[-1] == number

    count = 10_000 if FULL else 100
    make_and_drop(range(2, 30))
    monkeypatch.setattr(target, "link", noting)
    before, blocks = resident(), sys.getallocatedblocks()
    make_and_drop(range(100, 100 + count))
    growth, blocks = resident() - before, sys.getallocatedblocks() - blocks
    print(f"{count} functions: {growth} bytes, {blocks} objects")
    assert not libraries
    # LLVM itself keeps about 3 KB of each compilation.
    assert growth < (4 << 20) + 4000 * count and blocks < 1000 + count


# Threads and processes


def test_eight_threads_share_one_function():
    def function(x, out):
        y = np.tanh(x @ x.T)
        out += 1
        return np.sort(y).sum(axis=0) if y.sum() > 0 else y

    run, start, calls = sf.to_static(function), threading.Barrier(8), 5000 if FULL else 100

    def work(number):
        x, out = np.random.default_rng(number).random((20 + 30 * number, 16)), np.zeros(3)
        expected = function(x, np.zeros(3))
        start.wait()
        for _ in range(calls):
            np.testing.assert_allclose(run(x, out), expected)
        return out[0]

    with sf.translation_cache() as cache, ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [calls] * 8
    assert cache.translate_count < 12


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"] if sys.platform == "linux" else ["spawn"])
def test_workers(method):
    large = np.linspace(0, 1, 1_000_000)  # enough to start the thread pool, here and there
    arguments = [large, X, X.astype(np.float32), large]
    decorated(large)
    with multiprocessing.get_context(method).Pool(2) as pool:
        for function in decorated, sf.to_static(plain):
            for x, result in zip(arguments, pool.map_async(function, arguments).get(120)):
                np.testing.assert_allclose(result, plain(x), rtol=1e-5)


@on_linux
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_while_another_thread_compiles():
    def compile_one(number):
        assert sf.to_static(lambda x: x * number)(X)[-1] == number

    def keep_compiling():
        while not done.is_set():
            compile_one(time.perf_counter())

    done = threading.Event()
    compile_one(2)
    with ThreadPoolExecutor(1) as pool:
        compiling = pool.submit(keep_compiling)
        try:
            for _ in range(50 if FULL else 4):
                child = multiprocessing.get_context("fork").Process(target=compile_one, args=(3,))
                child.start()
                child.join(20)
                status = child.exitcode
                child.kill()
                assert status == 0
        finally:
            done.set()
        compiling.result()


PICKLED = {
    "decorated": lambda: decorated,
    "made by a call": lambda: made,
    "made by a call, under the same name": lambda: rebound,
    "made twice": lambda: sf.to_static(decorated, backend="array"),
    "decorated method": lambda: Scaler().method,
    "bound method": lambda: sf.to_static(Scaler().slow),
    "attribute": lambda: Scaler().fast,
    "callable object": lambda: sf.to_static(Scaler()),
}


@pytest.mark.parametrize("name", PICKLED)
def test_a_compiled_function_pickles(name):
    function = PICKLED[name]()
    function(X)
    for again in pickle.loads(pickle.dumps(function)), copy.deepcopy(function):
        with sf.translation_cache() as cache:
            np.testing.assert_allclose(again(X), plain(X))
        assert len(cache.graphs) == 1


def test_pickling_keeps_the_options_and_the_look_of_a_function():
    again = pickle.loads(pickle.dumps(made))
    with pytest.raises(TypeError, match="input_spec"):
        again(X.astype(np.float32))
    assert inspect.isfunction(again) and inspect.signature(again) == inspect.signature(plain)
    assert (again.__name__, again.__module__, again.__wrapped__) == ("plain", __name__, plain)
    assert pickle.loads(pickle.dumps(rebound)) is rebound
    assert type(decorated) is types.FunctionType
    outer = sf.to_static(lambda x, scaler: again(x) + scaler.assigned(x), full_graph=True)
    np.testing.assert_allclose(outer(X, Scaler()), 2 * plain(X))


def test_a_compiled_layer_pickles():
    model, x = sf.to_static(nn.Sequential(nn.Linear(4, 3), nn.ReLU())), sf.ones((2, 4))
    expected = model(x).numpy()
    again = pickle.loads(pickle.dumps(model))
    with sf.translation_cache() as cache:
        np.testing.assert_array_equal(again(x).numpy(), expected)
    assert len(cache.graphs) == 1


# Failing writes

SAVING = """
import itertools, sys, stillframe as sf
for number in itertools.count():
    sf.save({"w": sf.full((1_000_000,), number)}, sys.argv[1])
    print(flush=True)
"""

COMPILING = """
import os, resource, signal, sys, numpy as np, stillframe as sf
if sys.argv[1:]:
    signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[1]))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
with sf.translation_cache() as cache:
    print(sf.to_static(lambda x: (x * 2).sum())(np.ones(9)), len(cache.graph_breaks))
"""

OVERFLOWING = """
import resource, signal, sys, stillframe as sf
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
try:
    sf.save({"w": sf.zeros(10_000)}, sys.argv[1])
except OSError as error:
    print(error)
"""


def test_a_process_killed_while_saving_leaves_a_whole_file(tmp_path):
    path = tmp_path / "state.safetensors"
    for delay in np.linspace(0, 0.03, 25 if FULL else 2):
        with python(SAVING, path) as process:
            process.stdout.readline()
            time.sleep(delay)
            process.kill()
        weights = sf.load(path)["w"].numpy()
        assert weights.shape == (1_000_000,) and (weights == weights[0]).all()


# A write past RLIMIT_FSIZE fails as on a full disk, or with SIG_DFL kills the process halfway.


@on_linux
@pytest.mark.parametrize("action", ["SIG_IGN", "SIG_DFL"])
def test_a_save_that_is_cut_short_keeps_the_old_file(tmp_path, action):
    path = tmp_path / "state.safetensors"
    sf.save({"w": sf.ones(3)}, path)
    with python(OVERFLOWING, path, action, PYTHONDONTWRITEBYTECODE=1) as process:
        if action == "SIG_IGN":
            assert str(path) in output_of(process)
            assert list(tmp_path.iterdir()) == [path]
        else:
            assert process.wait(120) == -signal.SIGXFSZ
    assert sf.load(path)["w"].numpy().tolist() == [1, 1, 1]


@on_linux
@pytest.mark.parametrize("action", ["SIG_IGN", "SIG_DFL"])
def test_a_cache_write_that_is_cut_short_costs_only_a_compilation(tmp_path, action):
    settings = {"STILLFRAME_CACHE_DIR": tmp_path, "PYTHONDONTWRITEBYTECODE": 1}
    with python(COMPILING, action, **settings) as process:
        if action == "SIG_IGN":
            assert output_of(process) == "18.0 0\n" and not list(tmp_path.iterdir())
        else:
            assert process.wait(120) == -signal.SIGXFSZ and list(tmp_path.iterdir())
    assert output_of(python(COMPILING, **settings)) == "18.0 0\n"


def test_importing_loads_neither_an_extra_nor_llvm():
    source = "import sys, stillframe, stillframe.distributed; print(*sys.modules)"
    loaded = {name.partition(".")[0] for name in output_of(python(source)).split()}
    heavy = "llvmlite cupy onnx onnxruntime mpi4py torch jax numba scipy sklearn PIL"
    assert loaded.isdisjoint(heavy.split())
