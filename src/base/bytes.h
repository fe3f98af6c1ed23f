// A buffer that grows.
#pragma once

#include "base/util.h"

// All zeros is an empty one. Setting `size` to 0 keeps the memory for the next use.
typedef struct {
    char *data;
    size_t size, capacity;
} Bytes;

// Makes room for `more` bytes, and returns where they go. The size stays as it is.
char *bytes_reserve(Bytes *bytes, size_t more);
char *bytes_extend(Bytes *bytes, size_t more); // the same, but the size takes them in
void bytes_append(Bytes *bytes, const void *data, size_t size);
void bytes_drop(Bytes *bytes, size_t count); // from the start
void bytes_free(Bytes *bytes);

bool bytes_start_with(const void *data, size_t size, const char *prefix);
