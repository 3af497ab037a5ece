// shmem_rounds STOP_FILE: puts and atomics around a ring, each of which must take effect exactly once.
#include "rounds.h"

#include <shmem.h>
#include <string.h>

enum { kSmallPuts = 8, kAtomics = 4, kWords = kSmallPuts + kLargeWords };

static int me, pes, left, right;
static long tickets, sum;

static void expect_equal(const char* what, long actual, long expected) {
    if (actual == expected) return;
    fprintf(stderr, "PE %d: %s: got %ld, expected %ld\n", me, what, actual, expected);
    shmem_global_exit(1);
}

static void put_and_add(int64_t* sink, long round) {
    static int64_t out[kWords];
    write_words(out, kWords, me, round);
    for (int i = 0; i < kSmallPuts; i++) shmem_int64_p(sink + i, out[i], right);
    shmem_int64_put_nbi(sink + kSmallPuts, out + kSmallPuts, kLargeWords, right);
    for (int i = 0; i < kAtomics; i++) {
        shmem_long_atomic_add(&sum, 1, right);
        expect_equal("ticket", shmem_long_atomic_fetch_inc(&tickets, right), round * kAtomics + i);
    }
}

// Rounds take turns with the sinks, so that one always lies blank and shows a put that comes again.
static void check_and_blank(int64_t* sink, const int64_t* idle_sink, long round) {
    static int64_t blank[kWords];
    expect_equal("sum", sum, (round + 1) * kAtomics);
    expect_equal("intact words", intact_words(sink, kWords, left, round), kWords);
    expect_equal("the last round's sink is blank", memcmp(idle_sink, blank, sizeof blank) == 0, true);
    memset(sink, 0, sizeof blank);
}

int main(int argc, char** argv) {
    shmem_init();
    me = shmem_my_pe();
    pes = shmem_n_pes();
    expect_equal("arguments", argc - 1, 1);
    left = (me + pes - 1) % pes;
    right = (me + 1) % pes;
    int64_t* sinks[] = {shmem_calloc(kWords, sizeof(int64_t)), shmem_calloc(kWords, sizeof(int64_t))};

    static int stop_wanted;
    bool stop = false;
    for (long round = 0; !stop; round++) {
        put_and_add(sinks[round % 2], round);
        if (me == 0 && exists(argv[1])) {
            for (int pe = 0; pe < pes; pe++) shmem_int_p(&stop_wanted, 1, pe);
        }
        shmem_barrier_all();
        check_and_blank(sinks[round % 2], sinks[(round + 1) % 2], round);
        stop = stop_wanted;
        shmem_barrier_all();
        if (me == 0) report_round(round);
    }
    shmem_finalize();
    if (me == 0) printf("rounds passed on %d ranks\n", pes);
    return 0;
}
