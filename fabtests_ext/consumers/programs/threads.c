// Threads that exchange messages round the ring, each on a communicator of its own. That is how a library is
// led to give each its own context or endpoint.
#include <pthread.h>
#include <stdlib.h>

#include "mpi_checks.h"

enum { kThreads = 3 };

typedef struct {
    const Job* job;
    MPI_Comm comm;
    int number;
} Lane;

static void* exchange(void* argument) {
    const Lane* lane = argument;
    const Job* job = lane->job;
    for (int length = 0; length <= job->largest / 4; length = next_length(length)) {
        void* out = new_pattern(length, kThreads * job->rank + lane->number);
        void* in = allocate(length);
        MPI_Request requests[2];
        MPI_Irecv(in, length, MPI_BYTE, length % 2 ? job->left : MPI_ANY_SOURCE, 0, lane->comm, &requests[0]);
        if (length % 4 == 0) {
            MPI_Issend(out, length, MPI_BYTE, job->right, 0, lane->comm, &requests[1]);
        } else {
            MPI_Isend(out, length, MPI_BYTE, job->right, 0, lane->comm, &requests[1]);
        }
        MPI_Status statuses[2];
        MPI_Waitall(2, requests, statuses);
        expect_equal("source", statuses[0].MPI_SOURCE, job->left);
        expect_pattern("a thread's message", in, length, kThreads * job->left + lane->number);
        free(out);
        free(in);
    }
    return NULL;
}

void check_threads(const Job* job) {
    Lane lanes[kThreads];
    pthread_t threads[kThreads];
    for (int i = 0; i < kThreads; i++) {
        lanes[i] = (Lane){.job = job, .number = i};
        MPI_Comm_dup(MPI_COMM_WORLD, &lanes[i].comm);
    }
    for (int i = 0; i < kThreads; i++)
        expect_equal("pthread_create", pthread_create(&threads[i], NULL, exchange, &lanes[i]), 0);
    for (int i = 0; i < kThreads; i++) pthread_join(threads[i], NULL);
    for (int i = 0; i < kThreads; i++) MPI_Comm_free(&lanes[i].comm);
}
