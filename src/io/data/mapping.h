// A file in memory.
#pragma once

#include "base/util.h"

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
