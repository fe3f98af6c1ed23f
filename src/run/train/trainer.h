// A training run: open it, step until it is done or told to stop, finish, close. Every rank makes
// the same calls and gets the same answers, but only rank 0 keeps the folder and its metrics.
#pragma once

#include "engine/step/profile.h"
#include "io/data/dataset.h"
#include "run/log/metrics_logger.h"
#include "run/train/async_save.h"
#include "run/train/run_folder.h"

// It must not move once opened.
typedef struct {
    const Recipe *recipe;
    const Notes *notes;
    Job *job;
    Dataset dataset;
    Engine engine;
    RunFolder folder;
    MetricsLogger metrics_logger;
    Saver saver;
    TrainProgress progress;
    Profile profile;      // with train.profile
    StringList caveats;   // why the run is not train-equivalent
    int64_t first_step;   // of this process
    int64_t last_save;    // before this process, as rank 0 found it recorded
    bool save_pending;    // a periodic one, which waits for a sound step
    int64_t bytes_sent;   // by this rank in the last step
    int64_t *expert_load; // of the last step
} Trainer;

// Checks every input, then starts the run or resumes it. Bad input leaves nothing behind and
// changes nothing. Close the trainer whether or not this succeeds.
bool trainer_open(Trainer *trainer, Recipe *recipe, Job *job, const Notes *notes, Error *error);
void trainer_close(Trainer *trainer);

// Runs one step, with its validation and checkpoint if they are due.
bool trainer_step(Trainer *trainer, StepMetrics *metrics, Error *error);

// Saves the current step and waits for that, unless it is done or checkpoints are off.
bool trainer_save(Trainer *trainer, Error *error);

// The same, and then ends the logs and reports on the ranks.
bool trainer_finish(Trainer *trainer, Error *error);
