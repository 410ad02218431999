"""Whatever a file holds, loading and running it gives a result or an error that names the cause."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save

from stillframe.programs import container, limits, load_program

GOOD = Path(__file__).with_name("format1.safetensors").read_bytes()
N, K = ({"size": [[1, at]]} for at in (0, 1))  # the argument's length, and a symbol to bind


def constant(value, dtype="int64", shape=()):
    data = np.array(value, dtype).tobytes().hex()
    return ["constant", [], {"type": {"type": [dtype, shape]}, "data": {"bytes": data}}]


def span(start, length, step=1):
    return {"to": [{"span": [start, length, step]}]}


def library(function, *args):
    call = {"call": [args, {"dict": []}, []]}
    return [
        "library",
        [0],
        {"function": function, "arguments": call, "type": {"type": ["int64", [N]]}},
    ]


@pytest.fixture
def program(tmp_path):
    def load(*nodes, formulas=(), backend="native"):
        """Value 0 is the argument, a vector of int64. The last value is the result."""
        description = {
            "arguments": [{"slot": [0, "array"]}],
            "result": {"slot": [0, "array"]},
            "inputs": [{"type": ["int64", [N]]}],
            "weights": [],
            "symbols": [3, 3, *formulas],
            "graph": {"nodes": nodes, "outputs": [len(nodes)], "writes": []},
        }
        (tmp_path / "program").write_bytes(container.pack(json.dumps(description), {}))
        return load_program(tmp_path / "program", backend)

    return load


FILES = {
    "truncated after 0 bytes": b"",
    "truncated after 100 bytes": GOOD[:100],
    "damaged or truncated": GOOD[:-1],
    "checksum does not match": GOOD[:-1] + b"\x01",
    "not a safetensors file": b"PK\x03\x04" + bytes(100),
    "too large: its header": (1 << 40).to_bytes(8, "little") + GOOD[8:],
    "version 2, and this stillframe reads up to 1": GOOD.replace(b'version":"1"', b'version":"2"'),
    "tensors but no program": save({"weight": np.zeros(3)}),
}


@pytest.mark.parametrize("message", FILES)
def test_bad_file(message, tmp_path):
    (tmp_path / "bad").write_bytes(FILES[message])
    with pytest.raises(ValueError, match=f"cannot load .*bad: .*{message}"):
        load_program(tmp_path / "bad")


GRAPHS = {
    "no op is 'system'": [["system", [], {}]],
    "no value 1": [["negative", [1], {}]],
    "np.load is not among": [library("load", "file")],
    "not a value that may stand here": [library("sort", {"pickle": ""})],
    "symbol 1 is used where it has no value": [["iota", [], {"count": K}]],
    "reaches outside axis 0": [["select", [0], span(1, N)]],
    "an extent is negative": [["iota", [], {"count": -1}]],
    "elements, and the type": [constant(1, shape=[64])],
    "an array has over": [["iota", [], {"count": limits.ELEMENTS + 1}]],
    "its axes cannot be": [["sum", [0], {"axes": [1]}]],
    "an operand stands where an attribute should": [["sum", [0, 0], {}]],
    "neither 0 nor 1": [
        ["constant", [], {"type": {"type": ["bool", []]}, "data": {"bytes": "02"}}]
    ],
    "more positions than were found": [
        ["cast", [0], {"dtype": {"dtype": "bool"}}],
        ["positions", [1], {}],
        ["result", [2], {"index": 0}],
        ["negative", [3], {}],
    ],
    f"over {limits.NODES} nodes": [["negative", [0], {}]] * limits.NODES,
}


@pytest.mark.parametrize("message", GRAPHS)
def test_bad_graph(message, program):
    with pytest.raises(ValueError, match=message):
        program(*GRAPHS[message])


def test_formula_that_doubles_at_each_step(program):
    sizes = [N, *({"size": [[1, at]]} for at in range(2, 60))]
    formulas = [["floordiv", size, {"size": [*size["size"], [1]]}] for size in sizes[:-1]]
    with pytest.raises(ValueError, match="a size has over"):
        program(["iota", [], {"count": sizes[-1]}], formulas=formulas)


@pytest.mark.parametrize("backend", ["native", "array"])
def test_missing_checks_are_made_when_it_runs(program, backend):
    first = [["select", [0], {"to": [0]}], ["bind", [1], {"symbol": K}]]
    quotient, wraps = {"size": [[1, 2]]}, {"size": [[1, 1, 1, 1, 1]]}
    for nodes, good, bad in [
        ([["gather", [0, 0], {}]], [1, 0], [1 << 40, 0]),
        ([["select", [0], span(0, 2)]], [1, 0], [1]),
        ([*first, ["select", [0], span(K, 1)]], [1, 0], [-1, 0]),
        ([*first, ["iota", [], {"count": wraps}]], [2], [1 << 16]),
        ([*first, ["iota", [], {"count": quotient}]], [1], [0]),
    ]:
        loaded = program(*nodes, formulas=[["floordiv", N, K]], backend=backend)
        loaded(np.array(good))
        with pytest.raises((RuntimeError, ValueError), match=r"the program (failed|needs)"):
            loaded(np.array(bad))


def test_library_call_cannot_write_to_an_argument(program):
    loaded = program(library("cumsum", {"operand": 0}, 0, None, {"operand": 0}))
    with pytest.raises(RuntimeError, match="read-only"):
        loaded(np.arange(3))


@pytest.mark.skipif(sys.platform != "linux", reason="it forks, and limits its memory")
def test_fuzz(tmp_path):
    settings = {
        "PYTHONMALLOC": "debug",  # which finds writes past the end of the arena
        "STILLFRAME_CACHE_DIR": str(tmp_path / "cache"),
        "STILLFRAME_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }
    done = subprocess.run(
        [sys.executable, "-m", "tests.programs.fuzzing", tmp_path, "0", "250"],
        cwd=Path(__file__).parents[2],
        env=os.environ | settings,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    tally = json.loads(done.stdout)
    assert tally["ran"] > 10 and tally["refused"] > 100


def test_proof_with_exponentially_many_cases(program):
    formulas = [["min", N, limit] for limit in range(2, 42)]
    count = {"size": [[1, at] for at in range(2, 42)]}
    assert len(program(["iota", [], {"count": count}], formulas=formulas)(np.arange(1))) == 40
