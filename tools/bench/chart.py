"""The speed-ups as a picture: a bar for each group's geometric mean, and a dot for each row."""

import statistics
from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure

from tools.bench.row import OURS, Group, Result


def draw(results: Mapping[Group, Sequence[Result]], path: str) -> None:
    series = {
        f"{group.name}\nagainst {speedup.rival}": list(ratios.values())
        for group, each in results.items()
        for speedup in group.speedups
        if speedup.ours == OURS and (ratios := speedup.by_row(each))
    }
    figure = Figure(figsize=(8, 1 + 0.6 * len(series)), layout="constrained")
    axes = figure.subplots()
    for at, values in enumerate(series.values()):
        mean = statistics.geometric_mean(values)
        axes.barh(at, mean - 1, left=1, height=0.6, color="#8db8e0" if mean >= 1 else "#e8a798")
        axes.plot(values, [at] * len(values), "o", color="#1d3c5a", markersize=3.5, alpha=0.6)
        axes.text(1.01, at, f"{mean:.1f}x", transform=axes.get_yaxis_transform(), va="center")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlabel("speed-up of stillframe (bar: geometric mean; dot: one workload)")
    axes.set_yticks(range(len(series)), list(series))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)
