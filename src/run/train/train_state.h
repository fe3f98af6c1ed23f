// Defines the training state that a checkpoint holds besides its tensors, and resumes a run bit for
// bit from a checkpoint.
#pragma once

#include <jansson.h>

#include "engine/optim/lr_schedule.h"
#include "engine/step/engine.h"
#include "run/train/divergence.h"
#include "run/train/run_folder.h"

// The saved step with the lowest validation loss. Its step is 0 if there is none.
typedef struct {
    int64_t step;
    double loss;
    bool is_extra; // not a periodic save, so it is pruned when a better step is saved
} BestCheckpoint;

// How far training has come. Random numbers are computed from the seed and these counters, so no
// RNG state needs saving.
typedef struct {
    int64_t step;      // steps finished, skipped ones included
    int64_t sequences; // training sequences consumed, which is the position in the data
    int64_t skipped_steps, skipped_in_a_row;
    uint64_t data_fingerprint;
    ScheduleState schedule;
    Divergence divergence;
    BestCheckpoint best;
} TrainProgress;

// Whether the last step was not skipped, and its loss was not far above the earlier ones.
static inline bool progress_is_healthy(const TrainProgress *progress) {
    return !progress->skipped_in_a_row && !progress->divergence.high_in_a_row;
}

// Returns a new JSON object for the manifest's `state`.
json_t *train_state_to_json(const Engine *engine, const TrainProgress *progress);

// Collective. Loads the newest undamaged checkpoint, and renames newer, damaged ones to *.damaged.
// `steps` lists the saved steps, and must not be empty. On entry, `progress` has the current data's
// fingerprint, which must match the one in the checkpoint.
bool resume_from_checkpoint(const RunFolder *run, const IntegerList *steps, Engine *engine,
                            TrainProgress *progress, const Notes *notes, Error *error);
