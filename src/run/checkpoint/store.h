// Lists, protects and prunes a run's checkpoints. Each saved step has a folder under one root.
#pragma once

#include "config/setting.h"
#include "io/storage/lease.h"

char *store_step_folder(const char *root, int64_t step);

// Lists the steps whose folders have a manifest, in ascending order. The caller frees
// `steps->items`.
bool store_list(const char *root, IntegerList *steps, Error *error);

// A pin keeps a checkpoint from being pruned while it is read. On a disk, the pin is a shared
// flock() on the manifest. On a bucket, it is a marker file that expires. A zeroed struct protects
// nothing.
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

// Removes the checkpoints that are not to be kept, and the remains of interrupted saves. `lease` is
// this job's expiring lock on the run folder, or NULL if it needs none. Pruning stops with an error
// if the lease is lost.
bool store_prune(const char *root, Retention keep, Lease *lease, Error *error);

// Frees space on a full disk by removing the oldest checkpoint other than that of step `best`. It
// never removes the only checkpoint. Returns whether it removed one.
bool store_remove_oldest(const char *root, int64_t best, Lease *lease);

// `saved` is the last step that the run is known to have saved. A step folder that is newer than
// every complete checkpoint, but not newer than `saved`, has probably lost its manifest. Pruning
// would remove it as an interrupted save, so this calls store_quarantine() on it instead.
bool store_quarantine_lost(const char *root, int64_t saved, bool on_bucket, Lease *lease,
                           Error *error);

// Renames a step's folder to *.damaged, so that it is not used, pruned or overwritten. On a bucket
// it moves the files one by one.
bool store_quarantine(const char *root, int64_t step, bool on_bucket, Lease *lease, Error *error);
