// Memory-mapped files.
#pragma once

#include "io/data/context.h"

// A zeroed struct maps nothing.
typedef struct {
    unsigned char *bytes;
    int64_t size;
} Mapping;

// Maps a whole file read-only.
bool mapping_open(Mapping *mapping, const char *path, Error *error);
void mapping_close(Mapping *mapping);

// Drops a mapped file's pages from this process's resident memory until they are read again.
void mapping_release(Mapping mapping);

// An optional callback for each block of a file. Every block but the last is a multiple of 8 bytes.
typedef struct {
    void (*on_block)(void *argument, const unsigned char *block, int64_t size);
    void *argument;
} BlockCallback;

// Reads a whole mapped file without leaving it resident, and returns its XXH3 hash.
uint64_t mapping_scan(Mapping mapping, DataContext *context, const char *path,
                      BlockCallback callback);
