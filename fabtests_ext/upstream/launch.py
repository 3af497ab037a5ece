"""Starts the processes of one test and collects what they did."""

import os
import re
import signal
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from catalogue import Test

# Where fabtests' servers listen by default: fabric, side channel and multinode side channel.
PORTS = (9228, 3000, 9248)
ADAPTERS = Path("/sys/class/infiniband")
LISTEN_PATIENCE = 10.0
# How long the others may go on after one process has failed.
FAILURE_PATIENCE = 2.0


@dataclass(frozen=True)
class Setup:
    programs: Path
    provider: str
    address: str
    timeout: float


@dataclass(frozen=True)
class Outcome:
    """Exit codes are None for processes that had to be stopped."""

    codes: list[int | None]
    output: str


def output_of(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout


def adapter_address() -> str | None:
    """The IPv4 address of the first RDMA port that has one, for RoCE, iWARP or InfiniBand."""
    interfaces = re.findall(r"netdev (\S+)", output_of("rdma", "link")) if any(ADAPTERS.glob("*")) else []
    for name in [*interfaces, *(path.name for path in ADAPTERS.glob("*/device/net/*"))]:
        if found := re.search(r"inet ([\d.]+)", output_of("ip", "-4", "address", "show", name)):
            return found[1]
    return None


def someone_listens() -> bool:
    decimal = "|".join(str(port) for port in PORTS)
    hexadecimal = "|".join(f"{port:04X}" for port in PORTS)
    if re.search(rf"@ibx/\S+/({decimal})$", Path("/proc/net/unix").read_text(errors="replace"), re.M):
        return True
    if re.search(rf":({hexadecimal}) \S+ 0A ", Path("/proc/net/tcp").read_text()):
        return True
    if not any(ADAPTERS.glob("*")):
        return False
    return bool(re.search(rf"LISTEN .*:({decimal})\b", output_of("rdma", "resource", "show", "cm_id")))


def command_lines(test: Test, setup: Setup) -> list[list[str]]:
    command = [str(setup.programs / test.program), *test.arguments(setup.address), "-p", setup.provider]
    if test.processes == 1:
        return [command]
    command += ["-s", setup.address]
    if test.processes == 2:
        return [command, [*command, setup.address]]
    return [[*command, "-n", str(test.processes)]] * test.processes


def await_listener(server: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + LISTEN_PATIENCE
    while server.poll() is None and time.monotonic() < deadline and not someone_listens():
        time.sleep(0.1)


def await_exits(processes: list[subprocess.Popen[bytes]], timeout: float) -> list[int | None]:
    deadline = time.monotonic() + timeout
    while None in (codes := [process.poll() for process in processes]) and time.monotonic() < deadline:
        if any(codes):
            deadline = min(deadline, time.monotonic() + FAILURE_PATIENCE)
        time.sleep(0.05)
    return codes


def stop(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def launch(test: Test, setup: Setup) -> Outcome:
    commands = command_lines(test, setup)
    with tempfile.TemporaryDirectory() as folder:
        logs = [Path(folder, f"log{index}") for index in range(len(commands))]
        with ExitStack() as cleanup:
            processes: list[subprocess.Popen[bytes]] = []
            for command, log in zip(commands, logs):
                if len(processes) == 1:
                    await_listener(processes[0])
                    if processes[0].poll():
                        break
                output = cleanup.enter_context(log.open("wb"))
                processes.append(subprocess.Popen(command, cwd=folder, stdin=subprocess.DEVNULL, stdout=output,
                                                  stderr=output, start_new_session=True))
                cleanup.callback(stop, processes[-1])
            codes = await_exits(processes, setup.timeout)
        return Outcome(codes, "".join(f"$ {' '.join(command)}\n{log.read_text(errors='replace')}[exit {code}]\n"
                                      for command, log, code in zip(commands, logs, codes)))
