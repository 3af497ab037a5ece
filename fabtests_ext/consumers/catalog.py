"""Each consumer's launch line, the jobs it runs, and what they must print.

Waiting ranks are told to yield, because they may outnumber the cores.
"""

import os
import shlex
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from sites import CABLE_RSH, HERE, Site

PROGRAMS = HERE / "programs"
MPI_SOURCES = ("mpi_checks.c", "point_to_point.c", "collectives.c", "datatypes.c", "one_sided.c", "threads.c",
               "gpu.c", "gpu_memory.c")
TWO_SIDED = ("point-to-point", "collectives", "datatypes")
HPCC_EXAMPLE = Path("/usr/share/doc/hpcc/examples/_hpccinf.txt")

# Statistics that tell a native path from its emulation by messages; one of each group must count.
Evidence = tuple[tuple[str, ...], ...]
RMA: Evidence = (("one_sided_ops", "served_rma_ops"),)
RMA_AND_ATOMICS: Evidence = (*RMA, ("served_atomics",))
# An MPI that copies device buffers to the host by itself passes its checks, but leaves these at 0.
ON_GPU: Evidence = (("gpu_ipc_bytes", "gpu_rdma_bytes", "gpu_staged_bytes"),)


@dataclass(frozen=True)
class Job:
    command: str
    must_print: tuple[str, ...] = ()  # regular expressions


@dataclass(frozen=True)
class Row:
    name: str
    jobs: list[Job]
    evidence: Evidence = ()


@dataclass(frozen=True)
class Setup:
    site: Site
    ranks: int
    provider: str
    prefix: Path  # the consumer's installation
    work: Path  # for what is compiled against it

    @property
    def host_list(self) -> str:
        return ",".join(f"{host}:{self.ranks // len(self.site.hosts)}" for host in self.site.hosts)


def quote(path: Path) -> str:
    return shlex.quote(str(path))


def compile_program(setup: Setup, compiler: str, sources: tuple[str, ...]) -> str:
    program = setup.work / Path(sources[0]).stem
    newest_source = max(source.stat().st_mtime for source in PROGRAMS.glob("*.[ch]"))
    if not program.exists() or program.stat().st_mtime < newest_source:
        setup.work.mkdir(parents=True, exist_ok=True)
        flags = ["-O1", "-pthread", "-Wall", "-Wextra", f"-Wl,-rpath,{setup.prefix}/lib", "-o", str(program)]
        environment = os.environ | {"OMPI_CC": "cc", "MPICH_CC": "cc"}
        command = [str(setup.prefix / "bin" / compiler), *flags, *sources, "-ldl"]
        subprocess.run(command, cwd=PROGRAMS, env=environment, check=True)
    return quote(program)


def passed(setup: Setup, *suites: str) -> tuple[str, ...]:
    return tuple(f"{suite} passed on {setup.ranks} ranks" for suite in suites)


def busy_endpoints(setup: Setup, for_each_rank: int) -> str:
    """Matches the statistics of that many endpoints, or pairs of contexts, that have carried frames."""
    return rf"(?s)(ibx: [^\n]*_frames=[1-9].*?){{{for_each_rank * setup.ranks}}}"


def mpi_checks(setup: Setup, launcher: str, suites: tuple[str, ...], *must_print: str) -> list[Job]:
    program = compile_program(setup, "mpicc", MPI_SOURCES)
    arguments = ("--short", *suites) if setup.site.shortened else suites
    return [Job(f"{launcher} {program} {' '.join(arguments)}", (*passed(setup, *suites), *must_print))]


def mpirun(setup: Setup, options: str = "--mca btl self") -> str:
    line = f"{quote(setup.prefix / 'bin/mpirun')} -n {setup.ranks} --oversubscribe --bind-to none"
    if setup.site.hosts:
        line += f" --host {setup.host_list} --mca plm_rsh_agent {quote(CABLE_RSH)}"
    line += " --mca mpi_yield_when_idle 1"
    return f"{line} --mca pml cm --mca mtl ofi --mca mtl_ofi_provider_include {setup.provider} {options}"


def mpiexec(setup: Setup, prefix: Path) -> str:
    line = f"{quote(prefix / 'bin/mpiexec')} -n {setup.ranks}"
    if setup.site.hosts:
        line += f" -hosts {setup.host_list} -wdir / -launcher rsh -launcher-exec {quote(CABLE_RSH)}"
    return line


def ch4_ofi(setup: Setup) -> str:
    settings = "MPIR_CVAR_CH4_NETMOD=ofi MPIR_CVAR_NOLOCAL=1 MPIR_CVAR_ENABLE_HEAVY_YIELD=1"
    return f"{settings} {mpiexec(setup, setup.prefix)}"


def open_mpi(setup: Setup) -> Iterator[Row]:
    yield Row("two-sided", mpi_checks(setup, mpirun(setup), TWO_SIDED))
    launcher = mpirun(setup, "--mca btl self,ofi --mca osc rdma")
    yield Row("one-sided", mpi_checks(setup, launcher, ("one-sided",)), RMA_AND_ATOMICS)
    contexts = "--mca mtl_ofi_enable_sep 1 --mca mtl_ofi_thread_grouping 1 --mca mtl_ofi_num_ctxts 5"
    launcher = mpirun(setup, f"--mca btl self {contexts}")
    # Open MPI 5 puts one of the three threads on the context of MPI_COMM_WORLD.
    yield Row("contexts", mpi_checks(setup, launcher, ("threads",), busy_endpoints(setup, 3)))


def open_mpi_on_gpus(setup: Setup) -> Iterator[Row]:
    # conda-forge's build turns CUDA off unless it is asked for.
    launcher = mpirun(setup, "--mca opal_cuda_support 1 --mca btl self")
    direct = (("gpu_ipc_bytes",),) if setup.site.links == {"shm"} else ON_GPU
    yield Row("GPU to GPU", mpi_checks(setup, launcher, ("gpu-to-gpu",)), direct)
    yield Row("GPU and host", mpi_checks(setup, launcher, ("gpu-and-host",)), ON_GPU)
    yield Row("collectives", mpi_checks(setup, launcher, ("gpu-collectives",)), ON_GPU)
    launcher = mpirun(setup, "--mca opal_cuda_support 1 --mca btl self,ofi --mca osc rdma")
    yield Row("one-sided", mpi_checks(setup, launcher, ("gpu-one-sided",)), (*RMA, *ON_GPU))


def hpcc(setup: Setup) -> Iterator[Row]:
    problem_size, grid_rows = 100 if setup.site.shortened else 300, setup.ranks // 2
    shape = f"sed '6s/^[0-9]*/{problem_size}/; 11s/^[0-9]*/{grid_rows}/' {HPCC_EXAMPLE} >hpccinf.txt"
    verdict = "! grep FAILED hpccoutf.txt && grep -E '^(Success|CommWorldProcs)=' hpccoutf.txt"
    command = f"{shape} && {mpirun(setup)} hpcc && {verdict}"
    yield Row("all tests", [Job(command, ("Success=1", f"CommWorldProcs={setup.ranks}"))])


def mpi4py(setup: Setup) -> Iterator[Row]:
    command = f"{mpirun(setup)} /usr/bin/python3 {quote(PROGRAMS / 'mpi4py_threads.py')}"
    yield Row("threads", [Job(command, passed(setup, "threads"))])


def mpich(setup: Setup) -> Iterator[Row]:
    launcher = f"MPIR_CVAR_DEBUG_SUMMARY=1 {ch4_ofi(setup)}"
    native = [f"MPIDI_OFI_ENABLE_{feature}: 1" for feature in ("TAGGED", "RMA", "ATOMICS")]
    yield Row("two-sided", mpi_checks(setup, launcher, TWO_SIDED, *native))
    yield Row("one-sided", mpi_checks(setup, launcher, ("one-sided",), *native), RMA_AND_ATOMICS)
    launcher = f"MPIR_CVAR_CH4_NUM_VCIS=4 {ch4_ofi(setup)}"
    yield Row("VCIs", mpi_checks(setup, launcher, ("threads",), busy_endpoints(setup, 4)))


def osu(setup: Setup) -> Iterator[Row]:
    def jobs(folder: str, names: str, validate: bool = True) -> list[Job]:
        home = setup.prefix / "libexec/osu-micro-benchmarks/mpi" / folder
        options, verdict = ("-c", "Pass|passed") if validate else ("", r"(?m)^65536 ")
        sizes = "" if folder == "one-sided" and validate else "-m 1:65536"
        return [
            Job(f"{ch4_ofi(setup)} {quote(home / f'osu_{name}')} {options} -i 10 -x 2 {sizes}", (verdict,))
            for name in names.split()
        ]

    # The other point-to-point benchmarks, and all one-sided ones, insist on two ranks.
    in_pairs = "mbw_mr multi_lat" + (" latency bw bibw" if setup.ranks == 2 else "")
    yield Row("point-to-point", jobs("pt2pt", in_pairs))
    collectives = "allgather allreduce alltoall bcast reduce_scatter iallreduce"
    yield Row("collective", jobs("collective", collectives))
    if setup.ranks == 2:
        atomics = jobs("one-sided", "acc_latency fop_latency cas_latency")
        transfers = jobs("one-sided", "put_bw put_latency get_bw get_latency", validate=False)
        yield Row("one-sided", atomics + transfers, RMA)


def intel_mpi(setup: Setup) -> Iterator[Row]:
    settings = "I_MPI_FABRICS=ofi I_MPI_PIN=0 I_MPI_THREAD_YIELD=2 I_MPI_SPIN_COUNT=1"
    for name, evidence in (("IMB-MPI1", ()), ("IMB-RMA", RMA)):
        program = f"{quote(setup.prefix / 'bin' / name)} -npmin {setup.ranks} -iter 5 -msglog 14:16"
        command = f"{settings} {mpiexec(setup, setup.prefix)} {program}"
        yield Row(name, [Job(command, ("All processes entering MPI_Finalize",))], evidence)


def oshrun(setup: Setup) -> str:
    return mpiexec(setup, setup.prefix.parent / "mpich")


def sos(setup: Setup) -> Iterator[Row]:
    program = compile_program(setup, "oshcc", ("shmem_checks.c",))
    yield Row("checks", [Job(f"{oshrun(setup)} {program}", passed(setup, "shmem"))], RMA_AND_ATOMICS)
    program = compile_program(setup, "oshcc", ("shmem_contexts.c",))
    must_print = (*passed(setup, "contexts"), busy_endpoints(setup, 4))
    yield Row("contexts", [Job(f"{oshrun(setup)} {program}", must_print)], RMA_AND_ATOMICS)


def sos_tests(setup: Setup) -> Iterator[Row]:
    for folder in ("unit", "shmemx", "spec-example", "apps"):
        files = sorted((setup.prefix / "tests" / folder).iterdir())
        programs = [file for file in files if file.is_file() and os.access(file, os.X_OK)]
        yield Row(folder, [Job(f"{oshrun(setup)} {quote(program)}") for program in programs], RMA)


@dataclass(frozen=True)
class Consumer:
    name: str
    rows: Callable[[Setup], Iterator[Row]]
    prefix: str  # absolute, or a folder of the prefixes directory
    needs: tuple[str, ...]  # paths from the prefix
    conda_package: str = ""
    needs_gpu: bool = False


CONSUMERS = (
    Consumer("openmpi4", open_mpi, "/usr", ("bin/mpirun.openmpi", "bin/mpicc.openmpi")),
    Consumer("hpcc", hpcc, "/usr", ("bin/hpcc", str(HPCC_EXAMPLE))),
    Consumer("mpi4py", mpi4py, "/usr", ("lib/python3/dist-packages/mpi4py",)),
    Consumer("openmpi5", open_mpi, "openmpi5", ("bin/mpirun",), "openmpi=5"),
    Consumer("cuda", open_mpi_on_gpus, "openmpi5", ("bin/mpirun", "lib/openmpi/mca_accelerator_cuda.so"), "openmpi=5",
             needs_gpu=True),
    Consumer("mpich", mpich, "mpich", ("bin/mpiexec",), "mpich=5"),
    Consumer("osu", osu, "mvapich", ("libexec/osu-micro-benchmarks",), "mvapich"),
    Consumer("impi", intel_mpi, "impi", ("bin/IMB-MPI1",), "impi_rt"),
    Consumer("sos", sos, "sos", ("bin/oshcc", "../mpich/bin/mpiexec")),
    Consumer("sos-tests", sos_tests, "sos", ("tests/unit", "../mpich/bin/mpiexec")),
)
