"""Where measurements run: here, or in the Soft-RoCE guest when verbs is wanted and there is no adapter."""

import argparse
import json
import os
import platform
import re
import shlex
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .contenders import ROOT, BenchError, adapters

MARKER = "collected: "


def describe() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu = model.group(1) if model else platform.machine()
    return f"{os.cpu_count()} CPUs ({cpu}), Linux {platform.release()}, adapters: {', '.join(adapters()) or 'none'}"


def collect_on(link: str, options: argparse.Namespace, collect: Callable[[], Any]) -> Any:
    """Returns collect()'s result. In the guest that is the same command line again, with --collect."""
    if options.collect:
        print(MARKER + json.dumps(collect()))
        sys.exit(0)
    if link != "verbs" or adapters():
        return collect()

    command = [sys.executable, "-B", *sys.argv, "--collect", f"--link={link}"]
    if options.libfabric2:
        command.append(f"--libfabric2={options.libfabric2}")
    result = None
    patient = {"GUEST_TIMEOUT": "3600"} | dict(os.environ)
    with subprocess.Popen([ROOT / "scripts/guest", shlex.join(command)], env=patient, stdout=subprocess.PIPE,
                          text=True) as guest:
        for line in guest.stdout or []:
            if line.startswith(MARKER):
                result = json.loads(line.removeprefix(MARKER))
            else:
                print(line, end="", file=sys.stderr)
    if result is None:
        raise BenchError("the guest returned no results")
    return result


def run_main(main: Callable[[], int]) -> None:
    try:
        sys.exit(main())
    except (BenchError, OSError, re.error, subprocess.SubprocessError) as error:
        sys.exit(f"{Path(sys.argv[0]).name}: {error}")
