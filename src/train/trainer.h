// A training run: open it, step until it is done or told to stop, save, close.
#pragma once

#include "data/dataset.h"
#include "train/metrics.h"
#include "train/profile.h"
#include "train/run_folder.h"
#include "train/snapshot.h"

// It must not move once opened.
typedef struct {
    const Recipe *recipe;
    const Notes *notes;
    Dataset dataset;
    Engine engine;
    RunFolder folder;
    MetricsFile metrics;
    Progress progress;
    Profile profile; // with train.profile
    int64_t saved_step;
    int64_t *expert_load; // of the last step
} Trainer;

// Checks every input, then starts the run or resumes it. Bad input leaves nothing behind and
// changes nothing. Close the trainer whether or not this succeeds.
bool trainer_open(Trainer *trainer, Recipe *recipe, const Notes *notes, Error *error);
void trainer_close(Trainer *trainer);

int64_t trainer_last_step(const Trainer *trainer);

// Runs one step, with its validation and checkpoint if they are due.
bool trainer_step(Trainer *trainer, StepMetrics *metrics, Error *error);

// Saves the current step, unless that is done or checkpoints are off.
bool trainer_save(Trainer *trainer, Error *error);
