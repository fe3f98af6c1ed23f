// A file in memory.
#pragma once

#include "io/data/context.h"

// All zeros is none.
typedef struct {
    unsigned char *bytes;
    int64_t size;
} Mapping;

// For reading only.
bool mapping_open(Mapping *mapping, const char *path, Error *error);
void mapping_close(Mapping *mapping);

// Of a file: its pages no longer count as this process's memory, until they are read again.
void mapping_release(Mapping mapping);

// It sees a file in blocks, whose size is a multiple of 8 but for the last. `visit` may be NULL.
typedef struct {
    void (*on_block)(void *argument, const unsigned char *block, int64_t size);
    void *argument;
} BlockCallback;

// Reads a mapped file through, leaving none of it resident, and returns its XXH3.
uint64_t mapping_scan(Mapping mapping, DataContext *context, const char *path,
                      BlockCallback callback);
