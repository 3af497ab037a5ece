"""Medians, spreads and ratios of one run's samples."""

from dataclasses import dataclass
from statistics import median, quantiles
from typing import Any

# The two CPUs count as having stayed put while their distance keeps within this factor.
SAME_PLACE = 1.7


@dataclass(frozen=True)
class Figure:
    median: float
    low: float  # first quartile
    high: float  # third quartile

    @staticmethod
    def of(values: list[float]) -> "Figure":
        low, _, high = quantiles(values, method="inclusive") if len(values) > 1 else values * 3
        return Figure(median(values), low, high)

    def __str__(self) -> str:
        digits = ".0f" if self.median >= 1000 else ".3g"
        return f"{self.median:{digits}} ±{(self.high - self.low) / 2 / self.median:.0%}"


@dataclass(frozen=True)
class Ratio:
    value: float
    peer: str


def distances(turn: dict[str, Any]) -> list[float]:
    return [distance for sample in turn.values() for distance in sample.get("distances", ())]


class Results:
    def __init__(self, collected: dict[str, Any]) -> None:
        self.collected = collected
        self.link: str = collected["link"]
        self.libraries = {name: about["library"] for name, about in collected["contenders"].items()}
        self.turns: dict[str, list[dict[str, Any]]] = collected["turns"]
        self.cases = [case for case, turns in self.turns.items() if any(turns)]

    def by_placement(self) -> dict[str, "Results"]:
        """The turns taken wholly with the CPUs near each other, and wholly far apart, if both occurred."""
        seen = [median(found) for turns in self.turns.values() for turn in turns if (found := distances(turn))]
        if self.link != "shm" or not seen or max(seen) < SAME_PLACE * min(seen):
            return {}
        border = SAME_PLACE * min(seen)

        def select(far: bool) -> Results:
            turns = {case: [turn for turn in turns if all((each > border) == far for each in distances(turn))]
                     for case, turns in self.turns.items()}
            return Results(self.collected | {"turns": turns})

        return {"near": select(far=False), "far": select(far=True)}

    def cases_of(self, kind: str) -> list[str]:
        return [case for case in self.cases if case.startswith(f"{kind}/")]

    def unit(self, case: str) -> str:
        return next(str(sample["unit"]) for turn in self.turns[case] for sample in turn.values())

    def lower_is_better(self, case: str) -> bool:
        return self.unit(case) == "us"

    def values(self, case: str, name: str) -> list[float]:
        return [turn[name]["value"] for turn in self.turns.get(case, []) if name in turn]

    def figure(self, case: str, name: str) -> Figure | None:
        values = self.values(case, name)
        return Figure.of(values) if values else None

    def paired(self, case: str, name: str, base_case: str, base_name: str) -> float | None:
        """The median of the ratios within each turn, in which slow drift of the machine cancels."""
        pairs = zip(self.turns.get(case, []), self.turns.get(base_case, []))
        ratios = [turn[name]["value"] / base[base_name]["value"] for turn, base in pairs
                  if name in turn and base_name in base]
        return median(ratios) if ratios else None

    def against(self, case: str, libraries: tuple[str, ...] = ()) -> Ratio | None:
        """ibx's figure over that of the best contender from these libraries, or from any but raw verbs."""
        ratios = [
            Ratio(value, peer)
            for peer, library in self.libraries.items()
            if (library in libraries if libraries else library not in ("ibx", "raw"))
            if (value := self.paired(case, "ibx", case, peer)) is not None
        ]
        if not ratios:
            return None
        return (max if self.lower_is_better(case) else min)(ratios, key=lambda ratio: ratio.value)

    def rows(self) -> list[list[str]]:
        placements = self.by_placement()
        rows = [["case", "unit", *self.libraries, "ibx / best peer", *placements]]
        for case in self.cases:
            figures = [str(self.figure(case, name) or "-") for name in self.libraries]
            ratio = None if case.startswith("cache_line") else self.against(case)
            loses = ratio and (ratio.value > 1) == self.lower_is_better(case)
            verdict = f"{ratio.value:.2f} {ratio.peer}{' (behind)' if loses else ''}" if ratio else "-"
            placed = [part.against(case) if ratio else None for part in placements.values()]
            split = [f"{each.value:.2f}" if each else "-" for each in placed]
            rows.append([case, self.unit(case), *figures, verdict, *split])
        return rows


def table(rows: list[list[str]]) -> str:
    """Aligned for a terminal, and valid Markdown."""
    widths = [max(len(cell) for cell in column) for column in zip(*rows)]
    ruled = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in ruled)
