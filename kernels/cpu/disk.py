"""Machine code kept on disk. Whatever goes wrong here costs only a compilation."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs

MOST_BYTES = 256 << 20
_SUFFIX = ".stillframe-code"  # nothing else in the folder is ever deleted
_SWEEPS = 16  # about one write in this many looks at the total size


def cached(description: str, make: Callable[[], bytes]) -> bytes:
    """What `make` returns, which must follow from `description` alone."""
    key = hashlib.sha256(description.encode()).digest()
    path = None
    with contextlib.suppress(OSError):
        path = _folder() / (key.hex() + _SUFFIX)
        with path.open("rb") as file:
            _require_private(os.fstat(file.fileno()))
            checksum, code = file.read(len(key)), file.read()
        if checksum == hashlib.sha256(key + code).digest():
            with contextlib.suppress(OSError):
                os.utime(path)
            return code
    code = make()
    if path is not None:
        with contextlib.suppress(OSError):
            _write(path, hashlib.sha256(key + code).digest() + code)
            if key[0] % _SWEEPS == 0 or len(code) > MOST_BYTES // 1000:
                _sweep(path.parent)
    return code


def _folder() -> Path:
    folder = Path(
        os.environ.get("STILLFRAME_CACHE_DIR") or platformdirs.user_cache_dir("stillframe")
    )
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def _require_private(status: os.stat_result) -> None:
    """The code will be run, so nobody else may have written it."""
    if hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & 0o022):
        raise PermissionError


def _write(path: Path, content: bytes) -> None:
    handle, name = tempfile.mkstemp(_SUFFIX, dir=path.parent)
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(content)
        os.replace(name, path)
    finally:
        Path(name).unlink(missing_ok=True)


def _sweep(folder: Path) -> None:
    """Delete what was used longest ago, until the rest fits."""
    entries = [(each.stat(), each) for each in folder.glob("*" + _SUFFIX)]
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        total += status.st_size
        if total > MOST_BYTES:
            path.unlink(missing_ok=True)
