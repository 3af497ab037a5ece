"""Several threads in each rank send round a ring and reduce at once, under MPI_THREAD_MULTIPLE."""

import random
import sys
import traceback
from array import array
from concurrent.futures import ThreadPoolExecutor, as_completed

from mpi4py import MPI

THREADS = 4
LENGTHS = [0, 8, 1000, 20_000, 300_000] * 8
WORLD = MPI.COMM_WORLD


def message(rank: int, thread: int, step: int) -> bytes:
    return random.Random(f"{rank} {thread} {step}").randbytes(LENGTHS[step])


def exchange(thread: int, private: MPI.Comm) -> None:
    """Messages share one communicator, told apart by tag; collectives need one for each thread."""
    left, right = (WORLD.rank - 1) % WORLD.size, (WORLD.rank + 1) % WORLD.size
    for step in range(len(LENGTHS)):
        send = WORLD.isend(message(WORLD.rank, thread, step), right, tag=thread)
        if WORLD.recv(source=left, tag=thread) != message(left, thread, step):
            raise ValueError(f"thread {thread} got the wrong bytes in step {step}")
        send.wait()
        total = array("l", [thread + step])
        private.Allreduce(MPI.IN_PLACE, total)
        if total[0] != WORLD.size * (thread + step):
            raise ValueError(f"thread {thread} got the wrong sum in step {step}")


def main() -> None:
    if MPI.Query_thread() != MPI.THREAD_MULTIPLE:
        sys.exit("this MPI does not provide MPI_THREAD_MULTIPLE")
    with ThreadPoolExecutor(THREADS) as pool:
        communicators = [WORLD.Dup() for _ in range(THREADS)]
        for finished in as_completed(pool.submit(exchange, *each) for each in enumerate(communicators)):
            if error := finished.exception():
                traceback.print_exception(error)
                WORLD.Abort(1)
    WORLD.Barrier()
    if WORLD.rank == 0:
        print(f"threads passed on {WORLD.size} ranks")


if __name__ == "__main__":
    main()
