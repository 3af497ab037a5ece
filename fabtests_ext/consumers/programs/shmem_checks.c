// Puts, gets, atomics and locks between OpenSHMEM PEs, with the data checked.
#include <shmem.h>
#include <stdio.h>

enum { kLongest = 1 << 15, kRepeats = 8 };

static int me, pes, left, right;

static void expect_equal(const char* what, long actual, long expected) {
    if (actual == expected) return;
    fprintf(stderr, "PE %d: %s: got %ld, expected %ld\n", me, what, actual, expected);
    shmem_global_exit(1);
}

static long value(int pe, int count, int index) { return ((long)pe << 48) + ((long)count << 24) + index; }

// The target waits on its memory alone, so the provider must progress without being called.
static void check_put_and_get(long* heap, int count) {
    static long out[kLongest], back[kLongest], arrived;
    for (int i = 0; i < count; i++) out[i] = value(me, count, i);
    shmem_long_put(heap, out, count, right);
    shmem_fence();
    shmem_long_atomic_set(&arrived, count, right);
    shmem_long_wait_until(&arrived, SHMEM_CMP_EQ, count);
    for (int i = 0; i < count; i++) expect_equal("put value", heap[i], value(left, count, i));

    shmem_long_get(back, heap, count, right);
    for (int i = 0; i < count; i++) expect_equal("got value", back[i], out[i]);
    shmem_barrier_all();
}

static void check_tickets(void) {
    static long counter, sum;
    for (int i = 0; i < kRepeats; i++)
        shmem_long_atomic_add(&sum, shmem_long_atomic_fetch_inc(&counter, 0), 0);
    shmem_barrier_all();
    const long tickets = (long)pes * kRepeats;
    expect_equal("sum of tickets", shmem_long_g(&sum, 0), tickets * (tickets - 1) / 2);
}

static void check_lock(void) {
    static long lock, counter;
    for (int i = 0; i < kRepeats; i++) {
        shmem_set_lock(&lock);
        shmem_long_p(&counter, shmem_long_g(&counter, 0) + 1, 0);
        shmem_clear_lock(&lock);
    }
    shmem_barrier_all();
    expect_equal("count under a lock", shmem_long_g(&counter, 0), (long)pes * kRepeats);
}

int main(void) {
    shmem_init();
    me = shmem_my_pe();
    pes = shmem_n_pes();
    left = (me + pes - 1) % pes;
    right = (me + 1) % pes;

    long* heap = shmem_malloc(kLongest * sizeof(long));
    for (int count = 1; count <= kLongest; count *= 8) check_put_and_get(heap, count);
    check_tickets();
    check_lock();
    shmem_free(heap);

    if (me == 0) printf("shmem passed on %d ranks\n", pes);
    shmem_finalize();
    return 0;
}
