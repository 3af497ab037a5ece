#!/usr/bin/python3
"""Runs in the first of two guests: starts a job, cuts cables under it, and judges what it and the kernel report.

    director.py SCENARIO COMMAND [STATISTIC...]

outages.py starts it. Each STATISTIC must count. Cable N joins the guests' interfaces ethN, which carry the adapters rxeN.
"""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from sites import CABLE_RSH, TWO_CABLES
from verdict import count_statistics, path_fault

STOP_FILE = Path("/run/stop-rounds")
RANKS = 2
CABLES = (0, 1)
LARGE_BYTES = 512 * 1024  # each rank sends at least this much in a round
PATIENCE = 120  # seconds


class Fault(Exception):
    pass


def require(holds: bool, what: str) -> None:
    if not holds:
        raise Fault(f"expected that {what}")


def on_both_hosts(command: str) -> str:
    """The far end goes first, so that for a while data arrives there and its acknowledgements do not return."""
    far = subprocess.check_output([CABLE_RSH, TWO_CABLES.hosts[1], f"{command} && echo done"], text=True)
    require(far.endswith("done\n"), f"{command!r} works on the other host, but it said {far!r}")
    return far + subprocess.check_output(command.split(), text=True)


def bytes_on(cable: int) -> int:
    folder = Path(f"/sys/class/net/eth{cable}/statistics")
    return sum(int((folder / name).read_text()) for name in ("tx_bytes", "rx_bytes"))


def cut(cable: int) -> None:
    on_both_hosts(f"tc qdisc change dev eth{cable} root netem loss 100%")


def expect_losses(cable: int) -> None:
    dropped = re.findall(r"dropped (\d+)", on_both_hosts(f"tc -s qdisc show dev eth{cable}"))
    require(sum(map(int, dropped)) > 0, f"the cut of cable {cable} drops packets")


def repair(cable: int) -> None:
    on_both_hosts(f"tc qdisc change dev eth{cable} root netem loss 0%")


class Job:
    """A running job whose first rank is on this host, and so shares its clock."""

    def __init__(self, command: str) -> None:
        STOP_FILE.unlink(missing_ok=True)
        self.output = ""
        self.round_ends: list[float] = []
        self.process = subprocess.Popen(
            ["bash", "-c", command], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
            text=True, errors="replace", start_new_session=True)
        self.reader = threading.Thread(target=self.read, daemon=True)
        self.reader.start()

    def read(self) -> None:
        assert self.process.stdout
        for line in self.process.stdout:
            if match := re.fullmatch(r"round \d+ ended at (\d+\.\d+)\n", line):
                self.round_ends.append(float(match[1]))
            else:
                self.output += line

    def wait_until(self, what: str, done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE
        while not done():
            require(self.process.poll() is None or done(), f"the job runs until {what}")
            require(time.monotonic() < deadline, f"{what} within {PATIENCE} s")
            time.sleep(0.1)

    def rounds_since(self, start: float) -> int:
        return sum(end > start for end in self.round_ends)

    def run(self, rounds: int) -> None:
        """Waits for whole rounds, which the one under way is not."""
        start = time.monotonic()
        self.wait_until(f"{rounds} more rounds end", lambda: self.rounds_since(start) > rounds)

    def run_on(self, cable: int, alone: bool) -> None:
        """Proves by the kernel's counts that the cable carries the job's data."""
        rounds, before, other_before = 3, bytes_on(cable), bytes_on(1 - cable)
        self.run(rounds)
        own, other = bytes_on(cable) - before, bytes_on(1 - cable) - other_before
        share = 1 if alone else 0.25
        require(own > share * rounds * RANKS * LARGE_BYTES, f"cable {cable} carries the data, not {own} bytes")
        require(not alone or other < 1024, f"cable {1 - cable} is silent, and does not carry {other} bytes")

    def report_pause(self, when: str, start: float) -> None:
        ends = list(self.round_ends)
        longest = max(end - previous for previous, end in zip(ends, ends[1:]) if end > start)
        print(f"    the longest round {when} took {longest:.2f} s", flush=True)

    def await_log(self, words: str) -> None:
        self.wait_until(f"every rank logs {words!r}", lambda: self.output.count(words) >= RANKS)

    def finish(self, counted: tuple[str, ...]) -> None:
        STOP_FILE.touch()
        self.wait_until("the job ends", lambda: self.process.poll() is not None)
        self.reader.join(PATIENCE)
        require(self.process.returncode == 0, f"the job exits with 0, not {self.process.returncode}")
        require(f"rounds passed on {RANKS} ranks" in self.output, "the job prints its verdict")
        totals = count_statistics(self.output)
        if fault := path_fault(totals, TWO_CABLES.links, tuple((name,) for name in counted)):
            raise Fault(fault)
        shown = (f"{name}={count}" for name, count in totals.items() if re.match(r"rail\d_|resumes", name))
        print(f"    {len(self.round_ends)} rounds;", *shown)

    def clean_up(self) -> None:
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGTERM)
        self.reader.join(10)


def warm_up(job: Job, alone: bool) -> None:
    job.run(1)
    start = time.monotonic()
    job.run_on(0, alone)
    job.report_pause("before any cut", start)


def fail_over(job: Job, cable: int) -> None:
    start = time.monotonic()
    cut(cable)
    job.run(1)
    job.report_pause(f"after the cut of cable {cable}", start)
    job.run_on(1 - cable, alone=True)
    expect_losses(cable)
    job.await_log(f"rail rxe{cable} is lost")


def no_cut(job: Job) -> None:
    warm_up(job, alone=False)


def only_cable(job: Job) -> None:
    seconds = 15
    warm_up(job, alone=True)
    start = time.monotonic()
    cut(0)
    silent_since, before = time.monotonic(), bytes_on(0)
    time.sleep(seconds)
    require(bytes_on(0) - before < LARGE_BYTES, "the cut cable carries no data")
    require(job.rounds_since(silent_since) <= 1, "the job stands still while its only cable is cut")
    repair(0)
    outage = time.monotonic() - start
    expect_losses(0)
    job.run_on(0, alone=True)
    job.report_pause(f"around an outage of {outage:.1f} s", start)


def one_for_good(job: Job) -> None:
    warm_up(job, alone=False)
    fail_over(job, 0)


def each_in_turn(job: Job) -> None:
    one_for_good(job)
    start = time.monotonic()
    repair(0)
    job.await_log("rail rxe0 is back")
    print(f"    cable 0 was taken back {time.monotonic() - start:.1f} s after its repair began")
    job.run(1)
    job.report_pause("around the repair", start)
    fail_over(job, 1)


@dataclass(frozen=True)
class Scenario:
    play: Callable[[Job], None]
    rails: str  # FI_IBX_RAILS, or nothing for its default
    counted: tuple[str, ...]  # statistics that must be above 0


FAILED_OVER = ("rail0_bytes", "rail1_bytes", "rail0_losses", "resumes")
SCENARIOS = {
    "no-cut": Scenario(no_cut, "", ()),
    "only-cable": Scenario(only_cable, "1", ("rail0_bytes",)),
    "one-for-good": Scenario(one_for_good, "", FAILED_OVER),
    "each-in-turn": Scenario(each_in_turn, "", (*FAILED_OVER, "rail1_losses")),
}


def main() -> int:
    if len(sys.argv) < 3 or sys.argv[1] not in SCENARIOS or not Path("/run/job/command2").exists():
        sys.exit(__doc__)
    scenario, start = SCENARIOS[sys.argv[1]], time.monotonic()
    # While a qdisc is added or deleted the kernel refuses packets, and Soft-RoCE then fails their queue pair.
    # A silent cut may therefore only change one that is there already.
    for cable in CABLES:
        on_both_hosts(f"tc qdisc add dev eth{cable} root netem")
    job = Job(sys.argv[2])
    try:
        scenario.play(job)
        job.finish((*scenario.counted, *sys.argv[3:]))
    except Fault as fault:
        print(f"    FAILED after {len(job.round_ends)} rounds: {fault}\n{sys.argv[2]}\n{job.output}")
        return 1
    finally:
        job.clean_up()
        for cable in CABLES:
            on_both_hosts(f"tc qdisc del dev eth{cable} root")
    print(f"    passed in {time.monotonic() - start:.0f} s")
    return 0


if __name__ == "__main__":
    sys.exit(main())
