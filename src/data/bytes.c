#include "data/bytes.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/file.h"

char *bytes_reserve(Bytes *bytes, size_t more) {
    if (!bytes->data || bytes->room - bytes->size < more) {
        bytes->room = 2 * bytes->size + more;
        bytes->data = reallocate(bytes->data, bytes->room, 1);
    }
    return bytes->data + bytes->size;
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

bool mapping_open(Mapping *mapping, const char *path, Error *error) {
    int64_t size;
    const int fd = file_open_input(path, &size, error);
    if (fd < 0)
        return false;
    void *bytes = mmap(NULL, (size_t)size, PROT_READ, MAP_PRIVATE, fd, 0);
    const int cause = errno;
    close(fd);
    if (bytes == MAP_FAILED)
        return fail_input(error, "cannot map %s: %s", path, strerror(cause));
    *mapping = (Mapping){bytes, size};
    return true;
}

void mapping_release(Mapping mapping) {
    if (mapping.bytes)
        madvise(mapping.bytes, (size_t)mapping.size, MADV_DONTNEED);
}

void mapping_close(Mapping *mapping) {
    if (mapping->bytes)
        munmap(mapping->bytes, (size_t)mapping->size);
    *mapping = (Mapping){0};
}
