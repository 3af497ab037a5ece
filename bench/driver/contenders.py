"""Who is measured, with which program and settings."""

import argparse
import os
import re
import shlex
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
LINKS = ("shm", "verbs")
SIMULATED = "simulated"  # The verbs link on the tests' simulated adapter, which only ibx can use.
MLX5 = "mlx5"  # The real libmlx5, on the tests' model of its adapter.
CUDA = "cuda"  # From GPU to GPU within the host.
LARGEST_STAGED = 4096  # ibx sends shorter messages from a GPU through the host, by design.


class BenchError(Exception):
    """A fault that one line explains."""


@dataclass(frozen=True)
class Contender:
    name: str
    library: str  # Tunings of one library share this, and a target is judged against the best of them.
    program: str
    arguments: tuple[str, ...] = ()
    settings: dict[str, str] = field(default_factory=dict)
    skips: str = "^$"  # Cases that it cannot run, or in which it is the same as another tuning.
    launcher: tuple[str, ...] = ()

    def tuned(self, suffix: str, skips: str, **settings: str) -> "Contender":
        return replace(self, name=f"{self.name}-{suffix}", skips=skips, settings=self.settings | settings)

    def command(self, options: argparse.Namespace) -> list[str]:
        device = [f"--device={options.device}"] if options.device else []
        return [*self.launcher, str(options.build / "bin" / self.program), *self.arguments, *device]

    def environment(self) -> dict[str, str]:
        return dict(os.environ) | self.settings

    def check_link(self, log: str) -> None:
        """Demands that ibx's statistics show frames on the link asked for, and on no other."""
        link = self.settings.get("FI_IBX_LINK")
        if link is None:
            return
        used = set(re.findall(r"\b(verbs|shm|proxy)_frames=[1-9]", log))
        if used != {link}:
            raise BenchError(f"{self.name} was to use the {link} link, but its statistics show {sorted(used)}")
        frames, by_datagram = (sum(map(int, re.findall(rf"\b{kind}_frames=(\d+)", log))) for kind in ("verbs", "datagram"))
        if self.settings.get("FI_IBX_MAX_CONNECTIONS") == "0" and by_datagram != frames:
            raise BenchError(f"{self.name} was to use datagrams, but they carried {by_datagram} of {frames} frames")
        if self.settings.get("FI_IBX_MLX5_DIRECT") == "1" and not re.search(r"\bverbs_mlx5_doorbells=[1-9]", log):
            raise BenchError(f"{self.name} was to use the direct mlx5 path, but its statistics do not show it")

    def check_gpu_path(self, log: str, cases: list[str]) -> None:
        """Demands that ibx with its default settings has moved every long message by CUDA IPC."""
        if self.name != "ibx" or "--memory=cuda" not in self.arguments:
            return
        by_ipc, copied = (sum(map(int, re.findall(rf"\b{kind}_bytes=(\d+)", log))) for kind in ("gpu_ipc", "copied"))
        if copied or by_ipc < sum(size for case in cases if (size := int(case.split("/")[1])) > LARGEST_STAGED):
            raise BenchError(f"ibx was to copy by CUDA IPC, but its statistics show gpu_ipc_bytes={by_ipc} and "
                             f"copied_bytes={copied}; ibx_info shows the path between each two GPUs")


def provider(name: str, library: str, provider_name: str, **settings: str) -> Contender:
    return Contender(name, library, "ibx_bench", (f"--provider={provider_name}",), settings)


def ibx(link: str, build: Path) -> Contender:
    return provider("ibx", "ibx", "ibx", FI_PROVIDER_PATH=str(build), FI_IBX_LINK=link, FI_IBX_STATS="1")


def ucx(transports: str) -> Contender:
    return Contender("ucx", "ucx", "ibx_bench_ucx", settings={"UCX_TLS": transports, "UCX_MODULES": "^cuda"})


def under_libfabric_2(contender: Contender, prefix: Path | None) -> list[Contender]:
    if prefix is None:
        return []
    if not (prefix / "lib/libfabric.so.1").exists():
        raise BenchError(f"{prefix} holds no lib/libfabric.so.1; give --libfabric2 an installation prefix")
    settings = contender.settings | {"LD_LIBRARY_PATH": str(prefix / "lib")}
    return [replace(contender, name=f"{contender.name}2", settings=settings)]


def shm_peers(libfabric2: Path | None) -> list[Contender]:
    # Two copies through shared memory often beat the kernel's single copy, which both use by default.
    small = r"^(?!(latency|bandwidth|two_way|iovec)/(\d{5,}|4096|8192)$)"
    # libfabric's shm has room for 256 peers in all.
    shm = replace(provider("shm", "shm", "shm"), skips="idle_peers/256")
    shm2 = under_libfabric_2(shm, libfabric2)
    return [
        ucx("sm"),
        ucx("sm").tuned("eager", small, UCX_RNDV_THRESH="inf", UCX_MM_SEG_SIZE="32k"),
        ucx("sm").tuned("copy", small, UCX_RNDV_SCHEME="am"),
        shm,
        *shm2,
        *(newer.tuned("copy", small, FI_SHM_DISABLE_CMA="1") for newer in shm2),
    ]


def on_gpus(build: Path) -> list[Contender]:
    with_cuda = Contender("ucx", "ucx", "ibx_bench_ucx", settings={"UCX_TLS": "sm,cuda"})
    known = [
        ibx("shm", build),
        Contender("copy", "raw", "ibx_bench_ipc_copy"),
        with_cuda,
        with_cuda.tuned("rendezvous", r"/\d{7,}$", UCX_RNDV_THRESH="1"),
    ]
    return [replace(each, arguments=(*each.arguments, "--memory=cuda")) for each in known]


def adapters() -> list[str]:
    return sorted(path.name for path in Path("/sys/class/infiniband").glob("*"))


def has_hardware_adapter() -> bool:
    return any(not name.startswith(("rxe", "siw")) for name in adapters())


def verbs_peers(libfabric2: Path | None) -> list[Contender]:
    rxm = provider("rxm", "rxm", "verbs;ofi_rxm")
    if not has_hardware_adapter():
        # With the default universe size rxm asks for a larger CQ than Soft-RoCE has.
        rxm = replace(rxm, settings={"FI_UNIVERSE_SIZE": "16"}, skips=r"idle_peers/[^0]")
    raw = Contender("raw", "raw", "ibx_bench_verbs")
    # "rc" lets UCX take the adapter's accelerated transport.
    transports = "rc" if has_hardware_adapter() else "rc_verbs,ud_verbs"
    return [raw, ucx(transports), rxm, *under_libfabric_2(rxm, libfabric2)]


def on_datagrams(build: Path) -> list[Contender]:
    own = ibx("verbs", build)
    # Under callgrind, timers would expire between every two messages. Nor is UCX charged for filling its queue.
    steady = {"UCX_UD_VERBS_RX_QUEUE_LEN": "128", "UCX_UD_VERBS_TIMER_TICK": "1s", "UCX_UD_VERBS_ASYNC_TIMER_TICK": "10s",
              "UCX_UD_VERBS_MIN_POKE_TIME": "10s"}
    return [
        own.tuned("datagrams", own.skips, FI_IBX_MAX_CONNECTIONS="0", FI_IBX_DATAGRAM_TICK="10s"),
        ucx("ud_verbs").tuned("ud", own.skips, **steady),
    ]


def on_mlx5_model(build: Path, libfabric2: Path | None) -> list[Contender]:
    own = ibx("verbs", build)
    rxm = provider("rxm", "rxm", "verbs;ofi_rxm")
    known = [
        own,
        own.tuned("direct", own.skips, FI_IBX_MLX5_DIRECT="1"),
        Contender("raw", "raw", "ibx_bench_verbs"),
        # The model has no datagrams, so UCX sets its connections up through shared memory.
        ucx("rc_verbs,posix:aux"),
        replace(ucx("rc_mlx5,posix:aux"), name="ucx-mlx5"),
        rxm,
        *under_libfabric_2(rxm, libfabric2),
    ]
    model = {"LD_PRELOAD": str(build / "mlx5/libmlx5_model.so")}
    return [replace(each, settings=each.settings | model) for each in known]


def variant(description: str, known: list[Contender], taken: set[str]) -> Contender:
    """Reads 'NAME SETTING=VALUE...'. A name that is not a contender's is a libfabric provider's."""
    try:
        name, *assignments = shlex.split(description)
    except ValueError:  # It is empty, or a quote is not closed.
        name, assignments = "", []
    if not name or not all(re.match(r"\w+=", assignment) for assignment in assignments):
        raise BenchError(f"--add takes 'NAME SETTING=VALUE...', not {description!r}")
    base = next((contender for contender in known if contender.name == name), provider(name, name, name))
    if not base.launcher and any(contender.launcher for contender in known):
        names = ", ".join(contender.name for contender in known)
        raise BenchError(f"under an MPI, --add takes one of {names}, not {name!r}; try --add 'ibx SETTING=VALUE'")
    if "--memory=cuda" in known[0].arguments and "--memory=cuda" not in base.arguments:
        base = replace(base, arguments=(*base.arguments, "--memory=cuda"))
    settings = dict(assignment.split("=", 1) for assignment in assignments)
    # Samples are kept by label, so two contenders with one label would be reported as one.
    labels = (" ".join([name, *(value[-20:] for value in settings.values())]), " ".join([name, *assignments]))
    label = next((each for each in labels if each not in taken), None)
    if label is None:
        raise BenchError(f"--add {description!r} is a contender already")
    return replace(base, name=label, library=label, settings=base.settings | settings)


def choose(link: str, options: argparse.Namespace) -> list[Contender]:
    if link == SIMULATED:
        known = [ibx("verbs", options.build / "sim"), on_datagrams(options.build / "sim")[0]]
    elif link == CUDA:
        known = on_gpus(options.build)
    elif link == MLX5:
        known = on_mlx5_model(options.build, options.libfabric2)
    else:
        known = [ibx(link, options.build), *(shm_peers if link == "shm" else verbs_peers)(options.libfabric2)]
    if link == "verbs" and options.only is not None:
        known += on_datagrams(options.build)
    if options.only is None and link != SIMULATED and not is_built(ucx(""), options.build):
        print("SKIPPED: UCX, and with it every target that names it; configure with -DUCX_ROOT=PREFIX", file=sys.stderr)
    return select(known, "GPU memory" if link == CUDA else f"the {link} link", options)


def select(known: list[Contender], purpose: str, options: argparse.Namespace) -> list[Contender]:
    """Applies --only and --add."""
    chosen = [contender for contender in known if is_built(contender, options.build)]
    if options.only is not None:
        names = [name for name in options.only.split(",") if name]
        for name in set(names) - {contender.name for contender in chosen}:
            available = ", ".join(contender.name for contender in chosen) or "none"
            raise BenchError(f"no contender {name!r} is built for {purpose}; there are: {available}")
        chosen = [contender for contender in chosen if contender.name in names]
    for description in options.add:
        chosen.append(variant(description, known, {contender.name for contender in chosen}))
    if not chosen and options.only is not None:
        raise BenchError("--only names no contender, and there is no --add")
    if not chosen:
        raise BenchError(f"{options.build} holds no benchmark programs; build it, or give --build")
    return chosen


def is_built(contender: Contender, build: Path) -> bool:
    return (build / "bin" / contender.program).exists()


def absolute(text: str) -> Path:
    return Path(text).resolve()


def folder(text: str) -> Path:
    """Refuses at once a place where the results of a long run could not be kept."""
    nearest = next(each for each in (absolute(text), *absolute(text).parents) if each.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise argparse.ArgumentTypeError(f"{nearest} is not a folder that can be written to")
    return Path(text)


def add_choice_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--build", type=absolute, default=ROOT / "build/release", help="the build folder")
    parser.add_argument("--only", metavar="A,B", help="these contenders alone, such as ibx,ucx")
    parser.add_argument("--add", action="append", default=[], metavar="'NAME SETTING=VALUE...'",
                        help="one more contender: any libfabric provider, or a known one with other settings")
    parser.add_argument("--output", type=folder, metavar="FOLDER", help="keep the results here")


def add_options(parser: argparse.ArgumentParser) -> None:
    add_choice_options(parser)
    parser.add_argument("--libfabric2", type=absolute, metavar="PREFIX", default=os.environ.get("LIBFABRIC2_ROOT"),
                        help="also run libfabric's providers from this installation ($LIBFABRIC2_ROOT)")
    parser.add_argument("--device", help="the adapter (default: the first)")
    parser.add_argument("--collect", action="store_true", help=argparse.SUPPRESS)
