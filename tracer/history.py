"""Which numbers and sizes have changed between the calls of a function."""

from typing import Any

from stillframe.tracer.values import same_constant


class History:
    """The numbers that earlier translations saw. One is constant until it is seen to change."""

    def __init__(self) -> None:
        self._first: dict[str, Any] = {}
        self._changed: set[str] = set()
        self.declared: dict[int, list[int]] = {}  # the free axes of this call's arguments, by id

    def varies(self, label: str, value: Any) -> bool:
        first = self._first.setdefault(label, value)
        if type(first) is not type(value):
            self._first[label] = value
        elif not same_constant(first, value):
            self._changed.add(label)
        return label in self._changed
