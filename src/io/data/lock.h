// Keeps other processes, on any host, from making the same file at the same time.
#pragma once

#include "io/data/context.h"
#include "io/storage/lock.h"

typedef struct {
    StorageLock held; // holds nothing if the work turned out to be done
    char *path;       // the lock file, or the lease's folder
} Lock;

typedef struct {
    const char *what; // for messages
    // Optional. A lease is slow to take, so it is not taken just to learn this.
    bool (*is_done)(void *context);
    void *context;
} LockedWork;

// Waits for it. Fails if the holder that it waited for failed, so that ranks do not each repeat the
// work up to the same fault.
bool lock_take(Lock *lock, DataContext *data_context, const char *path, LockedWork work,
               Error *error);

// The same on a disk, but false at once if another process has it.
bool lock_try(Lock *lock, const char *path);

// After a successful take. `failure` is NULL if all went well.
void lock_release(Lock *lock, const Error *failure);
