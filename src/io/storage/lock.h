// Mutual exclusion between processes. A disk has flock(), which the kernel releases when its holder
// dies. On a mounted bucket flock() does not reach across hosts, so a lease takes its place.
#pragma once

#include "io/storage/lease.h"

typedef enum { LOCK_ACQUIRED, LOCK_BUSY, LOCK_FAILED } LockResult;

// Takes an exclusive flock() without waiting. LOCK_FAILED leaves the cause in errno. Pass the
// file's `path` if holders unlink it on release: a lock on an unlinked file then counts as busy.
LockResult file_lock_try(int fd, const char *path);

// Whether to lock as on a disk or as on a bucket. With LOCK_BY_MOUNT, the mount type decides.
typedef enum { LOCK_BY_MOUNT, LOCK_AS_DISK, LOCK_AS_BUCKET } LockStorage;

typedef struct {
    // A lock file, which is created, or a folder. A folder stays unlocked if flock() fails on it.
    const char *path;
    bool is_folder;
    LockStorage storage;
    LeaseRequest lease; // if its folder is NULL, no lease is ever taken
    // If these are set, the call waits for a busy lock file. Both get `lease.context`. `on_locked`
    // may read what the last holder left in the file, and refuse the lock.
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
// has the flock(), and leaves the message to the caller. Nothing is held after a failure.
LockResult storage_lock_acquire(StorageLock *lock, LockRequest request, Error *error);
void storage_lock_release(StorageLock *lock);
