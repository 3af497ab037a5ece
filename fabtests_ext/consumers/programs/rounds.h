// What the jobs of outages.py share. They go round until a file appears, and say when each round ends.
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

enum { kLargeWords = 1 << 16 }; // 512 KiB, which is long enough to be striped

static inline int64_t word_of(int rank, long round, long index) {
    return ((int64_t)(rank + 1) << 56) + ((int64_t)round << 24) + index;
}

static inline void write_words(int64_t* words, long count, int rank, long round) {
    for (long i = 0; i < count; i++) words[i] = word_of(rank, round, i);
}

static inline long intact_words(const int64_t* words, long count, int rank, long round) {
    long intact = 0;
    while (intact < count && words[intact] == word_of(rank, round, intact)) intact++;
    return intact;
}

static inline void report_round(long round) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    printf("round %ld ended at %ld.%09ld\n", round, (long)now.tv_sec, now.tv_nsec);
    fflush(stdout);
}

static inline bool exists(const char* path) { return access(path, F_OK) == 0; }
