#include <stdlib.h>

#include "mpi_checks.h"

static long sum_of_ranks_below(int rank) { return (long)rank * (rank - 1) / 2; }

static void check_broadcast(const Job* job, int length) {
    const int root = length % job->size;
    void* buffer = new_pattern(length, job->rank);
    MPI_Bcast(buffer, length, MPI_BYTE, root, MPI_COMM_WORLD);
    expect_pattern("broadcast bytes", buffer, length, root);
    free(buffer);
}

static void check_all_to_all(const Job* job, int length) {
    char* out = allocate((size_t)job->size * length);
    char* in = allocate((size_t)job->size * length);
    for (int peer = 0; peer < job->size; peer++) {
        write_pattern(out + peer * length, length, job->rank * job->size + peer);
    }
    MPI_Alltoall(out, length, MPI_BYTE, in, length, MPI_BYTE, MPI_COMM_WORLD);
    for (int peer = 0; peer < job->size; peer++) {
        expect_pattern("all-to-all bytes", in + peer * length, length, peer * job->size + job->rank);
    }
    free(out);
    free(in);
}

static void check_gather_then_scatter(const Job* job, int length) {
    const int root = job->size - 1;
    void* mine = new_pattern(length, job->rank);
    void* returned = allocate(length);
    void* all = allocate((size_t)job->size * length);
    MPI_Gather(mine, length, MPI_BYTE, all, length, MPI_BYTE, root, MPI_COMM_WORLD);
    MPI_Scatter(all, length, MPI_BYTE, returned, length, MPI_BYTE, root, MPI_COMM_WORLD);
    expect_pattern("gathered and scattered bytes", returned, length, job->rank);
    free(mine);
    free(returned);
    free(all);
}

static void check_all_reduce(const Job* job, int count) {
    long* values = allocate(count * sizeof(long));
    for (int i = 0; i < count; i++) values[i] = job->rank + i;
    MPI_Allreduce(MPI_IN_PLACE, values, count, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
    for (int i = 0; i < count; i++) {
        expect_equal("reduced sum", values[i], sum_of_ranks_below(job->size) + (long)i * job->size);
    }
    free(values);
}

// Two nonblocking collectives are in flight at once, on different communicators.
static void check_overlap(const Job* job) {
    const int parity = job->rank % 2;
    MPI_Comm alike;
    MPI_Comm_split(MPI_COMM_WORLD, parity, job->rank, &alike);
    int lowest = -1, running_sum = -1;
    MPI_Request reduce, scan;
    MPI_Iallreduce(&job->rank, &lowest, 1, MPI_INT, MPI_MIN, alike, &reduce);
    MPI_Iscan(&job->rank, &running_sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD, &scan);
    MPI_Wait(&scan, MPI_STATUS_IGNORE);
    MPI_Wait(&reduce, MPI_STATUS_IGNORE);
    expect_equal("lowest rank of this parity", lowest, parity);
    expect_equal("running sum", running_sum, sum_of_ranks_below(job->rank + 1));
    MPI_Comm_free(&alike);
}

void check_collectives(const Job* job) {
    for (int length = 1; length <= job->largest / 2; length = next_length(next_length(length))) {
        check_broadcast(job, length);
        check_all_to_all(job, length);
        check_gather_then_scatter(job, length);
        check_all_reduce(job, 1 + length / (int)sizeof(long));
    }
    check_overlap(job);
}
