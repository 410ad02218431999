"""The places where translations of one function start: its entry, and after each graph break."""

from __future__ import annotations

import itertools
import logging
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from stillframe.ir.graph import Graph
from stillframe.runtime import backends, devices
from stillframe.runtime.array import Array
from stillframe.tracer.code.frames import Position, handled_error
from stillframe.tracer.code.resume import Finisher, caller, while_handling
from stillframe.tracer.history import History
from stillframe.tracer.kinds import is_a
from stillframe.tracer.pacing import Pacing
from stillframe.tracer.reports import (
    GraphBreak,
    GraphBreakError,
    InternalFaultWarning,
    Location,
    Retranslation,
    TranslationLimitWarning,
    locate,
)
from stillframe.tracer.script import Script
from stillframe.tracer.specs import Declaration
from stillframe.tracer.translator import AS_WRITTEN, Jump, Translation, Translator

MOST_TRANSLATIONS = 32  # at one site
_CHEAP = 12  # lines of guards

_log = logging.getLogger("stillframe")


class Options(NamedTuple):
    backend: str
    full_graph: bool
    declared: Declaration | None = None
    is_quiet: bool = False  # about the limit on translations


class Records:
    """What has happened in a cache."""

    forced_break: int | None = None  # for tests: break each function at this instruction

    def __init__(self) -> None:
        self.translate_count = 0
        self.hit_count = 0
        self.graphs: list[Graph] = []
        self.graph_breaks: list[GraphBreak] = []
        self.retranslations: list[Retranslation] = []


class Compilation:
    """The sites of one function. It must not refer to the function, which owns it."""

    def __init__(self, records: Records, options: Options, where: Location, home: str) -> None:
        self.records, self.options, self.where, self.home = records, options, where, home
        self.entry = Site(self, (), raising=False)
        self.has_warned, self.has_arrays = options.is_quiet, False
        self.pacing = Pacing()
        self.translations: Counter[Hashable] = Counter()
        self._last_rest = 1
        self._pauses: dict[Any, Pause] = {}
        self._reported: set[GraphBreak] = set()

    def pause_at(self, positions: tuple[Position, ...]) -> Pause:
        key = tuple(position.key for position in positions)
        if key not in self._pauses:
            self._pauses.setdefault(key, Pause(self, positions))
        return self._pauses[key]

    def rest_if_pointless(self) -> None:
        """Without arrays, guards and breaks only cost time. Look again, ever more rarely."""
        if not (self.has_arrays or self.entry.rest or self.options.full_graph):
            self.entry.rest = self._last_rest = self._last_rest * 8

    def leave_slow_loops(self, where: Location) -> None:
        reason = "this loop breaks on every pass, with too little to compile in between"
        consequence = "The function still works, but the rest of it runs in Python."
        self.report(GraphBreak(*where, "slow-loop", reason, "", consequence))
        for site in (pause.returned for pause in list(self._pauses.values())):
            if self.pacing.is_slow(site.positions):
                site.run = site.in_python

    def report(self, record: GraphBreak) -> None:
        if self.options.full_graph:
            raise GraphBreakError(record)
        if record not in self._reported:
            self._reported.add(record)
            self.records.graph_breaks.append(record)
            _log.info("%s", record)


class Pause:
    """A stack of frames that waits for a call."""

    def __init__(self, compilation: Compilation, positions: tuple[Position, ...]) -> None:
        self.call = caller(positions)
        self.returned = Site(compilation, positions, raising=False)
        handlers = [p.program.instructions[p.pc].handler is not None for p in positions]
        self.failed = Site(compilation, positions, raising=True) if any(handlers) else None
        self._outer_frames = max((at for at, has in enumerate(handlers) if has), default=0)

    def fail(self, values: tuple[Any, ...], error: BaseException) -> Jump:
        """A handler sees a traceback that starts in its own frame."""
        entry, skipped = error.__traceback__, -1
        while entry is not None:
            skipped += not entry.tb_frame.f_globals.get("__name__", "").startswith(
                "stillframe.tracer"
            )
            if skipped == self._outer_frames:
                error.__traceback__ = entry
                break
            entry = entry.tb_next
        return Jump((self.failed, (*values, error)))


class Site:
    """`run` is the newest translation. Each hands calls that it does not match to the last."""

    def __init__(self, owner: Compilation, positions: tuple[Position, ...], raising: bool) -> None:
        self.owner, self.positions, self.raising = owner, positions, raising
        # Recursion reaches one instruction with ever new stacks, which then share one limit.
        is_recursive = len({id(each.program.code) for each in positions}) < len(positions)
        self._account: Hashable = positions[-1].key if is_recursive else self
        self.where = locate(positions, owner.where)
        self.pause_at = owner.pause_at
        self.history = History()
        self.scripts: list[Script] = []
        self.run: Callable[..., Any] = self._miss
        self.rest = 0  # calls to leave to Python before `run` is tried again
        self._finisher = Finisher()
        self._is_full = False

    def _miss(self, *values: Any) -> Any:
        if not self._is_full and not self.owner.pacing.is_slow(self.positions):
            with backends.compiling:
                run = self._find_or_translate(values)
            if run is not None:
                return run(*values)
        return self.in_python(*values)

    def _find_or_translate(self, values: tuple[Any, ...]) -> Callable[..., Any] | None:
        owner, records = self.owner, self.owner.records
        failures = [script.first_failure(values) for script in self.scripts]
        if None in failures:  # another thread has just made it
            return self.run
        if owner.translations[self._account] == MOST_TRANSLATIONS:
            self._give_up(str(failures[-1]) if failures else "the depth of recursion")
            return None
        script = Script(len(values))
        translation = self._translate(values, script)
        if translation.graph_break is not None:
            owner.report(translation.graph_break)
        records.translate_count += 1
        if translation.graph is not None:
            records.graphs.append(translation.graph)
        if failures and not str(failures[-1]).startswith(_OTHER_ARM):
            record = Retranslation(*self.where, str(failures[-1]))
            records.retranslations.append(record)
            _log.info("%s", record)
        body = translation.body or [
            f"return {script.constant(self.in_python)}({', '.join(script.parameters)})"
        ]
        counted = [f"{script.constant(records)}.hit_count += 1", *body]
        if not owner.has_arrays and (self.scripts or self.positions or len(script.lines) > _CHEAP):
            counted.insert(0, f"{script.constant(owner.rest_if_pointless)}()")
        self.run = script.finish(self.where[2], counted, otherwise=self.run)
        self.scripts.append(script)
        owner.translations[self._account] += 1
        if translation.end and owner.pacing.add(self.positions, translation.end, translation.graph):
            owner.leave_slow_loops(self.where)
        if script.first_failure(values) is not None:  # something it read changes by itself
            return None
        records.hit_count -= 1
        return self.run

    def _translate(self, values: tuple[Any, ...], script: Script) -> Translation:
        owner = self.owner
        pacing = None if owner.options.full_graph else owner.pacing
        translator = Translator(
            self, values, script, owner.options.backend, owner.home, owner.report, pacing
        )
        if owner.options.declared and not self.positions:
            self.history.declared = owner.options.declared.free_axes(*values[1:])
        try:
            translation = translator.translate(
                None if self.positions else owner.records.forced_break
            )
            owner.has_arrays |= translator.has_arrays or _holds_array(values)
            return translation
        except Exception as error:
            details = "".join(traceback.format_exception(error))
            self._warn(
                InternalFaultWarning, f"stillframe failed, so this runs in Python:\n{details}"
            )
            return Translation(
                None, None, GraphBreak(*self.where, "internal-fault", repr(error), "")
            )

    def _give_up(self, guard: str) -> None:
        reason = f"it was translated {MOST_TRANSLATIONS} times, and this keeps changing: {guard}"
        consequence = "Calls that match none of those translations run in Python."
        self.owner.report(GraphBreak(*self.where, "too-many-translations", reason, "", consequence))
        self._is_full = True
        if not self.owner.has_warned:
            self.owner.has_warned = True
            self._warn(TranslationLimitWarning, f"{self.where[2]}: {reason}. {consequence}")

    def _warn(self, category: type[Warning], message: str) -> None:
        warnings.warn_explicit(message, category, *self.where[:2])

    def in_python(self, *values: Any) -> Any:
        """Have the function, or the rest of the innermost paused frame, run untraced."""
        if not self.positions:
            return AS_WRITTEN
        remaining = iter(values)
        frames = [position.frame(remaining) for position in self.positions]
        if self.raising:
            while not frames[-1].catch(values[-1]):
                frames.pop()
        else:
            frames[-1].complete(values[-1])
        *outer, innermost = frames
        positions = self.positions[: len(outer)]
        pause, state = self.pause_at(positions), values[: sum(len(p.labels) for p in positions)]
        try:
            request = while_handling(handled_error(outer), self._finisher.prepare, innermost)
            result = while_handling(handled_error(outer), pause.call, *request)
        except BaseException as error:
            if pause.failed is None:
                raise
            return pause.fail(state, error)
        return Jump((pause.returned, (*state, result))) if outer else result


_OTHER_ARM = (
    "the last operation's result == ",
    "the last operation's result is the end",
    "the last operation's result is not the end",
)


def _holds_array(value: Any, depth: int = 3) -> bool:
    """Whether an array is in plain view, though a break may have come before its first use."""
    if depth and type(value) in (tuple, list, dict):
        items = value.values() if type(value) is dict else value
        return any(_holds_array(item, depth - 1) for item in itertools.islice(items, 16))
    return is_a(value, Array) or devices.is_array(value)
