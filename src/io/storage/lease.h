// A lease: a lock that expires, for storage on which flock() does not reach across hosts. The
// manual's page on buckets has the file format.
//
// It needs one guarantee from the storage: a listing shows every file that was closed before it. No
// file is written twice, so no cache can be stale, and the clocks of two hosts are never compared.
#pragma once

#include "base/error.h"

typedef struct Lease Lease;

typedef struct {
    const char *folder; // for the lease's files
    double seconds;     // the lease expires this long after its last renewal
    const Notes *notes; // must outlive the lease
    // If this is set, a live holder is waited for, and is not an error. It is called whenever the
    // lease seems free. If it returns false, lease_take() returns NULL with the `error` that it
    // set.
    bool (*is_still_wanted)(void *context, Error *error);
    void *context;
} LeaseRequest;

// Takes the lease, after waiting for a dead holder's lease to expire. A thread then keeps renewing
// it. Returns NULL on failure.
Lease *lease_take(LeaseRequest request, Error *error);

// Whether some process holds a lease there, or died holding one.
bool lease_is_present(const char *folder);

// Call this, from any thread, just before changing what the lease guards. The lease then holds for
// at least a third of its length. If a renewal is overdue, this waits for it. Once it has returned
// false, it always does.
bool lease_check(Lease *lease, Error *error); // true for NULL

void lease_release(Lease *lease); // does nothing for NULL
