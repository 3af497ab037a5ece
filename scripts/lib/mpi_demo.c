// Two MPI ranks bounce small and large messages, check them, and print latency and bandwidth.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { kSmall = 8, kLarge = 1 << 20, kCheckedRounds = 3, kSmallRoundsPerLarge = 50 };

static unsigned char outgoing[kLarge], incoming[kLarge];
static int rank;

static unsigned char pattern(int sender, int round, int offset) {
    return (unsigned char)(offset % 251 + round * 7 + sender * 101);
}

static void bounce(int size) {
    if (rank == 0) MPI_Send(outgoing, size, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
    MPI_Recv(incoming, size, MPI_BYTE, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (rank == 1) MPI_Send(outgoing, size, MPI_BYTE, 0, 0, MPI_COMM_WORLD);
}

static void check_transfers(int size) {
    for (int round = 0; round < kCheckedRounds; ++round) {
        for (int i = 0; i < size; ++i) outgoing[i] = pattern(rank, round, i);
        bounce(size);
        for (int i = 0; i < size; ++i) {
            if (incoming[i] == pattern(1 - rank, round, i)) continue;
            fprintf(stderr, "rank %d: byte %d of a %d-byte message is wrong\n", rank, i, size);
            MPI_Abort(MPI_COMM_WORLD, 1);
        }
    }
}

static double seconds_one_way(int size, int rounds) {
    MPI_Barrier(MPI_COMM_WORLD);
    const double start = MPI_Wtime();
    for (int round = 0; round < rounds; ++round) bounce(size);
    return (MPI_Wtime() - start) / rounds / 2;
}

int main(int argc, char** argv) {
    int ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    const int rounds = argc == 2 ? atoi(argv[1]) : 0;
    if (ranks != 2 || rounds < kSmallRoundsPerLarge) {
        fprintf(stderr, "usage: mpirun -n 2 %s ROUNDS (at least %d)\n", argv[0], kSmallRoundsPerLarge);
        MPI_Abort(MPI_COMM_WORLD, 2);
    }

    for (int size = 1; size <= kLarge; size *= 4) check_transfers(size);
    const double small = seconds_one_way(kSmall, rounds);
    const double large = seconds_one_way(kLarge, rounds / kSmallRoundsPerLarge);
    if (rank == 0) {
        printf("data       correct, from 1 byte to 1 MiB\n");
        printf("latency    %.2f us (8 bytes, one way)\n", small * 1e6);
        printf("bandwidth  %.1f MB/s (1 MiB ping-pong)\n", kLarge / large / 1e6);
    }
    return MPI_Finalize();
}
