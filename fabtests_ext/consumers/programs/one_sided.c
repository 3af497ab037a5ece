#include <stdlib.h>

#include "mpi_checks.h"

enum { kSlots = 600 };

// MPI_Win_create on private memory: windows from MPI_Win_allocate bypass the network within a host.
typedef struct {
    MPI_Win handle;
    void* memory;
} Window;

static Window open_window(size_t bytes, int unit) {
    Window window = {.memory = allocate(bytes)};
    MPI_Info hints;
    MPI_Info_create(&hints);
    // Without both hints MPICH emulates atomics with messages.
    MPI_Info_set(hints, "disable_shm_accumulate", "true");
    MPI_Info_set(hints, "accumulate_ops", "same_op");
    MPI_Win_create(window.memory, (MPI_Aint)bytes, unit, hints, MPI_COMM_WORLD, &window.handle);
    MPI_Info_free(&hints);
    return window;
}

static void close_window(Window window) {
    MPI_Win_free(&window.handle);
    free(window.memory);
}

// Waits until every rank has finished with the window, then reads rank 0's first slot.
static long final_count(Window window) {
    long count = -1;
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window.handle);
    MPI_Get(&count, 1, MPI_LONG, 0, 0, 1, MPI_LONG, window.handle);
    MPI_Win_unlock(0, window.handle);
    return count;
}

static void check_put_and_get_between_fences(const Job* job) {
    const int offset = 3;
    Window window = open_window(offset + job->largest, 1);
    for (int length = 1; length <= job->largest; length = next_length(length)) {
        void* out = new_pattern(length, job->rank + length);
        void* back = allocate(length);
        MPI_Win_fence(0, window.handle);
        MPI_Put(out, length, MPI_BYTE, job->right, offset, length, MPI_BYTE, window.handle);
        MPI_Win_fence(0, window.handle);
        expect_pattern("put bytes", (char*)window.memory + offset, length, job->left + length);
        MPI_Get(back, length, MPI_BYTE, job->right, offset, length, MPI_BYTE, window.handle);
        MPI_Win_fence(MPI_MODE_NOSUCCEED, window.handle);
        expect_pattern("got bytes", back, length, job->rank + length);
        free(out);
        free(back);
    }
    close_window(window);
}

static MPI_Group group_of(int rank) {
    MPI_Group world, group;
    MPI_Comm_group(MPI_COMM_WORLD, &world);
    MPI_Group_incl(world, 1, &rank, &group);
    MPI_Group_free(&world);
    return group;
}

static void check_strided_put_between_neighbours(const Job* job) {
    enum { kValues = 32 };
    Window window = open_window(2 * kValues * sizeof(long), sizeof(long));
    long out[kValues];
    for (int i = 0; i < kValues; i++) out[i] = job->rank + i;
    MPI_Datatype every_other;
    MPI_Type_vector(kValues, 1, 2, MPI_LONG, &every_other);
    MPI_Type_commit(&every_other);
    MPI_Group origin = group_of(job->left), target = group_of(job->right);

    MPI_Win_post(origin, 0, window.handle);
    MPI_Win_start(target, 0, window.handle);
    MPI_Put(out, kValues, MPI_LONG, job->right, 0, 1, every_other, window.handle);
    MPI_Win_complete(window.handle);
    MPI_Win_wait(window.handle);

    const long* slots = window.memory;
    for (int i = 0; i < 2 * kValues; i++)
        expect_equal("strided put", slots[i], i % 2 ? 0 : job->left + i / 2);
    MPI_Group_free(&origin);
    MPI_Group_free(&target);
    MPI_Type_free(&every_other);
    close_window(window);
}

// A read, then a write, loses counts unless the lock excludes and the unlock makes the write visible.
static void check_exclusive_lock(const Job* job) {
    Window window = open_window(sizeof(long), sizeof(long));
    for (int i = 0; i < job->repeats; i++) {
        long count;
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window.handle);
        MPI_Get(&count, 1, MPI_LONG, 0, 0, 1, MPI_LONG, window.handle);
        MPI_Win_flush(0, window.handle);
        count++;
        MPI_Put(&count, 1, MPI_LONG, 0, 0, 1, MPI_LONG, window.handle);
        MPI_Win_unlock(0, window.handle);
    }
    expect_equal("count under a lock", final_count(window), (long)job->size * job->repeats);
    close_window(window);
}

static long draw_by_addition(Window window) {
    const long one = 1;
    long ticket;
    MPI_Fetch_and_op(&one, &ticket, MPI_LONG, 0, 0, MPI_SUM, window.handle);
    MPI_Win_flush(0, window.handle);
    return ticket;
}

static long draw_by_swap(Window window) {
    for (long guess = 0, seen;; guess = seen) {
        const long next = guess + 1;
        MPI_Compare_and_swap(&next, &guess, &seen, MPI_LONG, 0, 0, window.handle);
        MPI_Win_flush(0, window.handle);
        if (seen == guess) return seen;
    }
}

// The others draw from rank 0's counter; every ticket must be handed out once. Rank 0 draws none, because
// Open MPI 4.1 crashes when a rank swaps in its own window.
static void check_tickets(const Job* job, long (*draw)(Window)) {
    Window window = open_window(sizeof(long), sizeof(long));
    long sum = 0;
    MPI_Win_lock_all(0, window.handle);
    for (int i = 0; job->rank != 0 && i < job->repeats; i++) sum += draw(window);
    MPI_Win_unlock_all(window.handle);

    const long tickets = (long)(job->size - 1) * job->repeats;
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
    expect_equal("sum of tickets", sum, tickets * (tickets - 1) / 2);
    expect_equal("tickets drawn", final_count(window), tickets);
    close_window(window);
}

static void check_accumulate(const Job* job) {
    Window window = open_window(kSlots * sizeof(double), sizeof(double));
    double halves[kSlots], sums[kSlots];
    for (int i = 0; i < kSlots; i++) halves[i] = i / 2.0;

    MPI_Win_fence(0, window.handle);
    for (int peer = 0; peer < job->size; peer++) {
        MPI_Accumulate(halves, kSlots, MPI_DOUBLE, peer, 0, kSlots, MPI_DOUBLE, MPI_SUM, window.handle);
    }
    MPI_Win_fence(0, window.handle);
    MPI_Get_accumulate(halves, kSlots, MPI_DOUBLE, sums, kSlots, MPI_DOUBLE, job->right, 0, kSlots,
                       MPI_DOUBLE, MPI_REPLACE, window.handle);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window.handle);

    const double* slots = window.memory;
    for (int i = 0; i < kSlots; i++) {
        expect_equal("accumulated value", (long)(2 * sums[i]), (long)i * job->size);
        expect_equal("replaced value", (long)(2 * slots[i]), i);
    }
    close_window(window);
}

void check_one_sided(const Job* job) {
    check_put_and_get_between_fences(job);
    check_strided_put_between_neighbours(job);
    check_exclusive_lock(job);
    check_tickets(job, draw_by_addition);
    check_tickets(job, draw_by_swap);
    check_accumulate(job);
}
