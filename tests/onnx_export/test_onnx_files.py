"""What an exported file looks like from outside, and what is refused."""

import errno
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import stillframe as sf
import stillframe.nn.functional as F
from stillframe import nn
from stillframe.onnx_export import export_onnx
from tests.onnx_export.running import Exported, onnx

ROOT = Path(__file__).parents[2]


class MLP(nn.Layer):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(64, 32), nn.Linear(32, 10)

    def forward(self, pixels):
        return F.log_softmax(self.head(F.relu(self.hidden(pixels))), axis=-1)


def signature(model):
    ends = model.session.get_inputs(), model.session.get_outputs()
    return [{each.name: each.shape for each in end} for end in ends]


@pytest.mark.parametrize("example_size", [1, 8])
@pytest.mark.parametrize("wrap", [lambda m: m, sf.to_static, lambda m: m.forward])
def test_the_mlp(tmp_path, wrap, example_size):
    model = Exported(tmp_path, wrap(MLP()), sf.randn((example_size, 64)))
    assert signature(model) == [{"pixels": ["pixels_0", 64]}, {"output": ["pixels_0", 10]}]
    for n in (1, 2, 33):
        model.check(sf.randn((n, 64)))
    assert os.listdir(tmp_path) == ["model.onnx"]


def test_nests_are_named_by_path_and_other_arguments_are_fixed(tmp_path):
    def function(batch, scale, output, *rest):
        y = batch["a"] * scale + batch["b"][0]
        return {"y": y, "again": [y, output], "sum": rest[0].sum()}

    x = np.arange(3.0)
    model = Exported(tmp_path, function, {"a": x, "b": [x + 1]}, 2.0, x + 2, x + 3)
    inputs, outputs = signature(model)
    assert list(inputs) == ["batch.a", "batch.b.0", "output", "rest.0"]
    assert list(outputs) == ["output.y", "output.again.0", "output.again.1", "output.sum"]
    assert [each.tolist() for each in model(x, x, x, x)] == [[0, 3, 6], [0, 3, 6], [0, 1, 2], 3]


def test_inputs_keep_their_names_when_others_want_them(tmp_path):
    def function(output, v3, unused):
        return output * 2 + v3

    x = np.arange(3.0)
    model = Exported(tmp_path, function, x, x + 1, x + 2)
    assert list(signature(model)[0]) == ["output", "v3", "unused"]
    model.check(x, x * 5, x)


def test_specs_say_which_sizes_are_free(tmp_path):
    def scores(q, k):
        return q @ np.swapaxes(k, 1, 2)

    specs = [sf.InputSpec((2, None, 4)), sf.InputSpec((2, None, 4))]
    for function, examples in (scores, specs), (sf.to_static(scores, input_spec=specs), ()):
        model = Exported(tmp_path, function, *examples)
        assert signature(model)[1] == {"output": [2, "q_1", "k_1"]}
        model.check(sf.randn((2, 1, 4)), sf.randn((2, 5, 4)))


@pytest.mark.parametrize("n", [1, 3, 8])
def test_a_test_of_a_free_size_is_not_lost(tmp_path, n):
    def function(x):
        return x * 2 if len(x) > 4 else -x

    Exported(tmp_path, function, np.ones(n)).check(np.ones(n))


STATE = sf.zeros(3)


def prints(x):
    print(x)  # here
    return x


def calls_a_library(x):
    y = x + 1
    y = np.fft.fft(y)  # here
    return abs(y)


@sf.capture_control_flow
def calls_one_in_a_loop(x):
    while x.sum() < 9:
        x = x + np.linalg.pinv(x[None])[:, 0]  # here
    return x


def has_no_scalar_form(x):
    y = np.nextafter(x, x + 1)  # here
    return y * 2


def is_complex(x):
    y = x * 1j  # here
    return abs(y)


def writes_to_its_argument(x):
    x[0] = 1  # here
    return x * 2


def writes_to_state(x):
    STATE[...] += x  # here
    return x * 2


def draws(x):
    noise = sf.rand(3)  # here
    return x + noise


def returns_nothing(x):  # here
    x + 1


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (prints, "print"),
        (calls_a_library, "has no ONNX form"),
        (calls_one_in_a_loop, "np.linalg.pinv has no ONNX form"),
        (has_no_scalar_form, "nextafter has no ONNX form"),
        (is_complex, "complex64 has no ONNX form"),
        (writes_to_its_argument, "writes to `x`"),
        (writes_to_state, "STATE`, and an ONNX model keeps no state"),
        (draws, "keeps no state"),
        (returns_nothing, "returns no array"),
    ],
)
def test_a_refusal_names_the_line_and_leaves_the_old_file(tmp_path, function, reason):
    path = tmp_path / "model.onnx"
    path.write_bytes(b"old")
    with pytest.raises(sf.GraphBreakError, match=re.escape(reason)) as caught:
        export_onnx(function, path, sf.ones(3))
    lines, first = inspect.getsourcelines(function)
    marked = next(at for at, line in enumerate(lines, first) if "# here" in line)
    assert (caught.value.filename, caught.value.lineno) == (__file__, marked)
    assert path.read_bytes() == b"old" and os.listdir(tmp_path) == ["model.onnx"]
    assert not STATE.any()


def test_checks_on_data_and_unused_work_are_dropped(tmp_path):
    def function(x, index):
        np.fft.fft(x)
        x[index]
        return x + x

    specs = sf.InputSpec([None]), sf.InputSpec([], "int64")
    assert Exported(tmp_path, function, *specs).op_types() == {"Add", "Identity"}


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + 1 if any(n % 2 for n in x.shape) else x - 1,
        lambda x: x.sum() if 1 in x.shape else x.max(),
    ],
)
def test_sizes_that_the_graph_is_wrong_for_are_an_error(tmp_path, function):
    model = Exported(tmp_path, function, sf.InputSpec([None, None]))
    model.check(sf.randn((2, 4)))
    with pytest.raises(Exception, match="unsupported_input_sizes"):
        model(sf.randn((1, 4)))


@pytest.mark.parametrize("write", [export_onnx, sf.save_program])
def test_examples_before_the_path_are_explained(tmp_path, write):
    with pytest.raises(TypeError, match=r"\(fn, path, \*example_args\), but path is a tuple"):
        write(nn.ReLU(), (sf.ones(2),), tmp_path / "model")


def test_a_full_disk_leaves_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / "model.onnx"
    export_onnx(lambda x: x + 1, str(path), sf.ones(3))
    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*model\.onnx"):
        export_onnx(lambda x: x * 2, path, sf.ones(3))
    assert path.read_bytes() == before and os.listdir(tmp_path) == ["model.onnx"]


def test_a_model_too_large_for_one_file(tmp_path, monkeypatch):
    monkeypatch.setattr("stillframe.onnx_export.encoding._LIMIT", 8000)
    with pytest.raises(ValueError, match="at most 2 GiB"):
        export_onnx(MLP(), tmp_path / "model.onnx", sf.ones((2, 64)))


def test_nodes_name_their_lines_but_no_folder(tmp_path):
    model = Exported(tmp_path, MLP(), sf.ones((2, 64)))
    assert any("test_onnx_files.py:" in node.name for node in onnx.load(model.path).graph.node)
    assert os.fsencode(Path(__file__).parent) not in model.path.read_bytes()


def test_onnx_is_needed_only_to_export(tmp_path):
    script = (
        "import sys; sys.modules['onnx'] = None\n"
        "from stillframe.onnx_export import export_onnx\n"
        "export_onnx(abs, sys.argv[1], 1)"
    )
    command = [sys.executable, "-c", script, tmp_path / "model.onnx"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "pip install onnx" in done.stderr.splitlines()[-1]
