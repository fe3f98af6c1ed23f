// Bytes in memory: a buffer that grows, and a mapped file.
#pragma once

#include "base/util.h"

// All zeros is an empty one.
typedef struct {
    char *data;
    size_t size, room;
} Bytes;

// Makes room for `more` bytes, and returns where they go. The size stays as it is.
char *bytes_reserve(Bytes *bytes, size_t more);
void bytes_append(Bytes *bytes, const void *data, size_t size);
void bytes_drop(Bytes *bytes, size_t count); // from the start
void bytes_free(Bytes *bytes);

bool bytes_start_with(const void *data, size_t size, const char *prefix);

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
