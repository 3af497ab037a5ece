// The program that bench/mpi runs on two ranks. It takes the options, and gives the answers, that
// bench/driver/sampling.py expects of ibx_bench. Between cases both ranks sleep, so that several jobs can
// take turns on two CPUs.

#include <fcntl.h>
#include <sched.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "cases.h"

// What the ranks share beside MPI.
struct Board {
    sem_t posted;
    char request[64]; // "^KIND/SIZE/", or empty for the end
    _Alignas(256) atomic_ulong ping;
    _Alignas(256) atomic_ulong pong;
};

static void check(bool succeeded, const char* what) {
    if (succeeded) return;
    perror(what);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static struct Board* open_board(int rank) {
    char name[32];
    snprintf(name, sizeof name, "/ibx-bench-mpi-%d", (int)getpid());
    MPI_Bcast(name, sizeof name, MPI_CHAR, 0, MPI_COMM_WORLD);
    const int file = shm_open(name, O_RDWR | O_CREAT, 0600);
    check(file >= 0 && ftruncate(file, sizeof(struct Board)) == 0, name);
    struct Board* board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    check(board != MAP_FAILED, name);
    close(file);
    if (rank == 0) sem_init(&board->posted, 1, 0);
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) shm_unlink(name);
    return board;
}

// The seconds that a cache line takes from one CPU to the other, which show whether the host has moved them.
static double distance(struct Board* board, int rank) {
    enum { kBatches = 5, kTrips = 100 };
    atomic_ulong* own = rank == 0 ? &board->ping : &board->pong;
    const atomic_ulong* others = rank == 0 ? &board->pong : &board->ping;
    double least = 1;
    for (int batch = 0; batch < kBatches; ++batch) {
        const double start = MPI_Wtime();
        for (unsigned long count = *own + 1, end = count + kTrips; count < end; ++count) {
            if (rank == 0) atomic_store_explicit(own, count, memory_order_release);
            for (unsigned spins = 1; *others < count; ++spins) {
                if (spins % (1U << 16) == 0) sched_yield();
            }
            if (rank == 1) atomic_store_explicit(own, count, memory_order_release);
        }
        const double each = (MPI_Wtime() - start) / (2 * kTrips);
        if (each < least) least = each;
    }
    return least;
}

// Runs more and more iterations until they take `seconds`, and gives the time of one step of the last run.
static double time_steps(const struct Kind* kind, const struct Side* side, double seconds) {
    for (size_t iterations = 2;;) {
        memset(side->source, mark_of(side->rank), kLargestSize);
        memset(side->sink, 0, kLargestSize);
        MPI_Barrier(MPI_COMM_WORLD);
        const double start = MPI_Wtime();
        const size_t steps = kind->run(side, iterations);
        double elapsed = MPI_Wtime() - start;
        MPI_Allreduce(MPI_IN_PLACE, &elapsed, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
        if (elapsed >= seconds && iterations > 2) return elapsed / (double)steps;
        const double factor = 1.3 * seconds / elapsed;
        iterations = (size_t)((double)iterations * (factor > 10 ? 10 : factor < 1.5 ? 1.5 : factor));
    }
}

static void measure(const struct Kind* kind, struct Side* side, struct Board* board, double seconds) {
    if (kind->window != kNoWindow) {
        void* memory = kind->window == kWindowOnSink ? side->sink : side->source;
        MPI_Win_create(memory, (MPI_Aint)side->size, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &side->window);
    }
    const double before = distance(board, side->rank);
    const double step = time_steps(kind, side, seconds);
    const double after = distance(board, side->rank);
    if (kind->window != kNoWindow) MPI_Win_free(&side->window);
    if (side->rank != 0) return;

    char version[MPI_MAX_LIBRARY_VERSION_STRING];
    int length = 0;
    MPI_Get_library_version(version, &length);
    const char* number = version + strcspn(version, "0123456789");
    printf(
        "{\"context\": {\"library\": \"%.*s\"}, \"benchmarks\": [{\"us\": %g, \"distance_before\": %g, "
        "\"distance_after\": %g}]}\n",
        (int)strspn(number, "0123456789."), number, step * 1e6, before, after);
    fflush(stdout);
}

// Null if the request names none.
static const struct Kind* find_case(const char* request, size_t* size) {
    for (const struct Kind* kind = kKinds; kind->name; ++kind) {
        for (const size_t* each = kind->sizes; *each != 0; ++each) {
            char own[64];
            snprintf(own, sizeof own, "^%s/%zu/\n", kind->name, *each);
            *size = *each;
            if (strcmp(own, request) == 0) return kind;
        }
    }
    return NULL;
}

static void list_cases(void) {
    for (const struct Kind* kind = kKinds; kind->name; ++kind) {
        for (const size_t* size = kind->sizes; *size != 0; ++size) printf("%s/%zu\n", kind->name, *size);
    }
}

static void serve(int rank, double seconds) {
    struct Board* board = open_board(rank);
    struct Side side = {.rank = rank,
                        .peer = 1 - rank,
                        .source = aligned_alloc(4096, kLargestSize),
                        .sink = aligned_alloc(4096, kLargestSize)};
    check(side.source && side.sink, "allocating the buffers");
    while (true) {
        if (rank == 0) {
            if (!fgets(board->request, sizeof board->request, stdin)) board->request[0] = 0;
            sem_post(&board->posted);
        } else {
            while (sem_wait(&board->posted) != 0) {
            }
        }
        const struct Kind* kind = find_case(board->request, &side.size);
        if (!kind) break;
        measure(kind, &side, board, seconds);
    }
    free(side.source);
    free(side.sink);
}

int main(int argc, char** argv) {
    MPI_Init(&argc, &argv);
    int rank = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    int ranks = 0;
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (ranks != 2) {
        fputs("this needs two ranks; start it with the launcher of the MPI that built it\n", stderr);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
    static const char kTimeOption[] = "--benchmark_min_time=";
    double seconds = 0.01;
    bool serves = false;
    for (int i = 1; i < argc; ++i) {
        if (strncmp(argv[i], kTimeOption, strlen(kTimeOption)) == 0)
            seconds = strtod(argv[i] + strlen(kTimeOption), NULL);
        serves |= strcmp(argv[i], "--serve") == 0;
    }
    if (serves) {
        serve(rank, seconds);
    } else if (rank == 0) {
        list_cases();
    }
    MPI_Finalize();
    return 0;
}
