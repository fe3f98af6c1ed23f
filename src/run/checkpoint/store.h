// Lists, protects and prunes a run's checkpoints. Each saved step has a folder under one root.
#pragma once

#include "config/setting.h"
#include "io/storage/lease.h"

char *store_step_folder(const char *root, int64_t step);

// The steps that have a manifest, ascending. The caller frees `items`.
bool store_list(const char *root, IntegerList *steps, Error *error);

// Protects a checkpoint from pruning while it is read: with a shared flock(), or on a bucket with a
// marker file that expires. A zeroed struct protects nothing.
typedef struct {
    bool is_locked;
    int fd;
    char *marker;
} CheckpointPin;

// On a bucket only rank 0 (`is_leader`) writes a marker, and only if it has write access.
CheckpointPin store_pin(const char *root, int64_t step, bool is_leader);
void store_unpin(CheckpointPin *pin);

// Which checkpoints to keep. A zeroed struct keeps every complete checkpoint.
typedef struct {
    int64_t newest;   // keep this many of the newest
    int64_t best;     // also keep this step
    int64_t unwanted; // remove this step in any case
} Retention;

// Removes the checkpoints that are not to be kept, and the remains of interrupted saves. It stops
// if the lease, which may be NULL, is lost.
bool store_prune(const char *root, Retention keep, Lease *lease, Error *error);

// For a disk that is full: removes the oldest checkpoint other than step `best`. It never removes
// the only checkpoint. Returns whether it removed one.
bool store_remove_oldest(const char *root, int64_t best, Lease *lease);

// Calls store_quarantine() on each step folder after the newest complete checkpoint, up to `saved`,
// the last step that the run is known to have saved. These folders were once complete and later
// lost their manifests, so they must not be pruned.
bool store_quarantine_lost(const char *root, int64_t saved, bool on_bucket, Lease *lease,
                           Error *error);

// Renames a step's folder to *.damaged, so that it is not used, pruned or overwritten. On a bucket
// it moves the files one by one.
bool store_quarantine(const char *root, int64_t step, bool on_bucket, Lease *lease, Error *error);
