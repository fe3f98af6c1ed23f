#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <libgen.h>
#include <linux/fs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/text.h"

static ErrorKind error_kind_of(int cause) {
    return is_storage_fault(cause) ? ERROR_RUN : ERROR_INPUT;
}

// Opens a file for reading and calls fstat() on it. Returns 0 on success, or else an errno value.
// On a bucket, transient failures are retried.
static int open_with_status(const char *path, int *fd, struct stat *status) {
    Backoff backoff = STORAGE_BACKOFF;
    for (bool is_first = true;; is_first = false) {
        *fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); // opening a FIFO must not block
        if (*fd >= 0 && fstat(*fd, status) == 0)
            return 0;
        const int cause = errno;
        if (*fd >= 0)
            close(*fd);
        *fd = -1;
        // On a bucket, ENOENT may come from a stale cache. If path_find() shows that the file
        // exists after all, the loop opens it again.
        bool exists = false;
        if (cause == ENOENT && is_first && !path_find(path, &exists, &(Error){0}))
            return EIO;
        if (!exists && !bucket_wait_to_retry(path, cause, &backoff))
            return cause ? cause : EIO;
    }
}

int file_open_input(const char *path, int64_t *size, Error *error) {
    int fd;
    struct stat status;
    const int cause = open_with_status(path, &fd, &status);
    const char *problem = NULL;
    if (cause)
        problem = strerror(cause);
    else if (S_ISDIR(status.st_mode))
        problem = "it is a folder, not a file";
    else if (!S_ISREG(status.st_mode))
        problem = "it is not a regular file";
    else if (status.st_size == 0)
        problem = "the file is empty";
    else {
        *size = status.st_size;
        return fd;
    }
    error_set(error, error_kind_of(cause), "cannot read %s: %s", path, problem);
    if (fd >= 0)
        close(fd);
    return -1;
}

char *file_read(const char *path, int64_t size_limit, int64_t *size, Error *error) {
    const int fd = file_open_input(path, size, error);
    if (fd < 0)
        return NULL;
    char *data = NULL;
    if (*size > size_limit) {
        error_set(error, ERROR_INPUT, "%s is too large for a file of its kind (over %lld MiB)",
                  path, (long long)(size_limit >> 20));
    } else {
        data = allocate((size_t)*size + 1, 1);
        if (!file_read_at(fd, path, 0, data, *size, error)) {
            free(data);
            data = NULL;
        }
    }
    close(fd);
    return data;
}

char *text_read(const char *path, int64_t size_limit, Error *error) {
    int64_t size;
    char *bytes = file_read(path, size_limit, &size, error);
    if (!bytes)
        return NULL;
    char *text = text_from_bytes(bytes, (size_t)size);
    if (!text)
        error_set(error, ERROR_INPUT, "%s is not UTF-8 text, or UTF-16 with a byte-order mark",
                  path);
    return text;
}

bool file_read_at(int fd, const char *path, int64_t at, void *data, int64_t size, Error *error) {
    Backoff backoff = STORAGE_BACKOFF;
    for (int64_t done = 0; done < size;) {
        const ssize_t count = pread(fd, (char *)data + done, (size_t)(size - done), at + done);
        if (count > 0)
            done += count;
        else if (count == 0)
            return fail_input(error, "%s is cut short", path);
        else if (errno != EINTR && !bucket_wait_to_retry(path, errno, &backoff))
            return fail_run(error, "cannot read %s: %s", path, strerror(errno));
    }
    return true;
}

static bool fail_to_write(const char *path, Error *error) {
    error_set_errno(error, ERROR_RUN, "write", path, errno);
    return false;
}

bool file_write_at(int fd, const char *path, int64_t at, const void *data, int64_t size,
                   Error *error) {
    for (int64_t done = 0; done < size;) {
        const ssize_t count =
            pwrite(fd, (const char *)data + done, (size_t)(size - done), at + done);
        if (count >= 0)
            done += count;
        else if (errno != EINTR)
            return fail_to_write(path, error);
    }
    return true;
}

// Syncs the folder that contains `path`. Errors are ignored, as some file systems cannot do this.
static void sync_parent(const char *path) {
    char *copy = string_copy(path);
    const int fd = open(dirname(copy), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd >= 0) {
        fsync(fd);
        close(fd);
    }
    free(copy);
}

static bool create(AtomicFile *file, const char *name, int flags, Error *error) {
    file->fd = open(name, O_WRONLY | O_CREAT | O_CLOEXEC | flags, 0666);
    if (file->fd < 0)
        error_set_errno(error, error_kind_of(errno), "write", file->path, errno);
    return file->fd >= 0;
}

bool atomic_file_open(AtomicFile *file, const char *path, Error *error) {
    *file = (AtomicFile){.fd = -1};
    struct stat status;
    if (stat(path, &status) == 0 && !S_ISREG(status.st_mode))
        return fail_input(error, "cannot write %s: it is not a regular file", path);
    file->path = string_copy(path);
    file->partial_path = string_format("%s" PARTIAL_SUFFIX, path);
    if (path_exists(file->partial_path) && path_is_on_bucket(path))
        unlink(file->partial_path); // an object in a bucket cannot be truncated
    return create(file, file->partial_path, O_TRUNC, error);
}

bool atomic_file_open_in_place(AtomicFile *file, const char *path, Error *error) {
    if (path_exists(path))
        return atomic_file_open(file, path, error);
    *file = (AtomicFile){.path = string_copy(path)};
    return create(file, path, O_EXCL, error);
}

bool atomic_file_close_fd(AtomicFile *file, Error *error) {
    const int result = close(file->fd);
    file->fd = -1;
    return result == 0 || fail_to_write(file->path, error);
}

bool atomic_file_sync(AtomicFile *file, Error *error) {
    return fsync(file->fd) == 0 ? atomic_file_close_fd(file, error)
                                : fail_to_write(file->path, error);
}

// Moves a file on a file system that cannot rename: copies `from` to `to`, and then removes `from`.
static bool copy_file(const char *from, const char *to, Error *error) {
    enum { COPY_BYTES = 1 << 20 };
    int64_t size = 0;
    struct stat status;
    const bool is_empty = stat(from, &status) == 0 && status.st_size == 0;
    const int fd = is_empty ? -1 : file_open_input(from, &size, error);
    if (fd < 0 && !is_empty)
        return false;
    char *buffer = allocate(COPY_BYTES, 1);
    AtomicFile copy = {.fd = -1};
    // The old `to` is removed only after the first block of `from` has been read. For a small file,
    // that shortens the time during which `to` does not exist.
    bool ok = file_read_at(fd, from, 0, buffer, min_i64(size, COPY_BYTES), error) &&
              (unlink(to) == 0 || errno == ENOENT ||
               fail_run(error, "cannot replace %s: %s", to, strerror(errno))) &&
              atomic_file_open_in_place(&copy, to, error);
    for (int64_t at = 0; ok && at < size; at += COPY_BYTES) {
        const int64_t count = min_i64(size - at, COPY_BYTES);
        ok = (at == 0 || file_read_at(fd, from, at, buffer, count, error)) &&
             file_write_at(copy.fd, to, at, buffer, count, error);
    }
    // `partial_path` is set only if `to` already existed when it was opened, which means that
    // another process created it after the unlink() above.
    ok = ok && atomic_file_close_fd(&copy, error) &&
         (!copy.partial_path || fail_run(error, "another process is writing %s", to));
    const bool is_incomplete = !ok && copy.path && !copy.partial_path;
    atomic_file_close(&copy);
    if (ok || is_incomplete)
        unlink(ok ? from : to);
    free(buffer);
    if (fd >= 0)
        close(fd);
    return ok;
}

bool file_move(const char *from, const char *to, Error *error) {
    // On a bucket, ENOENT may come from a stale cache, so rename() is retried if `from` does exist.
    if (rename(from, to) == 0 || (errno == ENOENT && path_is_on_bucket(from) &&
                                  path_exists_uncached(from) && rename(from, to) == 0))
        return true;
    const int cause = errno;
    if (cause == ENOSYS || cause == EOPNOTSUPP)
        return copy_file(from, to, error);
    error_set_errno(error, ERROR_RUN, "write", to, cause);
    errno = cause;
    return false;
}

bool atomic_file_commit(AtomicFile *file, Error *error) {
    if ((file->fd >= 0 && !atomic_file_sync(file, error)) ||
        (file->partial_path && !file_move(file->partial_path, file->path, error)))
        return false;
    free(file->partial_path);
    file->partial_path = NULL;
    sync_parent(file->path);
    return true;
}

void atomic_file_close(AtomicFile *file) {
    if (file->path && file->fd >= 0)
        close(file->fd);
    if (file->partial_path)
        unlink(file->partial_path);
    free(file->path);
    free(file->partial_path);
    *file = (AtomicFile){.fd = -1};
}

bool file_create(const char *path, const char *text, Error *error) {
    AtomicFile file;
    const bool ok = atomic_file_open_in_place(&file, path, error) &&
                    file_write_at(file.fd, path, 0, text, (int64_t)strlen(text), error) &&
                    atomic_file_close_fd(&file, error);
    atomic_file_close(&file);
    return ok;
}

bool file_replace(const char *path, const char *text, Error *error) {
    for (Backoff backoff = STORAGE_BACKOFF;;) {
        AtomicFile file;
        const bool ok = atomic_file_open(&file, path, error) &&
                        file_write_at(file.fd, path, 0, text, (int64_t)strlen(text), error) &&
                        atomic_file_commit(&file, error);
        const int cause = errno;
        atomic_file_close(&file);
        if (ok || error->kind != ERROR_RUN || !bucket_wait_to_retry(path, cause, &backoff))
            return ok;
    }
}

bool file_replace_in(const char *folder, const char *name, const char *text, Error *error) {
    char *path = string_format("%s/%s", folder, name);
    const bool ok = file_replace(path, text, error);
    free(path);
    return ok;
}

bool file_reflink(const char *from, const char *to) {
    Error unused;
    AtomicFile copy = {.fd = -1};
    const int fd = file_open_input(from, &(int64_t){0}, &unused);
    const bool ok = fd >= 0 && atomic_file_open(&copy, to, &unused) &&
                    ioctl(copy.fd, FICLONE, fd) == 0 && atomic_file_commit(&copy, &unused);
    atomic_file_close(&copy);
    if (fd >= 0)
        close(fd);
    return ok;
}

int64_t disk_free_bytes(const char *path) {
    struct statvfs disk;
    if (statvfs(path, &disk) != 0 || !disk.f_blocks)
        return INT64_MAX;
    const double bytes = (double)disk.f_bavail * (double)disk.f_frsize;
    return bytes < 0x1p62 ? (int64_t)bytes : INT64_MAX;
}

bool file_remove(const char *folder, const char *name, Error *error) {
    char *path = string_format("%s/%s", folder, name);
    const bool ok = unlink(path) == 0 || errno == ENOENT ||
                    fail_run(error, "cannot remove %s: %s", path, strerror(errno));
    free(path);
    return ok;
}

bool folder_create(const char *path, Error *error) {
    return folder_create_with_mode(path, 0777, error);
}

bool folder_create_with_mode(const char *path, unsigned mode, Error *error) {
    char *prefix = string_format("%s/", path);
    bool ok = true;
    for (char *slash = strchr(prefix + 1, '/'); slash && ok; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (mkdir(prefix, mode) == 0) {
            sync_parent(prefix);
        } else {
            const int cause = errno;
            // Another host may have created the folder just after this host cached it as missing.
            ok = path_is_folder(prefix) || (path_exists_uncached(prefix) && path_is_folder(prefix));
            if (!ok && cause == EEXIST)
                error_set(error, ERROR_INPUT, "cannot create the folder %s: a file has that name",
                          prefix);
            else if (!ok)
                error_set_errno(error, error_kind_of(cause), "create the folder", prefix, cause);
        }
        *slash = '/';
    }
    free(prefix);
    return ok;
}

static int compare_names(const void *a, const void *b) {
    return strcmp(*(char *const *)a, *(char *const *)b);
}

bool folder_list(const char *path, StringList *names, Error *error) {
    const int cause = folder_read(path, false, names);
    if (cause)
        error_set(error, error_kind_of(cause), "cannot list %s: %s", path, strerror(cause));
    if (names->count)
        qsort(names->items, names->count, sizeof *names->items, compare_names);
    return !cause;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk) {
    (void)remove(path);
    return 0;
}

void tree_remove(const char *folder, const char *name) {
    char *path = string_format("%s%s%s", folder, *name ? "/" : "", name);
    nftw(path, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
    free(path);
}
