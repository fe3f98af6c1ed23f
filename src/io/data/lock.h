// Stops processes, on any host, from building the same cached dataset file at the same time.
#pragma once

#include "io/data/context.h"
#include "io/storage/lock.h"

typedef struct {
    StorageLock held; // not locked if another process had already done the work
    char *path;       // the lock file, or the lease's folder
} DataLock;

typedef struct {
    const char *what; // for messages
    // Optional: whether another process has finished the work, so that no lease need be taken.
    bool (*is_done)(void *context);
    void *context;
} LockedWork;

// Waits for the lock. If the previous holder failed meanwhile, this fails with the same error, so
// that the ranks do not each repeat the failing work.
bool data_lock_take(DataLock *lock, DataContext *data_context, const char *path, LockedWork work,
                    Error *error);

// Takes only the flock(), with no lease and no waiting. Returns false if it is busy or fails.
bool data_lock_try(DataLock *lock, const char *path);

// `failure` is passed to the waiting processes. It is NULL if the work succeeded.
void data_lock_release(DataLock *lock, const Error *failure);
