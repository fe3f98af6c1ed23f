#include "base/path.h"

#include <dirent.h>
#include <errno.h>
#include <libgen.h>
#include <linux/magic.h>
#include <math.h>
#include <mntent.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "base/host.h"

bool path_exists(const char *path) {
    return access(path, F_OK) == 0;
}

bool path_is_folder(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 && S_ISDIR(status.st_mode);
}

bool path_is_file(const char *path) {
    return path_exists(path) && !path_is_folder(path);
}

char *path_absolute(const char *path) {
    const char *home = getenv("HOME");
    char *current = getcwd(NULL, 0), *absolute;
    if (home && strncmp(path, "~/", 2) == 0)
        absolute = string_format("%s%s", home, path + 1);
    else if (current && path[0] != '/')
        absolute = string_format("%s/%s", current, path);
    else
        absolute = string_copy(path);
    free(current);

    char *resolved = realpath(absolute, NULL);
    if (!resolved)
        return absolute;
    free(absolute);
    return resolved;
}

const char *last_component(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

bool folder_has(const char *folder, const char *name) {
    char *path = string_format("%s/%s", folder, name);
    const bool exists = path_exists(path);
    free(path);
    return exists;
}

char *path_absolute_keep_link(const char *path) {
    char *absolute = path_absolute(path);
    if (!path_is_file(absolute))
        return absolute;
    free(absolute);
    char *beside = path_beside(path, "."), *folder = path_absolute(beside);
    absolute = string_format("%s/%s", folder, last_component(path));
    free(folder);
    free(beside);
    return absolute;
}

char *path_beside(const char *file, const char *name) {
    if (starts_with(name, "~/"))
        return path_absolute(name);
    const int folder_size = name[0] == '/' ? 0 : (int)(last_component(file) - file);
    return string_format("%.*s%s", folder_size, file, name);
}

// How long to wait for a cached failed lookup to expire. gcsfuse caches one for 5 s, and its older
// versions for 60 s.
static const double MAX_STALE_SECONDS = 70;

// A FUSE mount is a bucket if its type or source names a known object store driver. GKE's Cloud
// Storage driver and Mountpoint for S3 report only the generic type "fuse", so that type counts as
// a bucket too. Treating a disk as a bucket only costs a little time, whereas treating a bucket as
// a disk can lose a run's files.
static bool is_bucket(const struct mntent *mount) {
    static const char *const DRIVERS[] = {"gcsfuse",  "s3fs",   "mountpoint-s3", "rclone",
                                          "blobfuse", "goofys", "geesefs"};
    for (size_t i = 0; strncmp(mount->mnt_type, "fuse", 4) == 0 && i < COUNT_OF(DRIVERS); i++) {
        if (strstr(mount->mnt_type, DRIVERS[i]) || strstr(mount->mnt_fsname, DRIVERS[i]))
            return true;
    }
    return strcmp(mount->mnt_type, "fuse") == 0;
}

// Returns whether the mount that contains `path` is a bucket. That mount is the one whose mount
// point is the longest prefix of the path. If the mount table cannot be read, this assumes a
// bucket.
static bool mount_is_bucket(const char *path) {
    FILE *mounts = setmntent("/proc/self/mounts", "re");
    if (!mounts)
        return true;
    char *whole = path_absolute(path), line[8192];
    size_t longest = 0;
    bool found = false;
    for (struct mntent mount; getmntent_r(mounts, &mount, line, sizeof line);) {
        const size_t length = strlen(mount.mnt_dir);
        if (length >= longest && strncmp(whole, mount.mnt_dir, length) == 0 &&
            (length == 1 || whole[length] == '/' || !whole[length])) {
            longest = length;
            found = is_bucket(&mount);
        }
    }
    free(whole);
    endmntent(mounts);
    return found;
}

// Returns NULL for the root. The caller frees the result.
static char *parent_of(const char *path) {
    char *copy = string_copy(path);
    const char *parent = dirname(copy);
    char *result = strcmp(parent, path) ? string_copy(parent) : NULL;
    free(copy);
    return result;
}

bool path_is_on_bucket(const char *path) {
    char *nearest = string_copy(path);
    struct statfs system = {0};
    bool has_failed = false;
    // The path may not exist, so this loop finds its nearest ancestor that does. It stops early if
    // the storage fails, and the mount table alone then decides.
    while (nearest && !has_failed && statfs(nearest, &system) != 0) {
        has_failed = is_storage_fault(errno);
        char *parent = has_failed ? string_copy(nearest) : parent_of(nearest);
        free(nearest);
        nearest = parent;
    }
    const bool found =
        nearest && (has_failed || system.f_type == FUSE_SUPER_MAGIC) && mount_is_bucket(nearest);
    free(nearest);
    return found;
}

bool is_storage_fault(int cause) {
    return cause == EIO || cause == ESTALE || cause == ETIMEDOUT || cause == EAGAIN ||
           cause == ENOTCONN || cause == ECONNABORTED || cause == ECONNRESET;
}

bool bucket_wait_to_retry(const char *path, int cause, Backoff *backoff) {
    const int before = errno;
    const bool retries =
        is_storage_fault(cause) && path_is_on_bucket(path) && backoff_retry(backoff, NULL);
    errno = before;
    return retries;
}

static int read_names(const char *path, bool with_hidden, StringList *names) {
    DIR *folder = opendir(path);
    if (!folder)
        return errno;
    for (const struct dirent *entry; errno = 0, (entry = readdir(folder));) {
        if (with_hidden || entry->d_name[0] != '.')
            string_list_add(names, entry->d_name);
    }
    const int cause = errno;
    closedir(folder);
    return cause;
}

int folder_read(const char *path, bool with_hidden, StringList *names) {
    for (Backoff backoff = STORAGE_BACKOFF;;) {
        *names = (StringList){0};
        const int cause = read_names(path, with_hidden, names);
        if (cause)
            string_list_free(names);
        if (!bucket_wait_to_retry(path, cause, &backoff))
            return cause;
    }
}

static bool look_up(const char *path, bool *exists, Error *error) {
    struct stat status;
    for (Backoff backoff = STORAGE_BACKOFF;
         !(*exists = stat(path, &status) == 0) && is_storage_fault(errno);) {
        if (!bucket_wait_to_retry(path, errno, &backoff))
            return fail_run(error, "cannot look for %s: %s", path, strerror(errno));
    }
    return true;
}

static bool is_listed(const char *path, bool *listed, Error *error) {
    char *parent = parent_of(path), *copy = string_copy(path);
    StringList names = {0};
    const int cause = parent ? folder_read(parent, true, &names) : 0;
    *listed = string_list_has(&names, basename(copy));
    string_list_free(&names);
    free(copy);
    free(parent);
    return !is_storage_fault(cause) ||
           fail_run(error, "cannot look for %s: %s", path, strerror(cause));
}

// Sets `*exists` to whether the parent folder lists `path`. The caller must already have found the
// parent. If the name is listed but lstat() cannot find it, this host has cached it as missing, and
// this function waits for that cache entry to expire.
static bool await_listed(const char *path, bool *exists, Error *error) {
    const double end = monotonic_seconds() + MAX_STALE_SECONDS;
    for (Backoff backoff = STORAGE_BACKOFF; is_listed(path, exists, error);) {
        struct stat status;
        if (!*exists || lstat(path, &status) == 0 || (errno != ENOENT && !is_storage_fault(errno)))
            return true;
        if (monotonic_seconds() > end)
            return fail_run(error,
                            "%s is listed, but cannot be opened; mount the bucket with "
                            "implicit-dirs and metadata-cache:negative-ttl-secs:0",
                            path);
        backoff_wait(&backoff, INFINITY);
    }
    return false;
}

// On a bucket, any folder along the path may be wrongly cached as missing. So if the first lookup
// fails, this checks each component of the path in turn, from the root down.
bool path_find(const char *path, bool *exists, Error *error) {
    bool ok = look_up(path, exists, error);
    if (!ok || *exists || !path_is_on_bucket(path))
        return ok;
    char *part = string_format("%s/", path);
    *exists = true;
    for (char *slash = part; ok && *exists && (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        ok = look_up(part, exists, error) && (*exists || await_listed(part, exists, error));
        *slash = '/';
    }
    free(part);
    *exists &= ok;
    return ok;
}

bool path_exists_uncached(const char *path) {
    bool exists;
    return path_find(path, &exists, &(Error){0}) && exists;
}

bool path_find_listed(const char *path, bool *exists, Error *error) {
    char *parent = parent_of(path);
    *exists = false;
    const bool ok = !parent || (path_find(parent, exists, error) &&
                                (!*exists || is_listed(path, exists, error)));
    free(parent);
    return ok;
}
