#include "base/bytes.h"

#include <stdlib.h>
#include <string.h>

char *bytes_reserve(Bytes *bytes, size_t more) {
    if (!bytes->data || bytes->capacity - bytes->size < more) {
        bytes->capacity = 2 * bytes->size + more;
        bytes->data = reallocate(bytes->data, bytes->capacity, 1);
    }
    return bytes->data + bytes->size;
}

char *bytes_extend(Bytes *bytes, size_t more) {
    char *place = bytes_reserve(bytes, more);
    bytes->size += more;
    return place;
}

void bytes_append(Bytes *bytes, const void *data, size_t size) {
    if (size)
        memcpy(bytes_reserve(bytes, size), data, size);
    bytes->size += size;
}

void bytes_drop(Bytes *bytes, size_t count) {
    bytes->size -= count;
    if (count)
        memmove(bytes->data, bytes->data + count, bytes->size);
}

void bytes_free(Bytes *bytes) {
    free(bytes->data);
    *bytes = (Bytes){0};
}

bool bytes_start_with(const void *data, size_t size, const char *prefix) {
    return size && size >= strlen(prefix) && memcmp(data, prefix, strlen(prefix)) == 0;
}
