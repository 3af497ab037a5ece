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
    for name in results.libraries:
        figures = {size_of(case): figure for case in cases if (figure := results.figure(case, name))}
        style = {"linewidth": 2.2, "color": "black", "zorder": 3} if name == "ibx" else {"linewidth": 1.1}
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
    for kind, title in SWEEPS.items():
        cases = results.cases_of(kind)
        if len(cases) < 2:
            continue
        canvas = Canvas(figsize=(7.5, 5), layout="constrained")
        above, below = canvas.subplots(2, sharex=True, height_ratios=(3, 1))
        better = "lower" if results.lower_is_better(cases[0]) else "higher"
        above.set_title(f"{title} over {results.link} ({better} is better)")
        draw_figures(above, results, cases)
        draw_ratios(below, results, cases)
        for axes in (above, below):
            axes.grid(alpha=0.25)
        canvas.savefig(folder / f"{results.link}-{kind}.png", dpi=90)
