"""What the tracer tells people: why a graph broke, and why a function was translated again."""

import linecache
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from stillframe.tracer.code.frames import Frame

Location: TypeAlias = tuple[str, int, str, tuple[int, int] | None]  # the fields of a `Where`


@dataclass(frozen=True)
class Where:
    filename: str
    lineno: int
    function: str
    columns: tuple[int, int] | None = field(compare=False)

    def _heading(self, title: str) -> list[str]:
        lines = [f"{title} at {os.path.basename(self.filename)}:{self.lineno}, in {self.function}"]
        source = linecache.getline(self.filename, self.lineno).rstrip()
        if source:
            indent = len(source) - len(source.lstrip())
            lines.append(f"    {source[indent:]}")
            if self.columns and source.isascii():
                start, end = self.columns
                lines.append(" " * (4 + start - indent) + "^" * (min(end, len(source)) - start))
        return lines


@dataclass(frozen=True)
class GraphBreak(Where):
    kind: str
    reason: str
    remedy: str
    consequence: str = "The function still works, but as more than one graph."

    def __str__(self) -> str:
        way_out = f" To avoid that, {self.remedy}." if self.remedy else ""
        ending = [f"{self.reason}.", self.consequence + way_out]
        return "\n".join([*self._heading(f"GraphBreak[{self.kind}]"), *ending])


@dataclass(frozen=True)
class Retranslation(Where):
    guard: str  # what the latest translation expected, and this call did not satisfy

    @property
    def reason(self) -> str:
        return f"this no longer holds: {self.guard}"

    def __str__(self) -> str:
        way_out = "Keep it the same from call to call, or pass what changes as an array."
        return "\n".join([*self._heading("Retranslation"), f"{self.reason}.", way_out])


class GraphBreakError(RuntimeError):
    """A function compiled with `full_graph=True` cannot be one graph."""

    def __init__(self, record: GraphBreak) -> None:
        super().__init__(record)
        self.reason, self.filename, self.lineno = record.reason, record.filename, record.lineno


class InternalFaultWarning(RuntimeWarning):
    """stillframe failed. The call ran in Python instead, and its result is right."""


class TranslationLimitWarning(RuntimeWarning):
    """A function was translated too often. Calls that match no translation now run in Python."""


def locate(frames: Sequence[Any], fallback: Location) -> Location:
    """The place of the innermost of these frames that is the user's own."""
    frame: Frame
    for frame in reversed(frames):
        package = str(frame.globals.get("__name__")).partition(".")[0]
        code, at = frame.program.code, frame.program.instructions[frame.pc].location
        if package != "stillframe" and (
            package not in sys.stdlib_module_names or frame is frames[0]
        ):
            if at is None or at.lineno is None:
                return code.co_filename, code.co_firstlineno, code.co_name, None
            end = at.end_col_offset if at.end_lineno == at.lineno else sys.maxsize
            columns = None if at.col_offset is None else (at.col_offset, end)
            return code.co_filename, at.lineno, code.co_name, columns
    return fallback
