"""The file: safetensors, with a version, a checksum and the description in its metadata."""

import json
import os
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from stillframe.programs import limits
from stillframe.programs.limits import Invalid, need

VERSION = 1
_VERSION, _TEXT, _CHECKSUM = (f"stillframe.program{key}" for key in (".version", "", ".crc32"))


def pack(text: str, tensors: Mapping[str, NDArray[Any]]) -> bytes:
    metadata = {_VERSION: str(VERSION), _TEXT: text, _CHECKSUM: _checksum(text, tensors)}
    content: bytes = safetensors.numpy.save(dict(tensors), metadata)
    _check_header(content[:9], len(content))
    return content


def unpack(path: str | os.PathLike[str]) -> tuple[Any, dict[str, NDArray[Any]]]:
    """The description and the tensors. No tensor is read until the header has been accepted."""
    with open(path, "rb") as raw:
        _check_header(raw.read(9), os.fstat(raw.fileno()).st_size)
    try:
        opener: Any = safetensors.safe_open
        with opener(os.fspath(path), "numpy") as file:
            metadata = file.metadata() or {}
            _check_version(metadata.get(_VERSION))
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise Invalid(f"it is damaged or truncated ({error})") from None
    text = metadata.get(_TEXT, "")
    intact = metadata.get(_CHECKSUM) == _checksum(text, tensors)
    need(intact, "it is damaged: its checksum does not match")
    return json.loads(text), tensors


def _check_header(start: bytes, file_size: int) -> None:
    need(len(start) == 9, f"it is truncated after {file_size} bytes")
    need(start.endswith(b"{"), "it is not a safetensors file")
    length, most = int.from_bytes(start[:8], "little"), limits.HEADER_BYTES
    need(length <= most, f"it is too large: its header has {length} bytes, and the limit is {most}")
    need(8 + length <= file_size, f"it is truncated after {file_size} bytes")


def _check_version(version: str | None) -> None:
    if version is None:
        raise Invalid("it holds tensors but no program; load() reads such files")
    need(version.isascii() and version.isdigit(), "it is damaged: its version is not a number")
    newer = f"its format has version {version:.20}, and this stillframe reads up to {VERSION}"
    need(int(version[:20]) <= VERSION, f"{newer}; upgrade stillframe")
    need(int(version) > 0, "it is damaged: there is no format 0")


def _checksum(text: str, tensors: Mapping[str, NDArray[Any]]) -> str:
    crc = zlib.crc32(text.encode())
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name].reshape(-1).view(np.uint8).data, crc)
    return f"{crc:08x}"
