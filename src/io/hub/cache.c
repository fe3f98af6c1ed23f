#include "io/hub/cache.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/entropy.h"
#include "base/file.h"
#include "io/storage/lock.h"

ModelCache cache_at(const char *root, const char *repository) {
    const int length = (int)strcspn(repository, "/");
    char *name = string_format("models--%.*s--%s", length, repository, repository + length + 1);
    const ModelCache cache = {string_format("%s/%s", root, name),
                              string_format("%s/.locks/%s", root, name)};
    free(name);
    return cache;
}

void cache_free(ModelCache *cache) {
    free(cache->folder);
    free(cache->locks);
    *cache = (ModelCache){0};
}

char *cache_snapshot(const ModelCache *cache, const char *commit) {
    return string_format("%s/snapshots/%s", cache->folder, commit);
}

char *cache_blob(const ModelCache *cache, const char *etag) {
    return string_format("%s/blobs/%s", cache->folder, etag);
}

static bool create_parent(const char *path, Error *error) {
    char *parent = path_beside(path, ".");
    const bool ok = path_is_folder(parent) || folder_create(parent, error);
    free(parent);
    return ok || fail_with_context(error, "the hub's cache (see HF_HOME)");
}

bool cache_has_files(const ModelCache *cache, const char *commit) {
    char *snapshot = cache_snapshot(cache, commit);
    StringList names;
    const bool has = folder_list(snapshot, &names, &(Error){0}) && names.count;
    string_list_free(&names);
    free(snapshot);
    return has;
}

char *cache_read_ref(const ModelCache *cache, const char *revision) {
    if (is_commit(revision))
        return string_copy(revision);
    char *path = string_format("%s/refs/%s", cache->folder, revision);
    char *commit = file_read(path, 1 << 10, &(int64_t){0}, &(Error){0});
    free(path);
    if (commit)
        commit[strcspn(commit, "\r\n")] = '\0';
    if (commit && is_commit(commit))
        return commit;
    free(commit);
    return NULL;
}

// Ranks call this concurrently without a lock, so each writes a private file and renames it.
static bool write_ref(const ModelCache *cache, const char *revision, const char *commit,
                      Error *error) {
    char *path = string_format("%s/refs/%s", cache->folder, revision),
         *own = string_format("%s/.ref-%016llx", cache->folder, entropy_bits());
    const bool ok =
        create_parent(path, error) && file_replace(own, commit, error) &&
        (rename(own, path) == 0 || fail_run(error, "cannot write %s: %s", path, strerror(errno)));
    unlink(own);
    free(own);
    free(path);
    return ok;
}

bool cache_add_commit(const ModelCache *cache, const char *revision, const char *commit,
                      Error *error) {
    char *inside = string_format("%s/snapshots/%s/", cache->folder, commit),
         *known = cache_read_ref(cache, revision);
    const bool ok =
        create_parent(inside, error) &&
        ((known && strcmp(known, commit) == 0) || write_ref(cache, revision, commit, error) ||
         cache_has_files(cache, commit)); // a read-only cache is still usable
    free(known);
    free(inside);
    return ok;
}

static char *absence_path(const ModelCache *cache, const char *commit, const char *file) {
    return string_format("%s/.no_exist/%s/%s", cache->folder, commit, file);
}

bool cache_knows_absent(const ModelCache *cache, const char *commit, const char *file) {
    char *path = absence_path(cache, commit, file);
    const bool known = path_is_file(path);
    free(path);
    return known;
}

// The marker file only avoids a later request, so a failure to write it is ignored.
void cache_record_absent(const ModelCache *cache, const char *commit, const char *file) {
    char *path = absence_path(cache, commit, file);
    const int fd =
        create_parent(path, &(Error){0}) ? open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0666) : -1;
    if (fd >= 0)
        close(fd);
    free(path);
}

// Hugging Face's tools lock with flock(), so this does too, and never falls back to the lease files
// that Moxie uses elsewhere. Some versions of Python's filelock delete the lock file when they
// release the lock, so file_lock_try() checks that the path still names the locked file.
static bool try_lock(const char *path, int *lock, Error *error) {
    int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
    if (fd < 0 && errno == EACCES && path_exists(path)) // the file belongs to another user
        fd = open(path, O_RDONLY | O_CLOEXEC | O_NOFOLLOW);
    const LockResult result = fd < 0 ? LOCK_FAILED : file_lock_try(fd, path);
    const bool ok = result != LOCK_FAILED ||
                    fail_input(error, "cannot lock %s: %s; HF_HOME chooses another cache", path,
                               strerror(errno));
    if (result == LOCK_ACQUIRED)
        *lock = fd;
    else if (fd >= 0)
        close(fd);
    return ok;
}

bool cache_try_lock(const ModelCache *cache, const char *etag, int *lock, Error *error) {
    char *path = string_format("%s/%s.lock", cache->locks, etag), *blob = cache_blob(cache, etag);
    *lock = -1;
    const bool ok =
        create_parent(blob, error) && create_parent(path, error) && try_lock(path, lock, error);
    free(blob);
    free(path);
    return ok;
}

int64_t cache_partial_bytes(const ModelCache *cache, const char *etag) {
    char *blobs = cache_blob(cache, ""), *pattern = string_format("%s*.incomplete", etag);
    DIR *folder = opendir(blobs);
    int64_t bytes = 0;
    struct stat status;
    for (const struct dirent *entry; folder && (entry = readdir(folder));) {
        if (fnmatch(pattern, entry->d_name, 0) == 0 &&
            fstatat(dirfd(folder), entry->d_name, &status, 0) == 0)
            bytes += status.st_size;
    }
    if (folder)
        closedir(folder);
    free(pattern);
    free(blobs);
    return bytes;
}

bool cache_link(const ModelCache *cache, const char *etag, const char *path, Error *error) {
    if (path_exists(path))
        return true;
    char *target = string_format("../../blobs/%s", etag), *blob = cache_blob(cache, etag);
    unlink(path); // removes a dangling link, if there is one
    // Where the file system has no links, the snapshot holds the file itself.
    const bool ok =
        symlink(target, path) == 0 || errno == EEXIST ||
        ((errno == EPERM || errno == ENOTSUP || errno == ENOSYS) && rename(blob, path) == 0) ||
        fail_run(error, "cannot write %s: %s", path, strerror(errno));
    free(blob);
    free(target);
    return ok;
}
