"""`save` and `load`."""

import io
import json
import os
import pickle
import signal
import stat
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

import stillframe as sf
from stillframe import files, nn

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


@pytest.fixture(params=["unnamed", "named"])
def temporary(request, monkeypatch):
    """Both kinds of temporary file."""
    if request.param == "named":
        monkeypatch.setattr(files, "_open_unnamed", lambda folder: None)


def handmade(header, data=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(dtype, shape, end):
    return {"dtype": dtype, "shape": shape, "data_offsets": [0, end]}


def test_every_dtype_and_layout_comes_back(path):
    grid = np.arange(24).reshape(2, 3, 4)
    arrays = {code: grid.astype(code) for code in "?bBhHiIqQefdF"}
    arrays |= {"0-d": np.array(2.5, "e"), "empty": np.zeros((0, 3)), "nan": np.array([np.nan])}
    arrays |= {"strided": grid[:, ::-1, 1::2].T, "broadcast": np.broadcast_to(grid[0], (5, 3, 4))}
    for convert in sf.from_numpy, np.asarray:
        sf.save({name: convert(array) for name, array in arrays.items()}, path)
        loaded, plain = sf.load(path), safetensors.numpy.load_file(path)
        assert loaded.keys() == plain.keys() == arrays.keys()
        for name, array in arrays.items():
            assert_array_equal(loaded[name].numpy(), array, strict=True)
            assert_array_equal(plain[name], array, strict=True)
            loaded[name][...] = 0


def test_nested_state_comes_back_as_it_was(path):
    shared = nn.Parameter([1.0, 2.0])
    plain = {"z": 3, 0: [1e-300, -np.inf, None, True, "é", 2**70], "t": ((), {}), "tensor": "a"}
    clashing = {"a.b": shared, "a": {"b": shared * 2}, "__metadata__": np.array([7], ">i4")}
    sf.save({**plain, **clashing, "rate": np.float32(0.5)}, str(path))
    loaded = sf.load(path)
    assert list(loaded) == [*plain, *clashing, "rate"] and loaded["rate"] == 0.5
    assert repr({key: loaded[key] for key in plain}) == repr(plain)
    assert loaded["a.b"].tolist() == [1, 2] and loaded["a"]["b"].tolist() == [2, 4]
    assert loaded["__metadata__"].tolist() == [7] and not loaded["a.b"].requires_grad


def test_an_empty_dict(path):
    sf.save({}, path)
    assert sf.load(path) == {}


# Version 1 of the format. Files like this one must always load.
VERSION_1 = (
    b"\xe0\x00\x00\x00\x00\x00\x00\x00"
    b'{"__metadata__":{"stillframe":"{\\"version\\": 1, \\"state\\": '
    b'{\\"dict\\": [[\\"m\\", {\\"dict\\": [[0, {\\"tensor\\": \\"m.0\\"}]]}], '
    b'[\\"n\\", [3, {\\"tuple\\": [0.5, null]}]]]}}"},'
    b'"m.0":{"dtype":"F16","shape":[2],"data_offsets":[0,4]}}   \x00<\x00\xc0'
)


def test_version_1_of_the_format(path):
    path.write_bytes(VERSION_1)
    loaded = sf.load(path)
    assert loaded["m"][0].tolist() == [1, -2] and loaded["n"] == [3, (0.5, None)]
    sf.save(loaded, path)
    assert path.read_bytes() == VERSION_1


def test_bfloat16_loads_as_float32(path):
    torch, theirs = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch")
    values = torch.tensor([[1.5, -3e38], [1e-40, torch.nan]]).bfloat16()
    state = {"w": values, "0-d": values[0, 0].clone(), "empty": values[:0].clone()}
    theirs.save_file(state, path, {"format": "pt"})
    for name, tensor in sf.load(path).items():
        assert_array_equal(tensor.numpy(), state[name].float().numpy(), strict=True)
        tensor += 1


def test_a_file_cut_anywhere_is_reported_as_truncated(path):
    for length in range(len(VERSION_1)):
        path.write_bytes(VERSION_1[:length])
        with pytest.raises(ValueError, match=rf"state\.safetensors: .*truncated after {length} "):
            sf.load(path)


def archive():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as file:
        file.writestr("data.pkl", pickle.dumps({}))
    return buffer.getvalue()


FOREIGN = {
    "pickle or": pickle.dumps({"w": 1}),
    "zip archive": archive(),
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\n",
    "not a safetensors file": b"<html>Not found</html>",
    "it is damaged": handmade({"w": entry("F32", [3], 4)}, bytes(4)),
    "w has the dtype F8_E4M3": handmade({"w": entry("F8_E4M3", [1], 1)}, bytes(1)),
    "metadata is damaged": VERSION_1.replace(b'"m.0":', b'"m.1":'),
    "version 2": VERSION_1.replace(b": 1,", b": 2,"),
}


@pytest.mark.parametrize("cause", FOREIGN)
def test_an_error_names_the_file_and_the_cause(path, cause):
    path.write_bytes(FOREIGN[cause])
    with pytest.raises(ValueError, match=rf"state\.safetensors: .*{cause}"):
        sf.load(path)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (nn.Linear(1, 1), "takes a dict"),
        ({"run": {"model": nn.Linear(1, 1)}}, r"run.model, which is a Linear; save its state_dict"),
        ({"z": np.zeros(1, complex)}, "z: safetensors has no complex128"),
        ({"m": np.ma.array([1], mask=[True])}, "m with its mask"),
        ({"t": np.timedelta64(1, "ns")}, "t, which is a timedelta64"),
        ({(1, 2): 3}, r"key \(1, 2\)"),
    ],
)
def test_what_cannot_be_saved_is_named(path, state, message):
    with pytest.raises(TypeError, match=message):
        sf.save(state, path)
    assert not list(path.parent.iterdir())


def test_a_missing_folder_is_named(path, temporary):
    with pytest.raises(FileNotFoundError) as caught:
        sf.save({}, path / "inner")
    assert caught.value.filename == str(path / "inner")


@posix
def test_a_write_that_runs_out_of_room_leaves_the_old_file(path, temporary):
    import resource

    path.write_bytes(VERSION_1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match=r"state\.safetensors"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            sf.save({"w": sf.ones(1000)}, path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == VERSION_1 and list(path.parent.iterdir()) == [path]


@posix
def test_a_process_killed_while_saving_leaves_the_old_file(path):
    path.write_bytes(VERSION_1)
    script = (
        "import os, sys, stillframe as sf\n"
        "os.fsync = lambda file: os.kill(os.getpid(), 9)\n"
        "sf.save({'w': sf.ones(1000)}, sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == -signal.SIGKILL
    assert path.read_bytes() == VERSION_1
    unnamed = files._open_unnamed(str(path.parent))
    if unnamed is not None:
        os.close(unnamed)
        assert list(path.parent.iterdir()) == [path]


@posix
def test_permissions_and_links_are_as_open_leaves_them(path, temporary):
    link, umask = path.with_name("latest"), os.umask(0o027)
    link.symlink_to(path.name)
    try:
        sf.save({"epoch": 1}, link)
    finally:
        os.umask(umask)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    path.chmod(0o604)
    sf.save({"epoch": 2}, link)
    assert link.is_symlink() and sf.load(path) == {"epoch": 2}
    assert stat.S_IMODE(path.stat().st_mode) == 0o604 and len(list(path.parent.iterdir())) == 2
    path.chmod(0o444)
    if not os.access(path, os.W_OK):  # root may write anything
        with pytest.raises(PermissionError):
            sf.save({"epoch": 3}, path)


@posix
def test_a_pipe_is_written_to_and_not_replaced(path):
    os.mkfifo(path)
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        sf.save({"w": sf.ones(1)}, path)
        assert safetensors.numpy.load(reader.read())["w"] == 1 and path.is_fifo()


def test_saving_from_a_compiled_function(path):
    sf.to_static(lambda x: sf.save({"w": x * 2}, path))(sf.ones(2))
    assert sf.load(path)["w"].tolist() == [2, 2]
