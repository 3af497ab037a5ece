// MPI calls on GPU buffers. Each step allocates its own, so their addresses are used again and again.
#include <stdlib.h>

#include "gpu_memory.h"
#include "mpi_checks.h"

enum { kOffset = 3, kGuard = 16 };

// The message lies inside its buffer, whose other bytes must stay as they are.
static void pass_round_the_ring(const Job* job, Place from, Place to, int length, bool receive_first) {
    char* out = allocate_in(from, kOffset + length);
    char* in = allocate_in(to, kOffset + length + kGuard);
    write_pattern_anywhere(out + kOffset, length, job->rank + length);
    write_pattern_anywhere(in + kOffset + length, kGuard, length);
    MPI_Request requests[2];
    if (receive_first) {
        MPI_Irecv(in + kOffset, length + kGuard, MPI_BYTE, job->left, 0, MPI_COMM_WORLD, &requests[0]);
        MPI_Barrier(MPI_COMM_WORLD);
    }
    MPI_Isend(out + kOffset, length, MPI_BYTE, job->right, 0, MPI_COMM_WORLD, &requests[1]);
    if (!receive_first) {
        MPI_Probe(job->left, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        MPI_Irecv(in + kOffset, length + kGuard, MPI_BYTE, job->left, 0, MPI_COMM_WORLD, &requests[0]);
    }
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    expect_pattern_anywhere("received bytes", in + kOffset, length, job->left + length);
    expect_pattern_anywhere("bytes after the message", in + kOffset + length, kGuard, length);
    free_in(from, out);
    free_in(to, in);
}

static void check_every_length(const Job* job, Place from, Place to) {
    for (int length = 0; length <= job->largest; length = next_length(length)) {
        pass_round_the_ring(job, from, to, length, true);
        pass_round_the_ring(job, from, to, length, false);
    }
}

// Short and long messages alternate, and are all under way at once.
static void check_many_in_flight(const Job* job) {
    enum { kMessages = 32, kSlot = 40000 };
    char* out = allocate_in(kDevice, (size_t)kMessages * kSlot);
    char* in = allocate_in(kDevice, (size_t)kMessages * kSlot);
    MPI_Request requests[2][kMessages];
    int lengths[kMessages];
    for (size_t i = 0; i < kMessages; i++) {
        lengths[i] = i % 2 ? kSlot : 100;
        write_pattern_anywhere(out + i * kSlot, lengths[i], job->rank * kMessages + (int)i);
    }
    for (size_t i = 0; i < kMessages; i++) {
        MPI_Isend(out + i * kSlot, lengths[i], MPI_BYTE, job->right, 0, MPI_COMM_WORLD, &requests[0][i]);
        MPI_Irecv(in + i * kSlot, kSlot, MPI_BYTE, job->left, 0, MPI_COMM_WORLD, &requests[1][i]);
    }
    MPI_Waitall(kMessages, requests[0], MPI_STATUSES_IGNORE);
    MPI_Waitall(kMessages, requests[1], MPI_STATUSES_IGNORE);
    for (size_t i = 0; i < kMessages; i++)
        expect_pattern_anywhere("streamed bytes", in + i * kSlot, lengths[i], job->left * kMessages + (int)i);
    free_in(kDevice, out);
    free_in(kDevice, in);
}

static void check_matched_receive(const Job* job, int length) {
    char* out = allocate_in(kDevice, length);
    char* in = allocate_in(kDevice, length);
    write_pattern_anywhere(out, length, job->rank + length);
    MPI_Request request;
    MPI_Message message;
    MPI_Isend(out, length, MPI_BYTE, job->right, 0, MPI_COMM_WORLD, &request);
    MPI_Mprobe(job->left, 0, MPI_COMM_WORLD, &message, MPI_STATUS_IGNORE);
    MPI_Mrecv(in, length, MPI_BYTE, &message, MPI_STATUS_IGNORE);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    expect_pattern_anywhere("claimed bytes", in, length, job->left + length);
    free_in(kDevice, out);
    free_in(kDevice, in);
}

void check_gpu_to_gpu(const Job* job) {
    check_every_length(job, kDevice, kDevice);
    for (int length = 1; length <= job->largest; length = next_length(length))
        check_matched_receive(job, length);
    check_many_in_flight(job);
}

void check_gpu_and_host(const Job* job) {
    check_every_length(job, kHost, kDevice);
    check_every_length(job, kDevice, kHost);
    check_every_length(job, kManaged, kDevice);
    check_every_length(job, kDevice, kManaged);
}

static void check_broadcast(const Job* job, int length) {
    char* buffer = allocate_in(kDevice, length);
    const int root = length % job->size;
    if (job->rank == root) write_pattern_anywhere(buffer, length, length);
    MPI_Bcast(buffer, length, MPI_BYTE, root, MPI_COMM_WORLD);
    expect_pattern_anywhere("broadcast bytes", buffer, length, length);
    free_in(kDevice, buffer);
}

static void check_all_to_all(const Job* job, size_t length) {
    char* out = allocate_in(kDevice, job->size * length);
    char* in = allocate_in(kDevice, job->size * length);
    for (int peer = 0; peer < job->size; peer++)
        write_pattern_anywhere(out + peer * length, length, job->rank * job->size + peer);
    MPI_Alltoall(out, (int)length, MPI_BYTE, in, (int)length, MPI_BYTE, MPI_COMM_WORLD);
    for (int peer = 0; peer < job->size; peer++)
        expect_pattern_anywhere("exchanged bytes", in + peer * length, length, peer * job->size + job->rank);
    free_in(kDevice, out);
    free_in(kDevice, in);
}

static void check_sum(const Job* job, int count) {
    const size_t bytes = count * sizeof(long);
    long* values = allocate(bytes);
    char* out = allocate_in(kDevice, bytes);
    char* in = allocate_in(kDevice, bytes);
    for (int i = 0; i < count; i++) values[i] = i + job->rank;
    copy_bytes(out, values, bytes);
    MPI_Allreduce(out, in, count, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
    copy_bytes(values, in, bytes);
    for (long i = 0; i < count; i++)
        expect_equal("sum", values[i], i * job->size + job->size * (job->size - 1) / 2);
    free(values);
    free_in(kDevice, out);
    free_in(kDevice, in);
}

void check_gpu_collectives(const Job* job) {
    for (int length = 1; length <= job->largest / job->size; length = next_length(length)) {
        check_broadcast(job, length);
        check_all_to_all(job, length);
        check_sum(job, length / (int)sizeof(long) + 1);
    }
}

void check_gpu_one_sided(const Job* job) {
    char* memory = allocate_in(kDevice, kOffset + job->largest);
    MPI_Win window;
    MPI_Win_create(memory, kOffset + job->largest, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    for (int length = 1; length <= job->largest; length = next_length(length)) {
        char* out = allocate_in(kDevice, length);
        char* back = allocate_in(kDevice, length);
        write_pattern_anywhere(out, length, job->rank + length);
        MPI_Win_fence(0, window);
        MPI_Put(out, length, MPI_BYTE, job->right, kOffset, length, MPI_BYTE, window);
        MPI_Win_fence(0, window);
        expect_pattern_anywhere("put bytes", memory + kOffset, length, job->left + length);
        MPI_Get(back, length, MPI_BYTE, job->right, kOffset, length, MPI_BYTE, window);
        MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
        expect_pattern_anywhere("got bytes", back, length, job->rank + length);
        free_in(kDevice, out);
        free_in(kDevice, back);
    }
    MPI_Win_free(&window);
    free_in(kDevice, memory);
}
