#include "io/storage/lock.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"

enum { POLL_MICROSECONDS = 20000 };

static bool is_file_at(int fd, const char *path) {
    struct stat held, named;
    return fstat(fd, &held) == 0 && stat(path, &named) == 0 && held.st_ino == named.st_ino;
}

LockResult file_lock_try(int fd, const char *path) {
    if (flock(fd, LOCK_EX | LOCK_NB) != 0)
        return errno == EWOULDBLOCK || errno == EINTR ? LOCK_BUSY : LOCK_FAILED;
    return !path || is_file_at(fd, path) ? LOCK_ACQUIRED : LOCK_BUSY;
}

// Opens the path and takes its flock(). While this waits, the previous holder may delete the file.
// A lock on the deleted file would exclude nobody, so in that case this opens the path again and
// starts over.
static LockResult take_flock(StorageLock *lock, const LockRequest *request, Error *error) {
    const int flags = request->is_folder ? O_RDONLY | O_DIRECTORY : O_RDWR | O_CREAT;
    for (;;) {
        const int fd = open(request->path, flags | O_CLOEXEC, 0666);
        if (fd < 0) {
            error_set(error, ERROR_INPUT, "cannot %s %s: %s", request->is_folder ? "open" : "write",
                      request->path, strerror(errno));
            return LOCK_FAILED;
        }
        LockResult result;
        while ((result = file_lock_try(fd, NULL)) == LOCK_BUSY && request->on_busy) {
            request->on_busy(request->lease.context);
            usleep(POLL_MICROSECONDS);
        }
        if (result == LOCK_FAILED && request->is_folder)
            result = LOCK_ACQUIRED;
        else if (result == LOCK_FAILED)
            error_set(error, ERROR_INPUT, "cannot lock %s: %s", request->path, strerror(errno));
        else if (request->on_locked && !request->on_locked(request->lease.context, fd, error))
            result = LOCK_FAILED;
        if (result == LOCK_ACQUIRED && (!request->on_busy || is_file_at(fd, request->path))) {
            lock->has_fd = true;
            lock->fd = fd;
            return result;
        }
        close(fd);
        if (result != LOCK_ACQUIRED)
            return result;
    }
}

// Processes with different `storage` settings must still exclude each other. So LOCK_AS_BUCKET on a
// disk also takes the flock(), and LOCK_AS_DISK on a bucket also takes the lease. LOCK_AS_DISK on a
// disk waits for any existing lease to end.
LockResult storage_lock_acquire(StorageLock *lock, LockRequest request, Error *error) {
    *lock = (StorageLock){0};
    const bool is_on_bucket = request.lease.folder && path_is_on_bucket(request.path),
               as_disk = request.storage == LOCK_AS_DISK,
               keeps_lease = is_on_bucket || request.storage == LOCK_AS_BUCKET;
    LockResult result = request.is_folder ? take_flock(lock, &request, error) : LOCK_ACQUIRED;
    if (result == LOCK_ACQUIRED &&
        (keeps_lease || (as_disk && lease_is_present(request.lease.folder))) &&
        !(lock->lease = lease_take(request.lease, error)))
        result = LOCK_FAILED;
    if (result == LOCK_ACQUIRED && !request.is_folder && (as_disk || !is_on_bucket)) {
        result = take_flock(lock, &request, error);
        if (result == LOCK_FAILED && request.storage == LOCK_AS_BUCKET)
            result = LOCK_ACQUIRED; // the lease is enough
    }
    if (!keeps_lease) {
        lease_release(lock->lease);
        lock->lease = NULL;
    }
    if (result != LOCK_ACQUIRED)
        storage_lock_release(lock);
    return result;
}

void storage_lock_release(StorageLock *lock) {
    lease_release(lock->lease);
    if (lock->has_fd)
        close(lock->fd);
    *lock = (StorageLock){0};
}
