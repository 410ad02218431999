"""Makes one translation: from a starting point to the return, or to the next graph break.

A trace changes nothing real. So when it meets something that it cannot do, it is thrown away and
run again, told to stop just before the instruction that led there.
"""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from stillframe.ir.graph import Graph
from stillframe.ir.ops.collective import communicates
from stillframe.kernels.executable import GraphFailed
from stillframe.runtime import backends, collective, devices, errstate
from stillframe.runtime.array import Array
from stillframe.runtime.modes import MODES, Untraceable, current_modes, recording
from stillframe.tracer import semantics
from stillframe.tracer.code import operations
from stillframe.tracer.code.frames import Frame, Position, Request, handled_error
from stillframe.tracer.code.instructions import Kind
from stillframe.tracer.code.resume import perform, while_handling
from stillframe.tracer.history import History
from stillframe.tracer.inputs import disjoint
from stillframe.tracer.interpreter import Stopped, Tracer
from stillframe.tracer.kinds import is_a
from stillframe.tracer.outputs import Outputs
from stillframe.tracer.outside import all_different, require_distinct
from stillframe.tracer.pacing import Pacing
from stillframe.tracer.rebuild import Rebuilder
from stillframe.tracer.reports import GraphBreak, Location, locate
from stillframe.tracer.script import Script, tuple_of
from stillframe.tracer.values import Raised, Ref, Retrace, TooLarge, is_builtin_type


class Jump(tuple[Any, tuple[Any, ...]]):
    """What a translation returns at a break: the site to continue at, and its values."""

    __slots__ = ()


# Asks the wrapper to call the function itself, so that recursion takes no frames but the wrapper's.
AS_WRITTEN = Jump()


class Start(Protocol):
    """Where a translation begins. With no positions, it is the call `(function, args, kwargs)`."""

    positions: tuple[Position, ...]
    raising: bool  # the last value is an exception to handle, not the result that was awaited
    history: History
    where: Location

    def in_python(self, *values: Any) -> Any: ...

    def pause_at(self, positions: tuple[Position, ...]) -> Any: ...


@dataclass
class Translation:
    body: list[str] | None  # None where Python must run the code
    graph: Graph | None = None
    graph_break: GraphBreak | None = None
    end: tuple[Position, ...] = ()  # where it pauses


@dataclass
class Translator:
    start: Start
    values: Sequence[Any]
    script: Script
    backend: str
    home: str
    on_break: Callable[[GraphBreak], None]
    pacing: Pacing | None
    has_arrays: bool = False

    def translate(self, stop: int | None = None) -> Translation:
        cause: GraphBreak | None = None
        first_stop, must_roll = stop, set[Any]()
        while True:
            self.script.shortcut = None
            self.t = t = Tracer(self.script, self.start.history, stop, self.home, must_roll)
            t.pacing = self.pacing
            try:
                return contextvars.copy_context().run(self._attempt, t, cause)
            except Retrace:
                cause, stop = None, first_stop
            except Raised:
                return Translation(None)  # so that Python raises it, with its own traceback
            except (TooLarge, RecursionError) as error:
                limit = str(error) if is_a(error, TooLarge) else "its calls nest too deeply"
                cause = self._record(
                    Untraceable("too-large", f"the function is not traced: {limit}")
                )
                return Translation(None, None, _in_python(cause))
            except Untraceable as problem:
                if t.may_avoid_break(problem):
                    cause, stop = None, first_stop
                    continue
                cause = cause or self._record(problem)
                step = t.step if problem.at is None else problem.at
                if step == 0 or (stop is not None and step >= stop):
                    return Translation(
                        None, None, None if cause.kind == "error" else _in_python(cause)
                    )
                stop = step
            finally:
                self.has_arrays |= t.inputs.device is not None
                t.discard()

    def _record(self, problem: Untraceable) -> GraphBreak:
        where = locate(problem.frames or self.t.frames, self.start.where)
        return GraphBreak(*where, problem.kind, problem.cause, problem.remedy)

    def _attempt(self, t: Tracer, cause: GraphBreak | None) -> Translation:
        recording.set(t.inputs)
        self.end: tuple[Position, ...] = ()
        before = current_modes()
        try:
            ending = self._trace(t)
        except Stopped:
            cause = cause or self._record(Untraceable("forced", "a test asked for this break"))
            ending = self._pause(t, cause)
        finally:
            for mode, value in zip(MODES, before) if t.uses_tape else ():
                self.script.require(
                    f"{self.script.constant(mode.get)}() is {value}", f"{mode.name} is {value}"
                )
        for generator in t.generators:
            if generator.frame and generator.started and generator.frame.instruction.handler:
                problem = "a generator is dropped inside a `try` or `with`, and must be cleaned up"
                raise Untraceable("escape", problem, "use it up", t.born[id(generator)].step)
        outputs = Outputs(t, self.backend)
        rebuild = Rebuilder(t, outputs)
        effects = [template.format(*map(rebuild, values)) for template, values in t.effects]
        for mode, value in zip(MODES, before):
            if mode.get() != value:
                effects.append(f"{self.script.constant(mode.set)}({mode.get()})")
        last = ending(rebuild)
        rebuild.finish()
        graph = backends.prepare(outputs.finish())
        require_distinct(t.script, t.outside)
        running = self._check_errstate() if t.inputs.op_count or graph.roots else []
        running += self._run_graph(graph, outputs) if graph.roots else []
        body = [*running, *outputs.after, *rebuild.lines, *effects, *rebuild.after_effects, *last]
        unconfirmed = cause is not None and cause.kind == "error"
        return Translation(
            body, graph if graph.roots else None, None if unconfirmed else cause, self.end
        )

    def _trace(self, t: Tracer) -> Callable[[Rebuilder], list[str]]:
        positions = self.start.positions
        labels = [f"{p.program.code.co_name}.{name}" for p in positions for name in p.labels]
        labels += (
            ["the last operation's result"]
            if positions
            else [self.start.where[2], "args", "kwargs"]
        )
        refs = [Ref(*each, None) for each in zip(self.values, self.script.parameters, labels)]
        if positions:
            remaining = iter(refs)
            t.frames += [position.frame(remaining) for position in positions]
            for frame in t.frames:
                t.adopt_globals(frame.globals)
            refs[-1].free = True  # what could not be traced is likely to differ each time
            if self.start.raising:
                t.unwind(Raised(refs[-1]), 0)
            else:
                t.frames[-1].complete(refs[-1])
            result = t.run(0)
        else:
            refs[2].trusted = True
            result = t.perform(Request(*refs))
            if type(result) is Frame:
                t.push(result)
                result = t.run(0)
        return lambda rebuild: [f"return {rebuild(result)}"]

    def _pause(self, t: Tracer, cause: GraphBreak) -> Callable[[Rebuilder], list[str]]:
        frame = t.frames[-1]
        request = (
            frame.copy().begin() if frame.instruction.kind in (Kind.APPLY, Kind.CALL) else None
        )
        if request is not None and not _reads_frame(t, request):
            frame.begin()
        elif t.step == 1 or cause.kind == "error":
            raise Untraceable(cause.kind, cause.reason, at=0)
        else:  # Stop short of it. The next translation starts here, and leaves it to Python.
            request, frame.pc = Request(operations.nothing, (), {}), frame.pc - 1
        paused = [each.pause(lambda value: _has_lifetime(t, value)) for each in t.frames]
        self.end = tuple(position for position, _ in paused)
        point = self.start.pause_at(self.end)
        constant = self.script.constant

        def ending(rebuild: Rebuilder) -> list[str]:
            state = [rebuild(value) for _, values in paused for value in values]
            function, args, kwargs = request
            arguments = ", ".join((rebuild(function), rebuild(args), rebuild(kwargs)))
            call, handled = f"{constant(point.call)}({arguments})", handled_error(t.frames)
            if handled is not None:
                arguments = f"{rebuild(handled)}, {constant(point.call)}, {arguments}"
                call = f"{constant(while_handling)}({arguments})"
            lines = [f"result = {call}"]
            if point.failed is not None:
                failure = f"  return {constant(point.fail)}({tuple_of(state)}, error)"
                lines = ["try:", f"  {lines[0]}", "except BaseException as error:", failure]
            if cause.kind == "error":  # it was no error, only not traced
                lines.append(
                    f"{constant(self.on_break)}({constant(replace(cause, kind='unsupported'))})"
                )
            values = tuple_of([*state, "result"])
            return [*lines, f"return {constant(Jump)}(({constant(point.returned)}, {values}))"]

        return ending

    def _hand_over(self) -> str:
        values = ", ".join(self.script.parameters)
        return f"return {self.script.constant(self.start.in_python)}({values})"

    def _check_errstate(self) -> list[str]:
        constant = self.script.constant
        usual = f"{constant(errstate.current)}() is {constant(errstate.DEFAULT)}"
        return [f"if not ({usual} or {constant(errstate.is_lenient)}()): {self._hand_over()}"]

    def _run_graph(self, graph: Graph, outputs: Outputs) -> list[str]:
        script, constant, inputs = self.script, self.script.constant, self.t.inputs
        run = backends.build(graph, self.backend, inputs.device or devices.CPU)
        in_python = again = self._hand_over()
        careful = errstate.undoing(run, [graph.inputs.index(node) for node in graph.writes])
        if communicates(graph):
            run, careful = map(collective.journaled, (run, careful))
            values = ", ".join(script.parameters)
            again = f"return {constant(_replay)}({constant(self.start.in_python)}, {values})"
        chosen, lines = constant(run), list[str]()
        if graph.writes:
            chosen = f"({constant(careful)} if {constant(errstate.warnings_raise)}() else {chosen})"
        written = [each.data for each in outputs.written]
        others = [each.data for each in inputs.arrays.values() if each.data not in set(written)]
        apart, spared = "matches", []
        if written and len(inputs.arrays) > 1:
            apart = script.read(
                f"{constant(disjoint)}({tuple_of(written)}, {tuple_of(others)})", ""
            )
            different = all_different([each.ref.expr for each in inputs.arrays.values()])
            script.require(f"{apart} or {different}", "the arrays in use are different ones")
            lines.append(f"if not {apart}: {in_python}")
            spared = [apart, f"{apart} or {different}"]
        if (
            self.backend == "native"
            and inputs.arrays
            and (shortcut := inputs.shortcut(set(written)))
        ):
            script.shortcut = apart, shortcut[0], {*shortcut[1], *spared}
        for symbol in graph.symbols:
            if not symbol.name.startswith("s"):
                limit = np.iinfo(np.int64).max
                script.require(f"-{limit} <= {symbol.name} <= {limit}", "an int fits in 64 bits")
        arguments = [*outputs.arguments.values(), *(symbol.name for symbol in graph.symbols)]
        names = tuple_of([f"o{at}" for at in range(len(graph.outputs))])
        return [
            *lines,
            *outputs.before,
            *(f"{tensor}._grad = None" for tensor in inputs.cleared),
            "try:",
            f"  outputs = {chosen}({', '.join(arguments)})",
            f"except {constant(GraphFailed)}:",
            "  outputs = None",
            f"if outputs is None: {again}",
            f"{names} = outputs",
        ]


def _replay(in_python: Callable[..., Any], *values: Any) -> Any:
    """Go on until past the exchanges that a failed graph has made, which may be in outer frames."""
    with collective.replaying() as is_behind:
        result = in_python(*values)
        if result is AS_WRITTEN:
            return perform(*values)
        while type(result) is Jump and is_behind():
            site, values = result
            result = site.run(*values)
    return result


def _in_python(cause: GraphBreak) -> GraphBreak:
    return replace(cause, consequence="The function still works, but this part runs in Python.")


def _reads_frame(t: Tracer, request: Request) -> bool:
    function = t.use(request.function)
    if function is super or function is vars or function is dir:
        return not t.use(request.args)
    return any(function is reader for reader in semantics.scopes.FRAME_READERS)


def _has_lifetime(t: Tracer, value: Any) -> bool:
    """Whether dropping a variable that is never read again could be noticed, as by a finaliser."""
    if type(value) is Ref:
        return True
    if is_a(value, Array) or type(value).__module__.startswith("stillframe.tracer"):
        return False
    return id(value) in t.outside or not is_builtin_type(type(value))
