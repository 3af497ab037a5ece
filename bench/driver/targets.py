"""What ibx sets out to achieve, and whether one run shows it."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import geometric_mean

from .contenders import CUDA
from .results import Ratio, Results, table

RELATIONS = {"<": operator.lt, "<=": operator.le, ">=": operator.ge}

MOST_BEHIND = 1.05

Counts = dict[str, dict[str, float]]


@dataclass(frozen=True)
class Verdict:
    target: str
    measured: float
    relation: str
    bound: float

    @property
    def met(self) -> bool:
        return bool(RELATIONS[self.relation](self.measured, self.bound))


def verdict_table(verdicts: list[Verdict]) -> str:
    rows = [[each.target, f"{each.measured:.4g}", f"{each.relation} {each.bound:.4g}", "met" if each.met else "MISSED"]
            for each in verdicts]
    return table([["target", "measured", "wanted", "verdict"], *rows]) if rows else ""


def versus(results: Results, case: str, libraries: tuple[str, ...], bound: float) -> Iterator[Verdict]:
    if ratio := results.against(case, libraries):
        relation = "<=" if results.lower_is_better(case) else ">="
        yield Verdict(f"{case} over {ratio.peer}", round(ratio.value, 3), relation, bound)


def versus_itself(results: Results, case: str, base: str) -> Iterator[Verdict]:
    if ratio := results.paired(case, "ibx", base, "ibx"):
        yield Verdict(f"{case} over {base}", round(ratio, 3), "<=", 1.1)


def at_worst(results: Results, kind: str, bound: float) -> Iterator[Verdict]:
    verdicts = [each for case in results.cases_of(kind) for each in versus(results, case, ("ucx", "shm"), bound)]
    if len(verdicts) > 1:
        worst = max(verdicts, key=lambda each: each.measured if each.relation == "<=" else -each.measured)
        yield Verdict(f"worst of {len(verdicts)} sizes: {worst.target}", worst.measured, worst.relation, bound)


def gpu_verdicts(results: Results) -> Iterator[Verdict]:
    if ratios := time_ratios(results, ("ucx",)):
        worst = max(ratios, key=lambda case: ratios[case])
        behind = sum(round(ratio, 3) > 1 for ratio in ratios.values())
        yield Verdict(f"time over UCX's, at {worst}; {behind} of {len(ratios)} cases are behind",
                      round(ratios[worst], 3), "<=", 1)
    yield from versus(results, f"bandwidth/{64 << 20}", ("raw",), 0.9)


def timing_verdicts(results: Results) -> Iterator[Verdict]:
    if results.link == CUDA:
        yield from gpu_verdicts(results)
        return
    if results.link == "verbs":
        yield from versus(results, "latency/8", ("rxm",), 1)
        yield from versus(results, "rate/8", ("rxm",), 1)
        yield from versus(results, "bandwidth/1048576", ("raw",), 0.95)
        return
    yield from versus(results, "latency/8", ("ucx",), 0.9)
    yield from versus(results, "rate/8", ("ucx",), 1.3)
    for size in (64 << 10, 1 << 20, 16 << 20):
        yield from versus(results, f"bandwidth/{size}", ("ucx", "shm"), 1.2)
    for case in results.cases_of("unexpected"):
        yield from versus(results, case, ("ucx",), 1)
    placements = {f" with the CPUs {name}": part for name, part in results.by_placement().items()}
    for where, part in (placements or {"": results}).items():
        yield from in_every_case(part, where)
    yield from versus_itself(results, "posted/1000", "posted/0")
    yield from versus_itself(results, "idle_peers/256", "idle_peers/0")


def time_ratios(results: Results, libraries: tuple[str, ...] = ()) -> dict[str, float]:
    """For each case, the time that ibx takes over that of the best peer, or the best from these libraries."""
    ratios = {case: results.against(case, libraries) for case in results.cases if not case.startswith("cache_line")}
    return {case: ratio.value if results.lower_is_better(case) else 1 / ratio.value
            for case, ratio in ratios.items() if ratio}


def in_every_case(results: Results, where: str = "") -> Iterator[Verdict]:
    if len(ratios := time_ratios(results)) > 1:
        worst = max(ratios, key=lambda case: ratios[case])
        behind = sum(ratio > MOST_BEHIND for ratio in ratios.values())
        yield Verdict(f"time over the best peer's{where}, at {worst}; {behind} of {len(ratios)} cases miss",
                      round(ratios[worst], 3), "<=", MOST_BEHIND)


def mpi_verdicts(results: Results) -> Iterator[Verdict]:
    yield from in_every_case(results)
    if ratios := time_ratios(results):
        yield Verdict("geometric mean of those ratios", round(geometric_mean(ratios.values()), 3), "<=", 0.75)


def count_verdicts(counts: Counts) -> Iterator[Verdict]:
    """`counts` maps a count's name to each contender's figure."""

    def against_peers(name: str, relation: str) -> Iterator[Verdict]:
        figures = counts.get(name, {})
        peers = [Ratio(value, peer) for peer, value in figures.items() if peer in ("ucx", "rxm", "rxm2")]
        if "ibx" in figures and peers:
            best = min(peers, key=lambda each: each.value)
            yield Verdict(f"{name}, against {best.peer}", figures["ibx"], relation, best.value)

    message = counts.get("instructions per message", {})
    if "ibx" in message and "raw" in message:
        yield Verdict("instructions per message above raw verbs", message["ibx"] - message["raw"], "<=", 400)
    if datagrams := message.get("ibx-datagrams"):
        if "ibx" in message:
            yield Verdict("a message by datagram over one by connection", datagrams / message["ibx"], "<=", 1.3)
        if "ucx-ud" in message:
            yield Verdict("instructions per message by datagram, against ucx-ud", datagrams, "<", message["ucx-ud"])
    for operation in ("delivered message", "write", "transmitted write", "empty poll"):
        yield from against_peers(f"instructions per {operation}", "<")
    if doorbells := counts.get("doorbells per burst", {}).get("ibx"):
        yield Verdict("doorbells per burst", doorbells, "<=", 4)
    for item in ("frames", "cq entries"):
        yield from against_peers(f"{item} per large message", "<=")


def model_verdicts(counts: Counts) -> Iterator[Verdict]:
    """For a message on the mlx5 model."""
    message = counts.get("instructions per message", {})
    bounds = [("ibx", "raw", "<=", 250), ("ibx-direct", "raw", "<", 0), ("ibx-direct", "ucx-mlx5", "<", 0),
              *(("ibx", peer, "<", 0) for peer in ("ucx", "ucx-mlx5", "rxm", "rxm2"))]
    for own, peer, relation, margin in bounds:
        if own in message and peer in message:
            yield Verdict(f"{own}: instructions per message above {peer}", message[own] - message[peer], relation, margin)
