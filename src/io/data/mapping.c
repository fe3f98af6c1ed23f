#include "io/data/mapping.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/file.h"

bool mapping_open(Mapping *mapping, const char *path, Error *error) {
    int64_t size;
    const int fd = file_open_input(path, &size, error);
    if (fd < 0)
        return false;
    void *bytes = mmap(NULL, (size_t)size, PROT_READ, MAP_PRIVATE, fd, 0);
    const int cause = errno;
    close(fd);
    if (bytes == MAP_FAILED && cause == ENOMEM)
        return fail_run(error, "cannot map %s: memory ran out (see `ulimit -v`)", path);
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
