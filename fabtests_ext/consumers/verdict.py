"""Judges a row from its jobs' exit codes, their output and the statistics that ibx printed in it."""

import re
from collections import Counter
from dataclasses import dataclass

from catalog import Evidence, Job

LINKS = ("shm", "verbs", "proxy")
TIMED_OUT = 124


@dataclass(frozen=True)
class Outcome:
    job: Job
    status: int
    output: str
    seconds: float

    def fault(self) -> str | None:
        if self.status:
            return "timed out" if self.status == TIMED_OUT else f"exit status {self.status}"
        if re.search(r"\bFail\b", self.output):
            return "its validation failed"
        missing = [pattern for pattern in self.job.must_print if not re.search(pattern, self.output)]
        return f"did not print {missing[0]!r}" if missing else None


def count_statistics(output: str) -> Counter[str]:
    """Sums the FI_IBX_STATS lines of all endpoints."""
    totals: Counter[str] = Counter()
    for line in re.findall(r"\bibx: (.*_frames=.*)", output):
        totals.update({name: int(count) for name, count in re.findall(r"(\w+)=(\d+)", line)})
    return totals


def frames_by_link(totals: Counter[str]) -> dict[str, int]:
    return {link: totals[f"{link}_frames"] for link in LINKS if totals[f"{link}_frames"]}


def path_fault(totals: Counter[str], links: frozenset[str], evidence: Evidence) -> str | None:
    """A job can pass without touching ibx, or on the wrong link, or by emulating RMA with messages."""
    used = frames_by_link(totals).keys()
    if used != links:
        return f"carried by {' and '.join(used) or 'no ibx link'}, not by {' and '.join(sorted(links))}"
    for names in evidence:
        if not any(totals[name] for name in names):
            return f"ibx counted no {' or '.join(names)}"
    return None
