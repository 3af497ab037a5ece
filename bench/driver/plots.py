"""Each sweep over sizes as a curve, above its ratio to the best peer."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure as Canvas  # type: ignore[import]

from .results import Results

SWEEPS = {"latency": "Latency", "bandwidth": "One-way bandwidth", "two_way": "Two-way bandwidth"}


def size_of(case: str) -> int:
    return int(case.split("/")[1])


def size_label(size: float, _position: object) -> str:
    unit = min(2, (max(1, int(size)).bit_length() - 1) // 10)
    return f"{size / 1024 ** unit:g} {('B', 'KiB', 'MiB')[unit]}"


def draw_figures(axes: Any, results: Results, cases: list[str]) -> None:
    for index, name in enumerate(results.libraries):
        figures = {size_of(case): figure for case in cases if (figure := results.figure(case, name))}
        own = name == "ibx"
        style = {"linewidth": 2.2 if own else 1.1, "color": "black" if own else f"C{index}", "zorder": 2 + own}
        (line,) = axes.plot(list(figures), [each.median for each in figures.values()], label=name, **style)
        axes.fill_between(list(figures), [each.low for each in figures.values()],
                          [each.high for each in figures.values()], color=line.get_color(), alpha=0.15, linewidth=0)
    axes.set_ylabel(results.unit(cases[0]).replace("us", "µs"))
    axes.set_yscale("log" if results.lower_is_better(cases[0]) else "linear")
    axes.legend(frameon=False)


def draw_ratios(axes: Any, results: Results, cases: list[str]) -> None:
    ratios = {size_of(case): ratio.value for case in cases if (ratio := results.against(case))}
    axes.plot(list(ratios), list(ratios.values()), color="black", marker=".")
    axes.axhline(1, color="grey", linewidth=0.8)
    axes.set_ylabel("ibx / best peer")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(size_label)


def draw(results: Results, folder: Path) -> None:
    placements = {f", CPUs {place}": part for place, part in results.by_placement().items()} or {"": results}
    for kind, title in SWEEPS.items():
        panels = {place: part for place, part in placements.items() if len(part.cases_of(kind)) > 1}
        if not panels:
            continue
        canvas = Canvas(figsize=(2 + 4.5 * len(panels), 5), layout="constrained")
        grid = canvas.subplots(2, len(panels), sharex=True, sharey="row", squeeze=False, height_ratios=(3, 1))
        for (place, part), (above, below) in zip(panels.items(), grid.T):
            cases = part.cases_of(kind)
            better = "lower" if part.lower_is_better(cases[0]) else "higher"
            above.set_title(f"{title}{place} ({better} is better)")
            draw_figures(above, part, cases)
            draw_ratios(below, part, cases)
            for axes in (above, below):
                axes.grid(alpha=0.25)
        canvas.savefig(folder / f"{results.link}-{kind}.png", dpi=90)
