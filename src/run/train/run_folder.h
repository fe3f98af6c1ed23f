// A run's folder belongs to one recipe, and to one job at a time.
#pragma once

#include "config/recipe.h"
#include "engine/comm/job.h"
#include "io/storage/lock.h"

typedef struct {
    char *checkpoints; // the root of them
    StorageLock lock;  // only rank 0 holds it
    Lease *lease;      // the lock's lease, or NULL
    bool is_claimed, had_run, on_bucket;
} RunFolder;

RunFolder run_folder_of(const Recipe *recipe);

// Creates `recipe->out` and locks or leases it, unless that is done. It waits for the lease of a
// job that has died. Fails if the folder holds a run that the recipe may not continue.
bool run_folder_claim(RunFolder *folder, const Recipe *recipe, const Notes *notes, Error *error);

// From any thread, before anything in the folder is written or removed. Only rank 0 can fail.
static inline bool run_folder_is_ours(const RunFolder *folder, Error *error) {
    return lease_check(folder->lease, error);
}

// Collective. A folder that each host has for itself would give checkpoints that no rank can read
// whole.
bool run_folder_check_shared(Job *job, const char *out, Error *error);

// The record of the last step that was saved tells a run that has lost its checkpoints from one
// that had none yet. The checkpoint counts whether or not this succeeds.
void run_folder_record_save(const char *out, int64_t step);

// That step, or 0 if the run has never saved.
bool run_folder_last_save(const char *out, int64_t *step, Error *error);

bool run_folder_write_recipe(const Recipe *recipe, Error *error);
void run_folder_close(RunFolder *folder);
