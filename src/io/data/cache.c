#include "io/data/cache.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/bucket.h"
#include "io/data/cache_upkeep.h"
#include "io/data/lock.h"
#include "io/data/mapping.h"
#include "io/data/permissions.h"

enum { LARGE = 4 << 20, HEX_DIGITS = 16 };

char *cache_folder(const DataContext *data_context) {
    const char *given = data_context->recipe->data.cache, *caches = getenv("XDG_CACHE_HOME");
    char *name = given               ? string_copy(given)
                 : caches && *caches ? string_format("%s/moxie/data", caches)
                 : getenv("HOME")    ? string_copy("~/.cache/moxie/data")
                                     : string_copy(".cache/moxie/data");
    char *folder = path_absolute(name);
    free(name);
    return folder;
}

char *cache_path(const DataContext *data_context, uint64_t key, const char *extension) {
    char *folder = cache_folder(data_context),
         *path = string_format("%s/%016llx%s", folder, (unsigned long long)key, extension);
    free(folder);
    return path;
}

// Whatever goes wrong here, folder_create() meets again and reports.
static void create_privately(char *folder) {
    for (char *slash = strchr(folder + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        mkdir(folder, PRIVATE_FOLDER);
        *slash = '/';
    }
    mkdir(folder, PRIVATE_FOLDER);
}

bool cache_is_shared(const char *folder) {
    struct stat s;
    return stat(folder, &s) == 0 && s.st_mode & S_ISGID && s.st_mode & S_IWGRP;
}

bool cache_create(const DataContext *data_context, Error *error) {
    char *folder = cache_folder(data_context);
    if (!path_is_on_bucket(folder))
        create_privately(folder);
    const bool ok = folder_create(folder, error) &&
                    (access(folder, W_OK) == 0 ||
                     fail_input(error, "cannot write in %s: %s", folder, strerror(errno)));
    free(folder);
    return ok || fail_within(error, "data.cache");
}

// Returns the files' total size.
static int64_t stamp_files(const Measurement *m, uint64_t *stamp) {
    int64_t total = 0;
    *stamp = XXH3_64bits_withSeed(m->name, strlen(m->name), m->variant);
    for (size_t i = 0; i < m->files.count; i++) {
        struct stat s;
        if (stat(m->files.items[i], &s) != 0)
            return 0;
        if (path_is_on_bucket(m->files.items[i])) { // where each mount makes these up anew
            s.st_ino = 0;
            s.st_ctim = s.st_mtim;
        }
        const int64_t facts[] = {(int64_t)s.st_ino, s.st_size,        s.st_mtim.tv_sec,
                                 s.st_mtim.tv_nsec, s.st_ctim.tv_sec, s.st_ctim.tv_nsec};
        *stamp = XXH3_64bits_withSeed(facts, sizeof facts, *stamp);
        *stamp = XXH3_64bits_withSeed(m->files.items[i], strlen(m->files.items[i]), *stamp);
        total += s.st_size;
    }
    return total;
}

static bool recall(const char *path, uint64_t *value) {
    char *text = file_read(path, HEX_DIGITS, &(int64_t){0}, &(Error){0}), *end = text;
    if (text)
        *value = strtoull(text, &end, 16);
    const bool found = text && end == text + HEX_DIGITS;
    free(text);
    return found;
}

static bool is_kept(void *path) {
    return recall(path, &(uint64_t){0});
}

static bool measure_and_keep(DataContext *data_context, const Measurement *m, char *path,
                             uint64_t *value, Error *error) {
    char *lock_path = string_format("%s.lock", path), text[HEX_DIGITS + 1];
    Lock lock;
    Error unused; // a cache that cannot be written only costs time
    const bool locked = cache_create(data_context, &unused) &&
                        lock_take(&lock, data_context, lock_path,
                                  (LockedWork){m->files.items[0], is_kept, path}, &unused);
    const bool known = recall(path, value),
               ok = known || m->measure(data_context, m->context, value, error);
    if (locked && ok && !known) {
        snprintf(text, sizeof text, "%016llx", (unsigned long long)*value);
        if (prepare_mode(path, PRIVATE_FILE, &unused))
            file_replace(path, text, &unused);
    }
    if (locked)
        lock_release(&lock, ok ? NULL : error);
    free(lock_path);
    return ok;
}

bool cache_measure(DataContext *data_context, const Measurement *m, uint64_t *value, Error *error) {
    uint64_t stamp;
    if (stamp_files(m, &stamp) < LARGE)
        return m->measure(data_context, m->context, value, error);
    char *path = cache_path(data_context, stamp, m->name);
    const bool ok = recall(path, value) || measure_and_keep(data_context, m, path, value, error);
    cache_mark_used(path);
    free(path);
    return ok;
}

uint64_t mapping_scan(Mapping mapping, DataContext *data_context, const char *path,
                      Visitor visitor) {
    XXH3_state_t *state = XXH3_createState();
    REQUIRE(state);
    XXH3_64bits_reset(state);
    for (int64_t at = 0; at < mapping.size; at += LARGE) {
        const int64_t size = min_i64(LARGE, mapping.size - at);
        XXH3_64bits_update(state, mapping.bytes + at, (size_t)size);
        if (visitor.visit)
            visitor.visit(visitor.context, mapping.bytes + at, size);
        mapping_release((Mapping){mapping.bytes + at, size});
        data_report_progress(data_context, "reading", path, at, mapping.size);
    }
    const uint64_t hash = XXH3_64bits_digest(state);
    XXH3_freeState(state);
    return hash;
}

static bool hash_files(DataContext *data_context, const void *context, uint64_t *hash,
                       Error *error) {
    const StringList *files = context;
    *hash = 0;
    for (size_t i = 0; i < files->count; i++) {
        Mapping content;
        if (!mapping_open(&content, files->items[i], error))
            return false;
        const uint64_t own = mapping_scan(content, data_context, files->items[i], (Visitor){0});
        *hash = XXH3_64bits_withSeed(&own, sizeof own, *hash);
        mapping_close(&content);
    }
    return true;
}

bool cache_hash_files(DataContext *data_context, StringList files, uint64_t *hash, Error *error) {
    return cache_measure(data_context, &(Measurement){".hash", files, hash_files, &files}, hash,
                         error);
}

Mapping cache_scratch(const DataContext *data_context, int64_t size) {
    char *path = cache_path(data_context, 0, ".XXXXXX");
    const int fd =
        size >= LARGE && !path_is_on_bucket(path) && cache_create(data_context, &(Error){0})
            ? mkstemp(path)
            : -1;
    void *bytes = MAP_FAILED;
    if (fd >= 0) {
        unlink(path);
        if (posix_fallocate(fd, 0, size) == 0)
            bytes = mmap(NULL, (size_t)size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
        close(fd);
    }
    if (bytes == MAP_FAILED)
        bytes =
            mmap(NULL, (size_t)size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(bytes != MAP_FAILED);
    free(path);
    return (Mapping){bytes, size};
}
