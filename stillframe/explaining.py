"""`explain`: what a call compiles to, why it breaks, and where its time goes."""

import html
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stillframe.compiling import to_static
from stillframe.ir import printer
from stillframe.ir.graph import Graph
from stillframe.runtime import backends
from stillframe.tracer.cache import translation_cache
from stillframe.tracer.reports import GraphBreak


class KernelTime(NamedTuple):
    """`seconds` and `runs` are means over the calls."""

    name: str
    seconds: float
    runs: float
    origins: list[tuple[str, int, str]]  # the file, line and function of all that it fuses


@dataclass(frozen=True, repr=False)
class Profile:
    calls: int  # that were timed
    seconds: float  # of a whole call, with its guards and whatever ran in Python
    kernels: list[KernelTime]  # the slowest first

    def _summary(self) -> str:
        if not self.calls:
            return "every call was translated anew, so none was timed"
        inside = sum(kernel.seconds for kernel in self.kernels)
        return (
            f"{self.seconds * 1e6:.1f} us a call, {inside * 1e6:.1f} us of it in "
            f"{_count(len(self.kernels), 'kernel')} (mean of {_count(self.calls, 'call')})"
        )

    def _rows(self) -> list[tuple[str, str, str, str, list[str]]]:
        return [
            (
                f"{seconds * 1e6:.1f}",
                f"{seconds / self.seconds:.0%}",
                f"{runs:g}",
                printer.printable(name),
                list(map(printer.quote, origins)),
            )
            for name, seconds, runs, origins in self.kernels
        ]

    def __repr__(self) -> str:
        layout = "{:>10} {:>6} {:>6}  {}"
        lines = [self._summary(), layout.format(*_COLUMNS)]
        for *cells, origins in self._rows():
            lines += [
                layout.format(*cells),
                *(layout.format("", "", "", f"  {o}") for o in origins),
            ]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        rows = ["".join(f"<th>{title}</th>" for title in (*_COLUMNS, "lines"))]
        for *cells, origins in self._rows():
            texts = [*map(html.escape, map(str, cells)), _preformatted("\n".join(origins))]
            rows.append("".join(f"<td>{text}</td>" for text in texts))
        table = "".join(f"<tr>{row}</tr>" for row in rows)
        return f"<p>{self._summary()}</p><table>{table}</table>"


_COLUMNS = "us", "share", "runs", "kernel"


@dataclass(frozen=True, repr=False)
class Explanation:
    graphs: list[Graph]
    graph_breaks: list[GraphBreak]
    _call: tuple[Any, Sequence[Any], dict[str, Any]] = field(compare=False)

    def to_dot(self) -> str:
        """The graphs as Graphviz source."""
        return printer.to_dot(self.graphs)

    def kernel_sources(self, device: str = "cpu") -> list[str]:
        """The generated code of each graph: LLVM IR for "cpu"."""
        return [backends.source(graph, device) for graph in self.graphs]

    def profile(self, calls: int = 10) -> Profile:
        """Time each native kernel. The function really runs, once to compile and `calls` more."""
        from stillframe.kernels.cpu import profiling  # LLVM takes a while to load

        if calls < 1:
            raise ValueError(f"calls must be at least 1, not {calls}")
        function, args, kwargs = self._call
        nanoseconds, runs, durations = Counter[Any](), Counter[Any](), []
        with translation_cache() as cache, profiling.timing() as entries:
            run = to_static(function)
            for _ in range(1 + calls):
                built, start = (cache.translate_count, len(entries)), time.perf_counter()
                run(*args, **kwargs)
                duration = time.perf_counter() - start
                if built == (cache.translate_count, len(entries)):
                    durations.append(duration)
                    for entry in entries:
                        for step, (spent, count) in zip(entry.timed, entry.totals.tolist()):
                            nanoseconds[step] += spent
                            runs[step] += count
                for entry in entries:
                    entry.totals[...] = 0
        timed = len(durations)
        kernels = [
            KernelTime(
                profiling.describe(step),
                spent * 1e-9 / timed,
                runs[step] / timed,
                sorted(origin for origin in profiling.origins(step) if origin[1]),
            )
            for step, spent in nanoseconds.most_common()
            if runs[step]
        ]
        return Profile(timed, sum(durations) / max(timed, 1), kernels)

    def _summary(self) -> str:
        graphs, breaks = len(self.graphs), len(self.graph_breaks)
        return f"{_count(graphs, 'graph')}, {_count(breaks, 'graph break')}"

    def _texts(self) -> tuple[list[str], list[str]]:
        lines = (str(record).split("\n") for record in self.graph_breaks)
        breaks = ["\n".join(map(printer.printable, each)) for each in lines]
        return breaks, [printer.to_text(graph, with_origins=True) for graph in self.graphs]

    def __repr__(self) -> str:
        breaks, graphs = self._texts()
        return "\n\n".join([self._summary(), *breaks, *graphs])

    def _repr_html_(self) -> str:
        breaks, graphs = self._texts()
        parts = [f"<p><b>{self._summary()}</b></p>", *map(_preformatted, breaks)]
        for index, (graph, text) in enumerate(zip(self.graphs, graphs)):
            title = f"<summary>graph {index}: {_count(len(graph.nodes), 'node')}</summary>"
            is_short = text.count("\n") < 40
            parts.append(f"<details{' open' * is_short}>{title}{_preformatted(text)}</details>")
        return "".join(parts)


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Call `function` once, compiled afresh, and report its graphs and why it broke."""
    with translation_cache() as cache:
        to_static(function, backend="array")(*args, **kwargs)
    return Explanation(list(cache.graphs), list(cache.graph_breaks), (function, args, kwargs))


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _preformatted(text: str) -> str:
    # Notebooks look for formulas in HTML, but not inside <pre>.
    return f'<pre style="text-align: left">{html.escape(text)}</pre>'
