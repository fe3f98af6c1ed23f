// Mutual exclusion between processes. On a disk this uses flock(), which the kernel releases when
// its holder dies. On a mounted bucket, flock() does not exclude processes on other hosts, so a
// lease (lease.h) takes its place.
#pragma once

#include "io/storage/lease.h"

typedef enum { LOCK_ACQUIRED, LOCK_BUSY, LOCK_FAILED } LockResult;

// Takes an exclusive flock() without waiting. LOCK_FAILED leaves the cause in errno. If holders
// delete the lock file when they release it, pass its `path`, and otherwise NULL. With a path, the
// result is LOCK_BUSY if `fd` is no longer the file at that path, because a lock on a deleted file
// excludes nobody.
LockResult file_lock_try(int fd, const char *path);

// Whether to lock as on a disk or as on a bucket. With LOCK_BY_MOUNT, the mount type decides.
typedef enum { LOCK_BY_MOUNT, LOCK_AS_DISK, LOCK_AS_BUCKET } LockStorage;

typedef struct {
    // What to flock(): a lock file, which is created if necessary, or an existing folder. If the
    // file system cannot flock() a folder, the call continues without that lock.
    const char *path;
    bool is_folder;
    LockStorage storage;
    // With LOCK_BY_MOUNT, `lease.folder` may be NULL, and then no lease is taken.
    LeaseRequest lease;
    // Two optional callbacks, which both receive `lease.context`. If `on_busy` is set,
    // storage_lock_acquire() waits for a busy lock file, and calls `on_busy` repeatedly while it
    // waits. `on_locked` is called after flock(). It may read what the last holder left in the
    // file, and return false to make the call fail.
    void (*on_busy)(void *context);
    bool (*on_locked)(void *context, int fd, Error *error);
} LockRequest;

// A zeroed struct holds no lock.
typedef struct {
    bool has_fd;
    int fd;
    Lease *lease;
} StorageLock;

// Takes the flock(), the lease or both, as the storage needs. LOCK_BUSY means that another process
// has the flock(). In that case `error` is not set, and the caller writes its own message. Nothing
// is held after a failure.
LockResult storage_lock_acquire(StorageLock *lock, LockRequest request, Error *error);
void storage_lock_release(StorageLock *lock);
