"""The costs of a pattern at N and at 10 N, and the verdict on their ratio."""

import math
import re
from dataclasses import astuple, dataclass

from .contenders import BenchError
from .results import table

FACTOR = 10
LIMIT = 20
# With fewer for each item, a pattern's system calls are the allocator's or a timer's, and their ratio is chance.
FEWEST_CALLS = 5


@dataclass(frozen=True)
class Cost:
    """What was not measured is infinite."""

    seconds: float = math.inf
    instructions: float = math.inf
    system_calls: float = math.inf

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(*map(sum, zip(astuple(self), astuple(other))))

    def least(self, other: "Cost") -> "Cost":
        return Cost(*(min(pair) for pair in zip(astuple(self), astuple(other))))


@dataclass
class Row:
    name: str
    link: str
    size: int
    small: Cost = Cost()
    large: Cost = Cost()

    def keep_least(self, small: Cost, large: Cost) -> None:
        self.small, self.large = self.small.least(small), self.large.least(large)

    def instruction_ratio(self) -> float:
        return self.large.instructions / self.small.instructions

    def call_ratio(self) -> float | None:
        if self.small.system_calls < FEWEST_CALLS * self.size:
            return None
        return self.large.system_calls / self.small.system_calls

    def over_limit(self) -> bool:
        return max(self.instruction_ratio(), self.call_ratio() or 0) > LIMIT

    def cells(self, timed: bool) -> list[str]:
        def ratio(value: float) -> str:
            return f"**{value:.1f}**" if value > LIMIT else f"{value:.1f}"

        cells = [self.name, self.link, f"{self.size:,}"]
        if timed:
            cells += [f"{self.small.seconds * 1000:.2f}", f"{self.large.seconds * 1000:.2f}",
                      ratio(self.large.seconds / self.small.seconds)]
        cells += [f"{self.small.instructions / self.size:,.0f}", ratio(self.instruction_ratio())]
        if (calls := self.call_ratio()) is None:
            return [*cells, "-", "-"]
        return [*cells, f"{self.small.system_calls / self.size:.1f}", ratio(calls)]


def events_in(profile: str) -> dict[str, int]:
    """The totals of a callgrind dump, which leaves out trailing zeros."""
    names = re.search(r"^events: (.*)", profile, re.MULTILINE)
    totals = re.search(r"^totals: (.*)", profile, re.MULTILINE)
    if not names or not totals:
        raise BenchError("a callgrind dump has no totals")
    events = names.group(1).split()
    return dict.fromkeys(events, 0) | dict(zip(events, map(int, totals.group(1).split())))


def growth_table(rows: list[Row], timed: bool) -> str:
    times = ["ms at N", "ms at 10 N", "Ratio"] if timed else []
    header = ["Pattern", "Link", "N", *times, "Instructions / N", "Ratio", "System calls / N", "Ratio"]
    return table([header, *(row.cells(timed) for row in rows)])
