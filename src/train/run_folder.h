// A run's folder belongs to one recipe, and to one process at a time.
#pragma once

#include "config/recipe.h"

typedef struct {
    char *checkpoints; // the root of them
    int lock;          // a descriptor; -1 until the folder is claimed
    bool had_run;
} RunFolder;

RunFolder run_folder_at(const char *path);

// Creates and locks `recipe->out`, unless that is done. Fails if it holds a run that the recipe may
// not continue.
bool run_folder_claim(RunFolder *folder, const Recipe *recipe, Error *error);

bool run_folder_write_recipe(const Recipe *recipe, Error *error);
void run_folder_close(RunFolder *folder);
