"""Values that the tape keeps for the backward pass."""

from typing import Any

from stillframe.ir.ops.views import follow_array
from stillframe.runtime import devices
from stillframe.runtime.array import Array, Storage
from stillframe.runtime.modes import open_recording


class SavedValue:
    """An array as it was when an op used it. Restoring gives that, or fails; never newer data."""

    __slots__ = ("data", "kind", "path", "storage", "version")

    def __init__(self, array: Array) -> None:
        self.kind, self.data, self.path = array._new, array._value(), array._path
        self.storage = array._storage
        self.version = self.storage.version
        if self.storage.exposed and not array._traced:
            self.data, self.path = devices.copy(self.data, "K"), None  # type: ignore[assignment]
        else:
            self.storage.saved = self.version

    def restore(self, walk: object = None) -> Any:
        storage, restored = self.storage, self.kind(self.data)
        if storage.version != self.version:
            if getattr(storage, "branch", None) is not None:
                raise storage.unresolved()
            raise RuntimeError(
                f"a {self.data.dtype} tensor of shape {self.data.shape} that the gradient needs "
                "was overwritten in place; write x = x + y for x += y, or copy() it first"
            )
        if restored._traced:
            open_recording().restored.add(storage)
        elif storage.backup is not None and self.path is not None:
            xp = devices.namespace(restored.device)
            return self.kind(follow_array(self.path, xp, storage.backup))
        return restored


def expose(storage: Storage) -> None:
    """Hand memory to code whose writes we cannot see. From here on the tape keeps copies of it."""
    if storage.saved == storage.version and not storage.exposed:
        storage.backup = devices.copy(storage.data)
    storage.exposed = True
