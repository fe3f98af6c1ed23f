// A growable byte buffer.
#pragma once

#include "base/util.h"

// A zeroed struct is an empty buffer. Setting `size` to 0 empties the buffer but keeps its memory.
typedef struct {
    char *data;
    size_t size, capacity;
} Bytes;

// Reserves `more` bytes past the end, and returns their address. The size does not change.
char *bytes_reserve(Bytes *bytes, size_t more);
char *bytes_extend(Bytes *bytes, size_t more); // like bytes_reserve(), but increases the size
void bytes_append(Bytes *bytes, const void *data, size_t size);
void bytes_drop(Bytes *bytes, size_t count); // removes the first `count` bytes
void bytes_free(Bytes *bytes);

bool bytes_start_with(const void *data, size_t size, const char *prefix);
