"""Runs the contenders in turn, case by case, so that all meet the same noise."""

import argparse
import contextlib
import json
import random
import re
import select
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass
from typing import Any

from . import machine
from .contenders import BenchError, Contender, has_hardware_adapter
from .results import SAME_PLACE

UNITS = ("us", "M/s", "GB/s")
RETAKES = 3
MOST_SECONDS = 1_000_000


@dataclass(frozen=True)
class Sample:
    value: float
    unit: str
    distances: tuple[float, float]


class Server:
    """One contender's pair of processes, asleep between cases."""

    def __init__(self, contender: Contender, arguments: list[str], options: argparse.Namespace) -> None:
        self.contender = contender
        self.patience = options.timeout
        self.version = ""
        self.log = tempfile.TemporaryFile("w+", errors="replace")
        self.process = subprocess.Popen(
            [*contender.command(options), *arguments, "--serve"], env=contender.environment(), text=True,
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self.log)
        self.sent_cases: list[str] = []

    def measure(self, case: str) -> Sample | None:
        """Returns None for a case that the contender does not support."""
        if re.search(self.contender.skips, case):
            return None
        answer = self.ask(case)
        self.version = answer["context"]["library"]
        run = answer["benchmarks"][0]
        if run.get("error_message") == "unsupported":
            return None
        if run.get("error_occurred"):
            raise self.failure(f"{case}: {run['error_message']}")
        if not case.startswith("cache_line"):
            self.sent_cases.append(case)
        unit = next(unit for unit in UNITS if unit in run)
        return Sample(run[unit], unit, (run["distance_before"], run["distance_after"]))

    def ask(self, case: str) -> Any:
        assert self.process.stdin and self.process.stdout
        with contextlib.suppress(BrokenPipeError):
            print(f"^{case}/", file=self.process.stdin, flush=True)
        while select.select([self.process.stdout], [], [], self.patience)[0]:
            line = self.process.stdout.readline()
            if line.startswith("{"):
                return json.loads(line)
            if not line:
                raise self.failure(f"{case}: the program ended")
        raise self.failure(f"{case}: no answer in {self.patience:g} s; see --timeout")

    def finish(self) -> None:
        self.process.communicate(timeout=self.patience)
        if self.process.returncode != 0:
            raise self.failure(f"exit status {self.process.returncode}")
        if self.sent_cases:
            self.contender.check_link(self.read_log())
            self.contender.check_gpu_path(self.read_log(), self.sent_cases)

    def close(self) -> None:
        self.process.terminate()  # A launcher that is killed outright may leave its ranks running.
        self.process.wait()
        self.log.close()

    def read_log(self) -> str:
        self.log.seek(0)
        return self.log.read()

    def failure(self, what: str) -> BenchError:
        return BenchError(f"{self.contender.name}: {what}\n{self.read_log()[-2000:]}".rstrip())


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def duration(text: str) -> float:
    if not 0 < float(text) <= MOST_SECONDS:
        raise argparse.ArgumentTypeError(f"{text} is not a number of seconds above 0 and up to {MOST_SECONDS}")
    return float(text)


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cases", nargs="*", metavar="CASE", help="a pattern for KIND or KIND/NUMBER")
    parser.add_argument("--rounds", type=positive, help="times that all processes are started afresh (5)")
    parser.add_argument("--repeats", type=positive, help="samples of each case in a round (1)")
    parser.add_argument("--seconds", type=duration, help="least duration of a sample (0.01)")
    parser.add_argument("--timeout", type=duration, default=20, help="seconds allowed for one sample (20)")


def list_cases(contender: Contender, arguments: list[str], patterns: list[str],
               options: argparse.Namespace) -> list[str]:
    listing = subprocess.run([*contender.command(options), *arguments, "--benchmark_list_tests"],
                             env=contender.environment(), capture_output=True, text=True, check=False)
    if not listing.stdout:
        raise BenchError(f"{contender.name} lists no cases\n{listing.stderr[-2000:]}".rstrip())
    cases = ["/".join(line.split("/")[:2]) for line in listing.stdout.split()]

    def matches(pattern: str, case: str) -> bool:
        return any(re.fullmatch(pattern, name) for name in (case, case.split("/")[0]))

    for pattern in patterns:
        if not any(matches(pattern, case) for case in cases):
            kinds = ", ".join(dict.fromkeys(case.split("/")[0] for case in cases))
            raise BenchError(f"no case matches {pattern!r}; a case is KIND/NUMBER, and the kinds are: {kinds}")
    return [case for case in cases if any(matches(pattern, case) for pattern in patterns)]


def take_turns(servers: list[Server], case: str, attempts: int) -> dict[str, Sample]:
    """One sample from each. Taken again if the host moved the CPUs meanwhile, whatever the figures were."""
    for _ in range(attempts):
        turns = ((server.contender.name, server.measure(case)) for server in random.sample(servers, len(servers)))
        samples = {name: sample for name, sample in turns if sample}
        distances = [distance for sample in samples.values() for distance in sample.distances]
        if not distances or max(distances) <= SAME_PLACE * min(distances):
            break
    return samples


def collect(link: str, contenders: list[Contender], options: argparse.Namespace) -> dict[str, Any]:
    emulated = link == "verbs" and not has_hardware_adapter()
    patterns = options.cases or (["latency/8", "rate/8", "bandwidth/1048576"] if emulated else [".*"])
    rounds = options.rounds or (1 if emulated else 5)
    repeats = options.repeats or (5 if emulated else 1)
    arguments = [f"--benchmark_min_time={options.seconds or (0.2 if emulated else 0.01)}"]
    arguments += ["--max-size=1048576"] if emulated else []
    arguments += [f"--cpus={options.cpus}"] if options.cpus else []

    cases = list_cases(contenders[0], arguments, patterns, options)
    turns: dict[str, list[dict[str, Any]]] = {case: [] for case in cases}
    versions: dict[str, str] = {}
    for number in range(1, rounds + 1):
        print(f"{link}: round {number} of {rounds}", end="\r" if sys.stderr.isatty() else "\n", file=sys.stderr)
        with contextlib.ExitStack() as stack:
            servers = [stack.enter_context(contextlib.closing(Server(each, arguments, options))) for each in contenders]
            for case in cases * repeats:
                samples = take_turns(servers, case, 1 if emulated else RETAKES)
                turns[case].append({name: asdict(sample) for name, sample in samples.items()})
            for server in servers:
                server.finish()
                versions[server.contender.name] = server.version
    return {
        "link": link,
        "machine": machine.describe(),
        "contenders": {each.name: {"library": each.library, "version": versions[each.name]} for each in contenders},
        "turns": turns,
    }
