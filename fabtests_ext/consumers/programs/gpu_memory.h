// Buffers on the host or on a GPU, through the CUDA driver, which is loaded at run time.
#pragma once

#include <stddef.h>

typedef enum { kHost, kDevice, kManaged } Place;

// Gives each rank of a host a GPU in turn. Call it before MPI_Init, which looks at the current context.
void open_gpu(void);

// Zeroed memory.
char* allocate_in(Place place, size_t bytes);
void free_in(Place place, char* buffer);

// Between any two places. The copy has ended when it returns.
void copy_bytes(void* to, const void* from, size_t bytes);

// As write_pattern and expect_pattern, in any place.
void write_pattern_anywhere(char* buffer, size_t bytes, int seed);
void expect_pattern_anywhere(const char* what, const char* buffer, size_t bytes, int seed);
