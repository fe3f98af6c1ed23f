// Keeps other processes out where locks do not reach across hosts. docs/buckets.md has the format.
//
// It asks one thing of the storage: that a listing shows every file that was closed before it. No
// file is written twice, so no cache can be stale, and no two clocks are ever compared.
#pragma once

#include "base/error.h"

typedef struct Lease Lease;

typedef struct {
    const char *folder; // for the lease's files
    double seconds;     // for which it outlives a holder that stops renewing it
    const Notes *notes; // they must outlast the lease
    // With this, a live holder is waited for instead of being an error. It is asked whenever the
    // lease seems free. If it says no, lease_take() gives NULL, with `error` as this left it.
    bool (*is_still_wanted)(void *context, Error *error);
    void *context;
} LeaseRequest;

// Waits for a dead holder's lease to expire. A thread then renews this one. NULL if it fails.
Lease *lease_take(LeaseRequest request, Error *error);

// Whether some process holds a lease there, or died holding one.
bool lease_is_present(const char *folder);

// Any thread calls this just before it changes what the lease guards, and then has a third of its
// length to do so. If renewal is overdue it waits for that. Once false, it stays false.
bool lease_check(Lease *lease, Error *error); // NULL passes

void lease_release(Lease *lease); // NULL is harmless
