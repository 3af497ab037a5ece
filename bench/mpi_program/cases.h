// The cases of bench/mpi, each for two ranks.
#pragma once

#include <mpi.h>
#include <stdbool.h>
#include <stddef.h>

enum { kLargestSize = 4 << 20, kMostSizes = 10 };

struct Side {
    int rank;
    int peer;
    size_t size;           // the case's number
    unsigned char* source; // every byte is mark_of(rank) when a run begins
    unsigned char* sink;   // zeros when a run begins
    MPI_Win window;        // on the sink in `put`, and on the source in `get`
};

enum Window { kNoWindow, kWindowOnSink, kWindowOnSource };

struct Kind {
    const char* name;
    // Gives how many messages or steps that was. It ends the job if wrong data arrives.
    size_t (*run)(const struct Side* side, size_t iterations);
    enum Window window;
    size_t sizes[kMostSizes]; // up to the first 0
};

extern const struct Kind kKinds[]; // up to the first with no name

static inline unsigned char mark_of(int rank) { return (unsigned char)(0xa0 + rank); }
