// mpi_rounds STOP_FILE: small and large messages around a ring, and a reduction, with all data checked.
#include "rounds.h"

#include <mpi.h>

static int rank, size, left, right;

static void expect_equal(const char* what, long actual, long expected) {
    if (actual == expected) return;
    fprintf(stderr, "rank %d: %s: got %ld, expected %ld\n", rank, what, actual, expected);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

// All have one tag, so a message that is missing, repeated or out of order meets the wrong receive.
static void pass_messages(long round) {
    static const int kWords[] = {1, 2, 30, 120, kLargeWords, 1, 750, 3000};
    enum { kMessages = sizeof kWords / sizeof *kWords, kAllWords = 2 * kLargeWords };
    static int64_t out[kAllWords], in[kAllWords];
    MPI_Request requests[2 * kMessages];
    long total = 0;
    for (int i = 0; i < kMessages; i++) total += kWords[i];
    write_words(out, total, rank, round);
    for (int i = 0, offset = 0; i < kMessages; offset += kWords[i++]) {
        MPI_Irecv(in + offset, kWords[i], MPI_INT64_T, left, 0, MPI_COMM_WORLD, &requests[i]);
        MPI_Isend(out + offset, kWords[i], MPI_INT64_T, right, 0, MPI_COMM_WORLD, &requests[kMessages + i]);
    }
    MPI_Waitall(2 * kMessages, requests, MPI_STATUSES_IGNORE);
    expect_equal("intact words", intact_words(in, total, left, round), total);
}

static bool any_wants_to_stop(long round, bool own_wish) {
    long sums[] = {round + rank, own_wish};
    MPI_Allreduce(MPI_IN_PLACE, sums, 2, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
    expect_equal("sum", sums[0], round * size + size * (size - 1) / 2);
    return sums[1] != 0;
}

int main(int argc, char** argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    expect_equal("arguments", argc - 1, 1);
    left = (rank + size - 1) % size;
    right = (rank + 1) % size;

    bool stop = false;
    for (long round = 0; !stop; round++) {
        pass_messages(round);
        stop = any_wants_to_stop(round, rank == 0 && exists(argv[1]));
        if (rank == 0) report_round(round);
    }
    MPI_Finalize();
    if (rank == 0) printf("rounds passed on %d ranks\n", size);
    return 0;
}
