// A lease: a lock that expires, for storage on which flock() does not reach across hosts.
// docs/reference/buckets.md has the file format.
//
// It needs one guarantee from the storage: a listing shows every file that was already closed. No
// file is written twice, so no cache can be stale, and the clocks of two hosts are never compared.
#pragma once

#include "base/error.h"

typedef struct Lease Lease;

typedef struct {
    const char *folder; // for the lease's files
    double seconds;     // the lease expires this long after its last renewal
    const Notes *notes; // must outlive the lease
    // If this callback is set, lease_take() waits for a live holder instead of failing. The
    // callback runs whenever the lease seems free. If it sets `error` and returns false,
    // lease_take() returns NULL.
    bool (*is_still_wanted)(void *context, Error *error);
    void *context;
} LeaseRequest;

// Takes the lease, after waiting for a dead holder's lease to expire. A thread then keeps renewing
// it. Returns NULL on failure.
Lease *lease_take(LeaseRequest request, Error *error);

// Whether some process holds a lease there, or died holding one.
bool lease_is_present(const char *folder);

// Call this, from any thread, just before changing what the lease guards. If it returns true, the
// lease lasts at least another third of its duration. If a renewal is overdue, this waits for it.
// Once it has returned false, it always returns false.
bool lease_check(Lease *lease, Error *error); // true for NULL

void lease_release(Lease *lease); // does nothing for NULL
