// Threads that put, get and add through OpenSHMEM contexts of their own, with the data checked.
#include <pthread.h>
#include <shmem.h>
#include <stdio.h>

enum { kThreads = 3, kRepeats = 50 };

static long slots[kThreads], sum;

static void expect_equal(const char* what, long actual, long expected) {
    if (actual == expected) return;
    fprintf(stderr, "PE %d: %s: got %ld, expected %ld\n", shmem_my_pe(), what, actual, expected);
    shmem_global_exit(1);
}

static void* use_a_context(void* slot) {
    const int right = (shmem_my_pe() + 1) % shmem_n_pes();
    shmem_ctx_t context;
    expect_equal("shmem_ctx_create", shmem_ctx_create(SHMEM_CTX_SERIALIZED, &context), 0);
    for (long turn = 1; turn <= kRepeats; turn++) {
        shmem_ctx_long_p(context, slot, turn, right);
        shmem_ctx_long_atomic_add(context, &sum, 1, right);
        shmem_ctx_quiet(context);
        expect_equal("got value", shmem_ctx_long_g(context, slot, right), turn);
    }
    shmem_ctx_destroy(context);
    return NULL;
}

int main(void) {
    int level;
    shmem_init_thread(SHMEM_THREAD_MULTIPLE, &level);
    expect_equal("thread level", level, SHMEM_THREAD_MULTIPLE);
    pthread_t threads[kThreads];
    for (int i = 0; i < kThreads; i++)
        expect_equal("pthread_create", pthread_create(&threads[i], NULL, use_a_context, &slots[i]), 0);
    for (int i = 0; i < kThreads; i++) pthread_join(threads[i], NULL);
    shmem_barrier_all();
    expect_equal("sum", sum, (long)kThreads * kRepeats);
    if (shmem_my_pe() == 0) printf("contexts passed on %d ranks\n", shmem_n_pes());
    shmem_finalize();
    return 0;
}
