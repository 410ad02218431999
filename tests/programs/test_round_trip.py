"""A loaded program does what the function did."""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import stillframe as sf
from stillframe.programs import load_program, save_program
from tests.programs.models import CASES, MLP, TABLE, lookups, rows, tensor_rows


@pytest.fixture(params=["native", "array"])
def reloaded(request, tmp_path):
    def reload(function, *examples):
        save_program(function, tmp_path / "program", *examples)
        return load_program(tmp_path / "program", backend=request.param)

    return reload


def assert_same(got, expected):
    assert type(got) is type(expected)
    if isinstance(expected, dict):
        assert_same(list(got.items()), list(expected.items()))
    elif isinstance(expected, tuple | list):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, sf.Tensor):
        assert_same(got.numpy(), expected.detach().numpy())
    elif isinstance(expected, np.ndarray | np.generic):
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-6, strict=True)
    else:
        assert got == expected


@pytest.mark.parametrize("name", CASES)
def test_any_batch_size(name, reloaded):
    function, arguments = CASES[name]
    program = reloaded(function, *arguments(5))
    for n in (5, 1, 2, 3, 37):
        assert_same(program(*arguments(n)), function(*arguments(n)))


@pytest.mark.parametrize("name", CASES)
def test_a_program_pickles(name, tmp_path):
    function, arguments = CASES[name]
    save_program(function, tmp_path / "program", *arguments(5))
    program = pickle.loads(pickle.dumps(load_program(tmp_path / "program", "array")))
    assert_same(program(*arguments(3)), function(*arguments(3)))


def test_a_copy_has_the_state_so_far_and_then_its_own(reloaded):
    total = np.zeros(2)
    program = reloaded(lambda x: np.add(total, x.sum(), out=total) * 1, np.ones(3))
    program(np.ones(3))
    twin = copy.deepcopy(program)
    assert twin(np.ones(2)).tolist() == [5, 5] and program(np.ones(1)).tolist() == [4, 4]


def test_fresh_process_needs_no_source(tmp_path):
    model, (x,) = MLP(), tensor_rows(7)
    save_program(model, tmp_path / "mlp", sf.InputSpec((None, 4)))
    np.savez(tmp_path / "data", x=x.numpy(), y=model(x).detach().numpy())
    code = """
import sys, numpy as np
from stillframe.programs import load_program
data = np.load(sys.argv[1] + "/data.npz")
assert np.allclose(load_program(sys.argv[1] + "/mlp")(data["x"]).numpy(), data["y"], atol=1e-6)
assert "tests.programs.models" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True, timeout=120)


@pytest.mark.parametrize("backend", ["native", "array"])
def test_format_1_still_loads(backend):
    """The file was written once, from the function below. It must never be written again."""
    program = load_program(Path(__file__).with_name("format1.safetensors"), backend)
    for n in (1, 6):
        assert_same(program(rows(n), np.arange(n)), format_1(rows(n), np.arange(n)))


@sf.capture_control_flow
def format_1(x, ids):
    y = np.tanh(x @ TABLE.T / 50) if x.sum() > 0 else -x @ TABLE.T
    for i in range(len(x)):
        y[i, ::2] += x[: i + 1].max()
    return {"y": np.sort(y, axis=1), "picked": TABLE[ids][x > 0], "scale": 0.5}


def test_weights_have_their_state_dict_keys(tmp_path):
    model = MLP()
    for function in (model, model.forward, sf.to_static(model)):
        save_program(function, tmp_path / "mlp", *tensor_rows(2))
        assert load_file(tmp_path / "mlp").keys() == model.state_dict().keys()


def test_nests_constants_and_scalars(reloaded):
    def f(pair, options, scale):
        total = pair[0].sum() * scale + options["bias"]
        return {"total": total, "rest": [len(pair[0]), None, "text", (pair[1] > 0,)]}

    def arguments(n):
        return [rows(n), rows(n)[:, 0]], {"bias": np.float64(2), "mode": "fast"}, 0.5

    program = reloaded(f, *arguments(3))
    assert_same(program(*arguments(6)), f(*arguments(6)))
    pair, options, _ = arguments(3)
    with pytest.raises(ValueError, match=r"args\[2\] was saved as the constant 0.5, but it is 2"):
        program(pair, options, 2)
    with pytest.raises(TypeError, match=r"args\[1\] must be a dict with the keys"):
        program(pair, {}, 0.5)


def test_scalar_whose_class_depends_on_the_path(reloaded):
    @sf.capture_control_flow
    def f(x):
        return x.sum() if x.sum() > 0 else 0.0

    program = reloaded(f, rows(3))
    assert_same(program(np.ones((2, 4))), np.float64(8))
    assert_same(program(-np.ones((2, 4))), np.float64(0))


def test_declared_sizes(reloaded):
    f = sf.to_static(lambda a, b: a @ b, input_spec=[sf.InputSpec((None, None), "float64")] * 2)
    program = reloaded(f, rows(3), rows(2).T)
    assert_same(program(rows(1).T, rows(1)), rows(1).T @ rows(1))
    with pytest.raises(ValueError, match=r"the program needs .* == 0, but args\[0\].shape\[0\] is"):
        program(rows(2), rows(2))


def test_truth_that_python_needs_of_a_free_size(reloaded):
    def f(x):
        return x * 2 if any(n < 3 for n in x.shape) else x + 1

    program = reloaded(f, sf.InputSpec((None, 4)))
    assert_same(program(*tensor_rows(3)), f(*tensor_rows(3)))
    with pytest.raises(RuntimeError, match="took for granted"):
        program(*tensor_rows(2))


def test_leading_one(reloaded):
    assert_same(reloaded(lambda x: x * 2, rows(1))(rows(3)), rows(3) * 2)
    program = reloaded(lambda x, bias: x + bias, rows(5), rows(1))
    assert_same(program(rows(7), rows(1)), rows(7) + rows(1))


def test_wrong_arguments(reloaded):
    program, ids = reloaded(lookups, rows(5), np.arange(5)), np.arange(2)
    for args, error, message in [
        ((rows(2),), TypeError, "takes 2 arguments, but got 1"),
        ((rows(2), [0, 1]), TypeError, "must be a Tensor or an array, but it is a list"),
        ((rows(2, np.float32), ids), TypeError, "must be float64, but it is float32"),
        ((rows(2).T, ids), ValueError, r"must have shape \(None, 4\), but it has \(4, 2\)"),
        ((rows(3), ids), ValueError, r"args\[1\].shape\[0\] must equal args\[0\].shape\[0\]"),
        ((rows(0), ids[:0]), ValueError, "a free size must be at least 1"),
        ((rows(2), ids + 9), RuntimeError, "index 10 is out of bounds for axis 0 with size 10"),
    ]:
        with pytest.raises(error, match=message):
            program(*args)


def test_written_weights_are_state(reloaded):
    total = np.zeros(4)

    def accumulate(x, ids):
        total[...] += x.sum(0)
        return total[ids]

    program, x = reloaded(accumulate, rows(2), np.arange(3)), np.ones((3, 4))
    assert program(x, np.arange(1)) == 3
    with pytest.raises(RuntimeError, match="Nothing was written"):
        program(x, np.array([4]))
    assert program(x, np.arange(1)) == 6
    assert [each.numpy().tolist() for each in program.state_dict().values()] == [[6.0] * 4]
    assert not total.any()


def test_written_and_strided_arguments(reloaded):
    def add_to(a, b):
        a += b

    program, memory = reloaded(add_to, rows(3), rows(3)), rows(6)
    program(memory[::2], memory[::-2])
    assert_same(memory[::2], rows(6)[::2] + rows(6)[::-2])
    tensor = sf.to_tensor(rows(2))
    program(tensor, np.broadcast_to(1.0, (2, 4)))
    assert_same(tensor.numpy(), rows(2) + 1)
    with pytest.raises(ValueError, match=r"writes to args\[0\], which overlaps args\[1\]"):
        program(memory[1:], memory[:-1])
    with pytest.raises(ValueError, match="read-only"):
        program(np.broadcast_to(1.0, (2, 4)), rows(2))


def test_inside_a_compiled_function(reloaded):
    program = reloaded(lambda x: x * 2, rows(2))
    assert_same(sf.to_static(lambda x: program(x + 1) - 1)(rows(3)), (rows(3) + 1) * 2 - 1)


def test_what_cannot_be_saved(tmp_path):
    memory = np.zeros(5)
    head, tail = memory[:4], memory[1:]

    def overlapping(x):
        head[...] = x[0]
        return tail * 2

    for function, error, message in [
        (lambda x: print(x), sf.GraphBreakError, "must be one graph"),
        (overlapping, sf.GraphBreakError, "overlaps another"),
        (lambda x: x.astype(np.clongdouble), ValueError, "no dtype"),
    ]:
        with pytest.raises(error, match=message):
            save_program(function, tmp_path / "program", rows(2))
    assert not list(tmp_path.iterdir())
