// Locks and checks a run's folder (the setting `out`). A folder holds one run, and only one job may
// use it at a time.
#pragma once

#include "config/recipe.h"
#include "engine/comm/job.h"
#include "io/storage/lock.h"

typedef struct {
    char *checkpoints;                   // the folder that holds the checkpoints
    StorageLock lock;                    // only rank 0 holds it
    Lease *lease;                        // on a bucket, the expiring lock behind `lock`; else NULL
    bool is_claimed, had_run, on_bucket; // `had_run` is true if recipe.yaml already existed
} RunFolder;

RunFolder run_folder_of(const Recipe *recipe);

// Creates and locks `recipe->out`, unless this job has already done so. If a job died while holding
// the folder's lease, this waits for that lease to expire. Fails if the folder holds a run that the
// recipe may not continue.
bool run_folder_claim(RunFolder *folder, const Recipe *recipe, const Notes *notes, Error *error);

// Call this, from any thread, before writing or removing anything in the folder. Returns false if
// this job has lost its lease on the folder. Only rank 0 holds the lease, so this always returns
// true on other ranks.
static inline bool run_folder_is_ours(const RunFolder *folder, Error *error) {
    return lease_check(folder->lease, error);
}

// Collective. Checks that all hosts see the same folder, since otherwise no rank could read a
// complete checkpoint.
bool run_folder_check_shared(Job *job, const char *out, Error *error);

// Records the last saved step, which distinguishes a run that has lost its checkpoints from one
// that has not saved yet. A failed write is ignored, because the checkpoint is valid without this
// record.
void run_folder_record_save(const char *out, int64_t step);

// Reads the last saved step, which is 0 if the run has never saved.
bool run_folder_last_save(const char *out, int64_t *step, Error *error);

bool run_folder_write_recipe(const Recipe *recipe, Error *error);
void run_folder_close(RunFolder *folder);
