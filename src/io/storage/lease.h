// A lease is a lock that expires unless its holder keeps renewing it. It is for storage, such as a
// mounted bucket, on which flock() does not exclude processes on other hosts.
// docs/reference/buckets.md has the file format.
//
// The lease needs one guarantee from the storage: a folder's listing shows every file that has
// already been closed. Each renewal writes a new file, so a cached copy of a file is never out of
// date. The clocks of two hosts are never compared.
#pragma once

#include "base/error.h"

typedef struct Lease Lease;

typedef struct {
    const char *folder; // for the lease's files
    double seconds;     // the lease expires this long after its last renewal
    const Notes *notes; // must outlive the lease
    // If this callback is set, lease_take() waits for a live holder to finish instead of failing.
    // The callback runs whenever the lease seems free, just before lease_take() claims it. To give
    // up instead, for example because the last holder has done the work, it returns false, and may
    // set `error`. lease_take() then returns NULL.
    bool (*is_still_wanted)(void *context, Error *error);
    void *context;
} LeaseRequest;

// Takes the lease, after waiting for a dead holder's lease to expire. A thread then keeps renewing
// it. Returns NULL on failure.
Lease *lease_take(LeaseRequest request, Error *error);

// Returns whether some process holds a lease in `folder`, or died holding one. It also returns true
// if the folder cannot be listed.
bool lease_is_present(const char *folder);

// Call this, from any thread, just before changing what the lease guards. If it returns true, the
// lease lasts at least another third of its duration. If a renewal is overdue, this waits for it.
// Once it has returned false, it always returns false.
bool lease_check(Lease *lease, Error *error); // returns true if `lease` is NULL

void lease_release(Lease *lease); // does nothing if `lease` is NULL
