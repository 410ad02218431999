"""Saving and loading state, as safetensors.

Arrays are the file's tensors. Nesting and plain values are JSON in its metadata, so that loading
runs no code, and any safetensors reader can get at the arrays.
"""

import contextlib
import errno
import json
import os
import secrets
import stat
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from stillframe.runtime import devices
from stillframe.runtime.factories import from_numpy
from stillframe.runtime.tensor import Tensor

_LAYOUT, _VERSION = "stillframe", 1  # the metadata key, and the version of what it holds
_DTYPES = {
    "BOOL": "|b1",
    "U8": "|u1",
    "I8": "|i1",
    **{f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "UIF" for size in (2, 4, 8)},
    "C64": "<c8",
}


def save(state: Mapping[Any, Any], path: str | os.PathLike[str]) -> None:
    """Write a dict of Tensors, arrays, numbers, strings and None, nested in dicts, lists or tuples.

    The file is replaced in one step: after any failure, the old one is whole.
    """
    if not isinstance(state, Mapping):
        raise TypeError(
            f"save() takes a dict, such as model.state_dict(), not a {type(state).__name__}"
        )
    arrays: dict[str, NDArray[Any]] = {}
    layout = json.dumps({"version": _VERSION, "state": _describe(state, (), arrays)})
    is_flat = list(state) == list(arrays) and all(map(_is_array, state.values()))
    write_atomically(path, safetensors.numpy.save(arrays, None if is_flat else {_LAYOUT: layout}))


def _is_array(value: object) -> bool:
    return isinstance(value, Tensor | np.ndarray) or devices.is_array(value)


def _describe(value: Any, keys: tuple[Any, ...], arrays: dict[str, NDArray[Any]]) -> Any:
    """The JSON for `value`. Its arrays go into `arrays`, named after the keys that lead to them."""
    name = ".".join(map(str, keys))
    if hasattr(value, "mask") and isinstance(value, np.ma.MaskedArray):  # np.ma loads slowly
        raise TypeError(f"cannot save {name} with its mask; save its data and its mask apart")
    if _is_array(value):
        # Not numpy(), after which the tape would have to copy whatever it saves of this Tensor.
        data = value._real("save()") if isinstance(value, Tensor) else value
        dtype = data.dtype.newbyteorder("<")
        if dtype.str not in _DTYPES.values():
            raise TypeError(f"cannot save {name}: safetensors has no {data.dtype}")
        while name in arrays or name == "__metadata__":
            name += "'"
        host = data if isinstance(data, np.ndarray) else devices.move(data, devices.CPU)
        arrays[name] = np.asarray(host, dtype, order="C")
        return {"tensor": name}
    if isinstance(value, Mapping):
        for key in value:
            if not isinstance(key, str | int):
                raise TypeError(f"cannot save the key {key!r}: a key is a str or an int")
        return {"dict": [[k, _describe(item, (*keys, k), arrays)] for k, item in value.items()]}
    if isinstance(value, list | tuple):
        items = [_describe(item, (*keys, at), arrays) for at, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    is_plain = isinstance(value, np.generic) and value.dtype.kind not in "mM"  # times have units
    plain = value.item() if is_plain else value
    if plain is None or isinstance(plain, int | float | str):
        return plain
    advice = "; save its state_dict()" if hasattr(value, "state_dict") else ""
    raise TypeError(f"cannot save {name}, which is a {type(value).__name__}{advice}")


def load(path: str | os.PathLike[str]) -> dict[Any, Any]:
    """Read what `save` wrote, or any safetensors file. Arrays become Tensors on the CPU."""
    try:
        header, entries = _read(path)
        tensors = {}
        while entries:  # each is freed once it has been converted
            name, entry = entries.pop()
            tensors[name] = from_numpy(_decode(name, entry))
        layout = (header.get("__metadata__") or {}).get(_LAYOUT)
        return dict(sorted(tensors.items())) if layout is None else _unpack(layout, tensors)
    except ValueError as error:
        raise ValueError(f"cannot load {os.fspath(path)}: {error}") from None


def _read(path: str | os.PathLike[str]) -> tuple[dict[str, Any], list[tuple[str, Any]]]:
    with open(path, "rb") as file:
        content = file.read()
    start = 8 + int.from_bytes(content[:8], "little")
    try:
        entries = safetensors.deserialize(content)  # type: ignore[no-untyped-call, unused-ignore]
    except safetensors.SafetensorError as error:
        raise ValueError(_diagnose(content, start) or f"it is damaged ({error})") from None
    return json.loads(content[8:start]), entries


def _diagnose(content: bytes, start: int) -> str | None:
    """Why safetensors refused these bytes, if it is one of the usual reasons."""
    if content[8:9] != b"{":
        if content.startswith((b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")):
            return "it is a pickle or a zip archive, as torch.save writes, and not safetensors"
        if content.startswith(b"version https://git-lfs"):
            return "it is a Git LFS pointer, and not the safetensors file itself"
        if len(content) > 8:
            return "it is not a safetensors file"
    needed = start
    with contextlib.suppress(ValueError, TypeError, LookupError):
        header = json.loads(content[8:start])
        needed += max(v["data_offsets"][1] for k, v in header.items() if k != "__metadata__")
    return f"it is truncated after {len(content)} bytes" if len(content) < max(needed, 9) else None


def _decode(name: str, entry: Mapping[str, Any]) -> NDArray[Any]:
    kind, data, shape = entry["dtype"], entry["data"], entry["shape"]
    if kind == "BF16":  # the upper half of a float32
        return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32).reshape(shape)
    if kind not in _DTYPES:
        raise ValueError(f"{name} has the dtype {kind}, which NumPy lacks")
    dtype = np.dtype(_DTYPES[kind])
    return np.frombuffer(data, dtype).reshape(shape).astype(dtype.newbyteorder("="))


def _unpack(layout: str, tensors: Mapping[str, Tensor]) -> dict[Any, Any]:
    def build(node: Any) -> Any:
        match node:
            case {"tensor": name}:
                return tensors[name]
            case {"dict": pairs}:
                return {key: build(item) for key, item in pairs}
            case {"tuple": items}:
                return tuple(map(build, items))
            case list():
                return list(map(build, node))
        return node

    try:
        parsed = json.loads(layout)
        if parsed["version"] == _VERSION:
            return dict(build(parsed["state"]))
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise ValueError(f"its {_LAYOUT} metadata is damaged ({error!r})") from None
    raise ValueError(
        f"its format has version {parsed['version']}; this stillframe reads {_VERSION}"
    )


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """As writing to `open(path, "wb")`, but the file only ever has its old or its new content."""
    try:
        old = os.stat(path) if os.path.exists(path) else None
        if old is not None and not stat.S_ISREG(old.st_mode):  # a pipe, say, must stay one
            with open(path, "wb") as file:
                file.write(content)
        elif old is not None and not os.access(path, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        else:
            _replace(os.path.realpath(path), content, old)
    except OSError as error:  # which would name the temporary file, or none
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def _replace(target: str, content: bytes, old: os.stat_result | None) -> None:
    folder = os.path.dirname(target)
    temporary = os.path.join(folder, f".stillframe-{secrets.token_hex(8)}.tmp")
    unnamed = _open_unnamed(folder)
    try:
        with open(temporary, "xb") if unnamed is None else open(unnamed, "wb") as file:
            if old is not None and os.name == "posix":
                for owner in (-1, old.st_gid), (old.st_uid, -1):
                    with contextlib.suppress(OSError):  # only some users may give a file away
                        os.fchown(file.fileno(), *owner)
                os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
            if unnamed is not None:
                # Python follows the link only if it has a descriptor, which the full path ignores.
                os.link(f"/proc/self/fd/{unnamed}", temporary, src_dir_fd=unnamed)
        os.replace(temporary, target)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(temporary)


def _open_unnamed(folder: str) -> int | None:
    """A file that vanishes even if the process is killed, where the system has such files."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            return os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666)
    return None
