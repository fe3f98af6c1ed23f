// A run's folder belongs to one recipe, and to one process at a time.
#pragma once

#include "comm/job.h"
#include "config/recipe.h"

typedef struct {
    char *checkpoints; // the root of them
    int lock;          // a descriptor; -1 until the folder is claimed
    bool had_run, on_bucket;
} RunFolder;

RunFolder run_folder_of(const Recipe *recipe);

// Creates and locks `recipe->out`, unless that is done. Fails if it holds a run that the recipe may
// not continue.
bool run_folder_claim(RunFolder *folder, const Recipe *recipe, Error *error);

// Collective. A folder that each host has for itself would give checkpoints that no rank can read
// whole.
bool run_folder_check_shared(Job *job, const char *out, Error *error);

// Collective. A run keeps its global batch on any number of ranks, so a recipe that leaves that
// open gets the run's. The run's micro-batch gives way if it is more than a data rank now has.
void run_folder_adopt_batch(Job *job, Recipe *recipe, const Notes *notes);

bool run_folder_write_recipe(const Recipe *recipe, Error *error);
void run_folder_close(RunFolder *folder);
