"""Time stillframe beside its peers, and check that they agree."""

import argparse
import importlib.util
import os
import sys
import tempfile

from tools.bench.row import SYSTEMS, WORK, Group, Result, Settings


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m tools.bench", description=__doc__)
    add = parser.add_argument
    add("filters", nargs="*", help="run the rows whose group/name contains one of these")
    add("--list", action="store_true", help="describe the rows instead of running them")
    add("--rounds", type=int, default=9, help="timing rounds (default: 9)")
    add("--size", choices=WORK, default="usual", help="a tenth of the usual work, or ten times it")
    add("--odd", action="store_true", help="use sizes that fill no vector or tile")
    add("--dtype", choices=["float32", "float64"], default="float32")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add(
        "--systems",
        type=lambda names: names.split(","),
        help=f"run only these beside the group's reference, with commas: {', '.join(SYSTEMS)}",
    )
    add("--times-only", action="store_true", help="skip fresh processes and the machine's peak")
    add("--chart", metavar="FILE", help="draw the speed-ups of each group")
    return parser


def main(caches: str) -> int:
    parser = _parser()
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if unknown := set(options.systems or ()).difference(SYSTEMS):
        parser.error(f"no system is called {unknown.pop()!r}: choose from {', '.join(SYSTEMS)}")
    if options.chart and not importlib.util.find_spec("matplotlib"):
        parser.error("--chart needs matplotlib")

    # These would hold NumPy to an older instruction set. It reads them when it is imported.
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
    # A first call should include compiling, not a hit in the disk cache of an earlier run.
    for name in ("STILLFRAME_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUPY_CACHE_DIR"):
        os.environ.setdefault(name, os.path.join(caches, name))
    import stillframe as sf
    from tools.bench import fresh, measure, peak, report
    from tools.bench.groups import GROUPS

    settings = Settings(WORK[options.size], options.odd, options.dtype, options.device)
    chosen = {
        group: rows
        for group in GROUPS
        if group.core or not settings.on_gpu
        if (
            rows := [
                row
                for row in group.rows(settings)
                if any(part in f"{group.name}/{row.name}" for part in options.filters or [""])
            ]
        )
    }
    if not chosen:
        parser.error("no row matches; --list shows them all")
    if options.list:
        for group, rows in chosen.items():
            print(*(f"{group.name}/{row.name}: {row.description}" for row in rows), sep="\n")
        return 0

    if settings.on_gpu:
        try:
            sf.zeros(1, device=settings.device)
        except RuntimeError as error:
            parser.error(str(error))

    measure.warm_allocator()
    print(report.heading(settings))
    results: dict[Group, list[Result]] = {group: [] for group in chosen}
    for group, rows in chosen.items():
        systems = group.systems(options.systems)
        for row in rows:
            print(f"{group.name}/{row.name}: {row.description}", file=sys.stderr, flush=True)
            results[group].append(result := measure.run(row, systems, options.rounds, settings))
            if result.per_call and not options.times_only:
                peak.add_rate(result, systems, options.rounds, settings)
                if group.core and not settings.on_gpu:
                    fresh.add_figures(result, settings)
        print(f"\n{report.render(group, results[group])}", flush=True)
    if options.chart:
        from tools.bench import chart

        chart.draw(results, options.chart)
    return int(any(result.problems for each in results.values() for result in each))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="bench-", ignore_cleanup_errors=True) as folder:
        sys.exit(main(folder))
