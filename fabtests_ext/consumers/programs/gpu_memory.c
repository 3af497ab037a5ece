#include "gpu_memory.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "mpi_checks.h"

// The driver's pointers are 64-bit integers, which are passed as C's pointers are.
#define CUDA(name, parameters, ...) check(#name, ((int(*) parameters)find(#name))(__VA_ARGS__))

enum { kAttachGlobal = 1 };

static void* find(const char* name) {
    static void* driver;
    if (!driver) driver = dlopen("libcuda.so.1", RTLD_NOW);
    void* function = driver ? dlsym(driver, name) : NULL;
    if (function) return function;
    fprintf(stderr, "the GPU suites need the CUDA driver: %s\n", dlerror());
    exit(1);
}

static void check(const char* name, int result) {
    if (result == 0) return;
    const char* text = NULL;
    ((int (*)(int, const char**))find("cuGetErrorString"))(result, &text);
    fprintf(stderr, "%s: %s (CUDA error %d)\n", name, text ? text : "unknown error", result);
    exit(1);
}

void open_gpu(void) {
    const char* local_rank = getenv("OMPI_COMM_WORLD_LOCAL_RANK");
    int count = 1, device = 0;
    void* context = NULL;
    CUDA(cuInit, (unsigned), 0);
    CUDA(cuDeviceGetCount, (int*), &count);
    CUDA(cuDeviceGet, (int*, int), &device, local_rank ? (int)strtol(local_rank, NULL, 10) % count : 0);
    CUDA(cuDevicePrimaryCtxRetain, (void**, int), &context, device);
    CUDA(cuCtxSetCurrent, (void*), context);
}

char* allocate_in(Place place, size_t bytes) {
    char* zeros = allocate(bytes);
    if (place == kHost) return zeros;
    char* buffer = NULL;
    if (place == kManaged) {
        CUDA(cuMemAllocManaged, (char**, size_t, unsigned), &buffer, bytes + 1, kAttachGlobal);
    } else {
        CUDA(cuMemAlloc_v2, (char**, size_t), &buffer, bytes + 1);
    }
    copy_bytes(buffer, zeros, bytes + 1);
    free(zeros);
    return buffer;
}

void free_in(Place place, char* buffer) {
    if (place == kHost) {
        free(buffer);
    } else {
        CUDA(cuMemFree_v2, (void*), buffer);
    }
}

// Only the default stream is awaited. Awaiting the context would hide a request that has completed too early.
void copy_bytes(void* to, const void* from, size_t bytes) {
    CUDA(cuMemcpy, (void*, const void*, size_t), to, from, bytes);
    CUDA(cuStreamSynchronize, (void*), NULL);
}

void write_pattern_anywhere(char* buffer, size_t bytes, int seed) {
    void* pattern = new_pattern(bytes, seed);
    copy_bytes(buffer, pattern, bytes);
    free(pattern);
}

void expect_pattern_anywhere(const char* what, const char* buffer, size_t bytes, int seed) {
    void* seen = allocate(bytes);
    copy_bytes(seen, buffer, bytes);
    expect_pattern(what, seen, bytes, seed);
    free(seen);
}
