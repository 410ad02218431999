"""Time stillframe beside JAX, torch.compile and eager PyTorch, and check that they agree."""

import argparse
import os
import sys


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.bench", description=__doc__)
    parser.add_argument("filters", nargs="*", help="run the rows whose name contains one of these")
    parser.add_argument("--rounds", type=int, default=9, help="timing rounds (default: 9)")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")

    # These would hold NumPy to an older instruction set. It reads them when it is imported.
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
    from tools.bench import measure, report
    from tools.bench.rows import ROWS

    rows = [row for row in ROWS if any(part in row.name for part in options.filters or [""])]
    if not rows:
        parser.error(f"no row matches; the rows are {', '.join(row.name for row in ROWS)}")
    measure.warm_allocator()
    results = []
    for row in rows:
        print(f"{row.name}: {row.description}", file=sys.stderr, flush=True)
        results.append(measure.run(row, options.rounds))
    print(report.render(results))
    return int(any(result.problems for result in results))


if __name__ == "__main__":
    sys.exit(main())
