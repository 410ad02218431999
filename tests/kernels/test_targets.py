"""Processors other than this one, the thread pool, and the disk cache."""

import os
import platform
import subprocess
import sys

import llvmlite.binding as llvm
import numpy as np
import pytest

import stillframe as sf
from stillframe.kernels.cpu import backend, disk, target
from tests.tracer.parity import assert_parity


def everything(x, w):
    for i in range(20):
        x[i, ::2] += np.sin(x[i + 1, ::-2]) * (x[i, 0] > 0.5)
    y = np.tanh(x @ w.T) + (abs(x) ** w[0]).sum(1, keepdims=True)
    powers = np.exp(y - y.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True), x[x > 0.7].sum(), x.T @ x, abs(x * 1j + w[1])


def arguments(dtype=np.float32):
    rng = np.random.default_rng(0)
    return rng.random((500, 70), dtype), rng.random((93, 70), dtype)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 processor")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("cpu", "features", "width"), [("haswell", "+avx,+avx2,+fma", 32), ("x86-64", "", 16)]
)
def test_narrower_vectors(cpu, features, width, dtype, monkeypatch):
    if not set(features.split(",")) <= {"", *target.host().features.split(",")}:
        pytest.skip("this processor lacks those instructions")
    narrow = target.Target(cpu, features)
    assert narrow.vector_bytes == width
    monkeypatch.setattr(target, "host", lambda: narrow)
    assert_parity(everything, lambda: arguments(dtype))


def test_the_code_compiles_for_aarch64():
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    arm = target.Target("neoverse-n1", "+neon", "aarch64-unknown-linux-gnu")
    (graph,) = sf.explain(everything, *arguments()).graphs
    code = arm.compile(backend.render(graph, arm)[0])
    assert code[:4] == b"\x7fELF" and int.from_bytes(code[18:20], "little") == 183


SCRIPT = """
import hashlib, os, sys, time, numpy as np, stillframe as sf
f = sf.to_static(lambda x: (np.exp(x).sum(), x.sum(0), x @ x.T), full_graph=True)
x = np.random.default_rng(0).random((700, 3000), np.float32)
digest = lambda: hashlib.sha256(b"".join(y.tobytes() for y in f(x))).hexdigest()
first = digest()
time.sleep(0.05)
before = time.process_time()
time.sleep(0.3)
assert time.process_time() - before < 0.1, "a worker spins while idle"
if os.fork() == 0:
    os._exit(digest() != first)
assert os.wait()[1] == 0
print(first)
"""


def run(**settings):
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"} | settings
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", SCRIPT]
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, check=True
    ).stdout


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_any_number_of_threads_gives_one_result_and_survives_a_fork():
    assert len({run(STILLFRAME_NUM_THREADS=count) for count in "125"}) == 1


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("STILLFRAME_CACHE_DIR", str(tmp_path / "code"))
    return tmp_path / "code"


def test_a_graph_is_compiled_once(folder, monkeypatch):
    def call():
        with sf.translation_cache():
            return sf.to_static(lambda x: x * 3 + 1)(np.ones(5)).tolist()

    assert call() == [4] * 5
    monkeypatch.setattr(target.Target, "_compile", None)
    assert call() == [4] * 5
    assert all(not path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir()))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-1] + b"?"),
        lambda path: path.chmod(0o666),
    ],
)
def test_a_damaged_or_exposed_entry_is_replaced(folder, spoil):
    disk.cached("key", lambda: b"old")
    spoil(next(folder.iterdir()))
    assert disk.cached("key", lambda: b"new") == disk.cached("key", None) == b"new"


def test_a_folder_that_cannot_be_written_costs_only_time(folder):
    folder.write_text("a file is in the way")
    assert disk.cached("key", lambda: b"code") == b"code"


def test_the_size_is_capped(folder, monkeypatch):
    monkeypatch.setattr(disk, "MOST_BYTES", 5000)
    for number in range(20):
        disk.cached(str(number), lambda: bytes(1000))
    assert 3000 < sum(path.stat().st_size for path in folder.iterdir()) <= 5000


SCATTERED = """
import ctypes, mmap, numpy as np, stillframe as sf
x = np.ones(100, np.float32)
sf.to_static(lambda x: x + 1)(x)
c = ctypes.CDLL(None)
c.mmap.restype = ctypes.c_void_p
c.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
reserve = lambda size: c.mmap(None, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
large = [reserve(3 << 30) for _ in range(40)]
while reserve(4096) > min(large):
    pass
for start in large:
    c.munmap(ctypes.c_void_p(start + 8192), ctypes.c_size_t(4096))
print(np.allclose(sf.to_static(lambda x: np.tanh(x) * 3.7)(x), np.tanh(x) * 3.7))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="relies on how Linux places mappings")
def test_code_is_linked_where_free_pages_are_far_apart():
    assert subprocess.check_output([sys.executable, "-c", SCATTERED], text=True) == "True\n"


@pytest.mark.skipif("+fma" not in target.host().features, reason="NumPy's rounding varies")
def test_complex_arithmetic_has_numpys_last_bits():
    def fractal(z):
        return z * z[::-1], z**2 + z, abs(z)

    parts = np.random.default_rng(0).standard_normal(600)
    assert_parity(fractal, lambda: (parts.view(complex),), exact=True)


SMALL_STACKS = """
import threading, numpy as np, stillframe as sf

def attend(q, k):
    scores = np.exp(q @ k.mT)
    return (scores / scores.sum(-1, keepdims=True)) @ k

q, k = np.random.default_rng(0).random((2, 8, 496, 16), np.float32)
compiled, results = sf.to_static(attend, full_graph=True), []
threading.stack_size(256 << 10)  # which the workers get too
compiled(q, k)
thread = threading.Thread(target=lambda: results.append(compiled(q, k)))
thread.start()
thread.join()
print(np.allclose(results[0], attend(q, k), 1e-4))
"""


def test_threads_with_small_stacks():
    assert subprocess.check_output([sys.executable, "-c", SMALL_STACKS], text=True) == "True\n"
