#include "io/data/mapping.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
#include <xxhash.h>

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

uint64_t mapping_scan(Mapping mapping, DataContext *context, const char *path,
                      BlockCallback callback) {
    enum { SCAN_BLOCK = 4 << 20 };
    XXH3_state_t *state = allocated(XXH3_createState());
    XXH3_64bits_reset(state);
    for (int64_t at = 0; at < mapping.size; at += SCAN_BLOCK) {
        const int64_t size = min_i64(SCAN_BLOCK, mapping.size - at);
        XXH3_64bits_update(state, mapping.bytes + at, (size_t)size);
        if (callback.on_block)
            callback.on_block(callback.argument, mapping.bytes + at, size);
        mapping_release((Mapping){mapping.bytes + at, size});
        data_report_progress(context, "reading", path, at, mapping.size);
    }
    const uint64_t hash = XXH3_64bits_digest(state);
    XXH3_freeState(state);
    return hash;
}
