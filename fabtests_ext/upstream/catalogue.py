"""Which of upstream's tests to run, and with which arguments."""

import re
from dataclasses import dataclass
from pathlib import Path

# The lists in upstream's runfabtests.sh, and how many processes each of their tests takes.
UPSTREAM_LISTS = {"unit": 1, "functional": 2, "short": 2, "threaded": 2, "multinode": 3}

# Programs and options that those lists leave out. A build that lacks the program does without.
MORE_TESTS = {
    "fi_getinfo_test -e msg -s SERVER_ADDR GOOD_ADDR": 1,
    "fi_loopback": 1,
    "fi_mr_cache_evict": 1,
    "fi_unmap_mem -e msg": 2,
    "fi_unmap_mem -e rdm": 2,
    "fi_rdm_multi_domain": 2,
    "fi_msg_pingpong -c sread": 2,
    "fi_msg_pingpong -c fd": 2,
    "fi_rdm_tagged_pingpong -c sread": 2,
    "fi_rdm_tagged_pingpong -c fd": 2,
    "fi_rdm_bw": 2,
    "fi_rma_pingpong -e msg -o writedata": 2,
    "fi_rma_pingpong -e rdm -o writedata": 2,
}

# Options for the programs that take them: data checks, and few iterations. Without a small window
# or size, a program takes 1 GiB of buffers, which Soft-RoCE cannot register.
ADDED_OPTIONS = {
    r"fi_rdm_bw_mt": "-v -I 5 -w 1 -W 4 -S 65536",
    r"fi_(\w*pingpong|\w*bw|flood)\b": "-v -I 5 -w 1 -W 4",
    r"fi_(msg_inject|inject_test)": "-v -I 5 -S 1024",
    r"fi_multi_recv": "-v -I 10",
    r"fi_multi_mr": "-v",
    r"fi_multinode": "-I 2",
    r"fi_multi_ep .*(-A|-Q|--threading)": "-v -S 256",
    r"fi_unmap_mem": "-I 5 -S r:8,100000,200008",
}


def added_options(command: str) -> list[str]:
    return next((words.split() for pattern, words in ADDED_OPTIONS.items() if re.match(pattern, command)), [])


@dataclass(frozen=True)
class Test:
    """A program with the arguments that tell it from other tests, and its number of processes."""

    name: str
    processes: int

    @property
    def program(self) -> str:
        return self.name.split()[0]

    def arguments(self, address: str) -> list[str]:
        return re.sub("SERVER_ADDR|GOOD_ADDR", address, self.name).split()[1:] + added_options(self.name)


def without_added_options(command: str) -> str:
    """Makes one test of upstream's variants with and without data checks."""
    return re.sub(r" -I \d+| -v\b", "", command) if added_options(command) else command


def read_tests(programs: Path) -> list[Test]:
    script = (programs / "runfabtests.sh").read_text()
    commands: dict[str, int] = {}
    for name, processes in UPSTREAM_LISTS.items():
        for body in re.findall(rf"^{name}_tests=\((.*?)^\)", script, re.M | re.S):
            commands |= {without_added_options(line): processes for line in re.findall(r'"(.+)"', body)}
    tests = [Test(name, processes) for name, processes in (commands | MORE_TESTS).items()]
    return [test for test in tests if (programs / test.program).exists()]
