#include "cases.h"

#include <stdint.h>
#include <stdio.h>
#include <string.h>

enum { kWindow = 64, kSmall = 8, kDataTag = 1, kSignalTag = 2, kFirstSpareTag = 1000 };

static void require(bool data_is_right) {
    if (data_is_right) return;
    fputs("wrong data arrived\n", stderr);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static void require_peers_mark(const struct Side* side, size_t size) {
    require(side->sink[0] == mark_of(side->peer) && side->sink[size - 1] == mark_of(side->peer));
}

static void send_data(const struct Side* side) {
    MPI_Send(side->source, (int)side->size, MPI_BYTE, side->peer, kDataTag, MPI_COMM_WORLD);
}

static void receive_data(const struct Side* side) {
    MPI_Recv(side->sink, (int)side->size, MPI_BYTE, side->peer, kDataTag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

static void send_signal(const struct Side* side) {
    MPI_Send(NULL, 0, MPI_BYTE, side->peer, kSignalTag, MPI_COMM_WORLD);
}

static void await_signal(const struct Side* side) {
    MPI_Recv(NULL, 0, MPI_BYTE, side->peer, kSignalTag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

// Not MPI_STATUSES_IGNORE, which GCC takes for an array that is too short under MPICH.
static void wait_all(size_t count, MPI_Request* requests) {
    MPI_Status statuses[kWindow];
    MPI_Waitall((int)count, requests, statuses);
}

// A program computes what it sends and uses what it receives, which moves the cache lines of both.
static void fill(const struct Side* side, size_t step) {
    memset(side->source, (int)(step % 256), side->size);
}

static void read_all(const struct Side* side, size_t step) {
    const uint64_t expected = step % 256 * UINT64_C(0x0101010101010101);
    const uint64_t* words = (const uint64_t*)side->sink;
    uint64_t difference = 0;
    for (size_t i = 0; i < side->size / sizeof *words; ++i) difference |= words[i] ^ expected;
    require(difference == 0);
}

static size_t latency(const struct Side* side, size_t iterations) {
    for (size_t i = 0; i < iterations; ++i) {
        if (side->rank == 0) send_data(side);
        receive_data(side);
        if (side->rank == 1) send_data(side);
    }
    require_peers_mark(side, side->size);
    return 2 * iterations;
}

static size_t relay(const struct Side* side, size_t iterations) {
    for (size_t step = 1; step <= 2 * iterations; ++step) {
        if (step % 2 != (size_t)side->rank) {
            fill(side, step);
            send_data(side);
        } else {
            receive_data(side);
            read_all(side, step);
        }
    }
    return 2 * iterations;
}

static size_t halo(const struct Side* side, size_t iterations) {
    for (size_t step = 1; step <= iterations; ++step) {
        MPI_Request requests[2];
        MPI_Irecv(side->sink, (int)side->size, MPI_BYTE, side->peer, kDataTag, MPI_COMM_WORLD, &requests[0]);
        fill(side, step);
        MPI_Isend(side->source, (int)side->size, MPI_BYTE, side->peer, kDataTag, MPI_COMM_WORLD,
                  &requests[1]);
        wait_all(2, requests);
        read_all(side, step);
    }
    return iterations;
}

// Each receive of a window has memory of its own, as the standard demands.
static size_t stream(const struct Side* side, size_t iterations) {
    const size_t window = kLargestSize / side->size < kWindow ? kLargestSize / side->size : kWindow;
    MPI_Request requests[kWindow];
    for (size_t i = 0; i < iterations; ++i) {
        if (side->rank == 0) await_signal(side);
        for (size_t each = 0; each < window; ++each) {
            if (side->rank == 0) {
                MPI_Isend(side->source + each * side->size, (int)side->size, MPI_BYTE, 1, kDataTag,
                          MPI_COMM_WORLD, &requests[each]);
            } else {
                MPI_Irecv(side->sink + each * side->size, (int)side->size, MPI_BYTE, 0, kDataTag,
                          MPI_COMM_WORLD, &requests[each]);
            }
        }
        if (side->rank == 1) send_signal(side);
        wait_all(window, requests);
    }
    if (side->rank == 1) require_peers_mark(side, window * side->size);
    return window * iterations;
}

// The messages are sent without blocking, as MPI does not promise to buffer them.
static size_t unexpected(const struct Side* side, size_t iterations, bool newest_first) {
    MPI_Request requests[kWindow];
    for (size_t i = 0; i < iterations; ++i) {
        if (side->rank == 1) await_signal(side);
        for (size_t each = 0; each < side->size; ++each) {
            if (side->rank == 0) {
                side->source[each * kSmall] = (unsigned char)each;
                MPI_Isend(side->source + each * kSmall, kSmall, MPI_BYTE, 1, kFirstSpareTag + (int)each,
                          MPI_COMM_WORLD, &requests[each]);
            } else {
                const int tag = kFirstSpareTag + (int)(newest_first ? side->size - 1 - each : each);
                MPI_Recv(side->sink, kSmall, MPI_BYTE, 0, tag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
                require(side->sink[0] == tag - kFirstSpareTag);
            }
        }
        send_signal(side);
        if (side->rank == 1) continue;
        wait_all(side->size, requests);
        await_signal(side);
    }
    return side->size * iterations;
}

static size_t unexpected_in_order(const struct Side* side, size_t iterations) {
    return unexpected(side, iterations, false);
}

static size_t unexpected_reversed(const struct Side* side, size_t iterations) {
    return unexpected(side, iterations, true);
}

static size_t allreduce(const struct Side* side, size_t iterations) {
    const int count = (int)(side->size / sizeof(uint64_t));
    for (size_t i = 0; i < iterations; ++i)
        MPI_Allreduce(side->source, side->sink, count, MPI_UINT64_T, MPI_BXOR, MPI_COMM_WORLD);
    require(side->sink[side->size - 1] == (mark_of(0) ^ mark_of(1)));
    return iterations;
}

// Rank 0 flushes each operation, while rank 1 waits inside MPI.
static size_t one_sided(const struct Side* side, size_t iterations, bool is_put) {
    const int size = (int)side->size;
    if (side->rank == 0) {
        MPI_Win_lock(MPI_LOCK_SHARED, 1, 0, side->window);
        for (size_t i = 0; i < iterations; ++i) {
            if (is_put) {
                MPI_Put(side->source, size, MPI_BYTE, 1, 0, size, MPI_BYTE, side->window);
            } else {
                MPI_Get(side->sink, size, MPI_BYTE, 1, 0, size, MPI_BYTE, side->window);
            }
            MPI_Win_flush(1, side->window);
        }
        MPI_Win_unlock(1, side->window);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    if (side->rank == (is_put ? 1 : 0)) require_peers_mark(side, side->size);
    return iterations;
}

static size_t put(const struct Side* side, size_t iterations) { return one_sided(side, iterations, true); }
static size_t get(const struct Side* side, size_t iterations) { return one_sided(side, iterations, false); }

const struct Kind kKinds[] = {
    {"latency", latency, kNoWindow, {8, 256, 1024, 4096, 16384, 65536, 1 << 20}},
    {"stream", stream, kNoWindow, {8, 256, 1024, 4096, 16384, 65536, 1 << 20}},
    {"relay", relay, kNoWindow, {1024, 4096, 65536, 1 << 20}},
    {"halo", halo, kNoWindow, {256, 4096, 65536, 1 << 20}},
    {"unexpected", unexpected_in_order, kNoWindow, {kWindow}},
    {"reversed", unexpected_reversed, kNoWindow, {kWindow}},
    {"allreduce", allreduce, kNoWindow, {8, 4096, 1 << 20}},
    {"put", put, kWindowOnSink, {8, 65536}},
    {"get", get, kWindowOnSource, {8, 65536}},
    {NULL, NULL, kNoWindow, {0}},
};
