// A run's folder belongs to one recipe, and to one job at a time.
#pragma once

#include "base/lease.h"
#include "comm/job.h"
#include "config/recipe.h"

typedef struct {
    char *checkpoints; // the root of them
    int lock;          // a descriptor, or -1
    Lease *lease;      // rank 0's, on a bucket; or NULL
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

// Collective. A run keeps its global batch on any number of ranks, so a recipe that leaves that
// open gets the run's. The run's micro-batch gives way if it is more than a data rank now has.
void run_folder_adopt_batch(Job *job, Recipe *recipe, const Notes *notes);

// A run from before there was data.format read every file as plain text, and must go on so.
void run_folder_adopt_format(Recipe *recipe);

bool run_folder_write_recipe(const Recipe *recipe, Error *error);
void run_folder_close(RunFolder *folder);
