// Everything that a run needs to go on bit for bit, and how it is restored.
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
    bool is_extra; // it was saved only for being the best, so it goes when another is
} BestCheckpoint;

// Random draws are keyed by the seed and these counters, so these are the random state too.
typedef struct {
    int64_t step;      // steps finished, skipped ones included
    int64_t sequences; // the position in the data
    int64_t skipped_steps, skipped_in_a_row;
    uint64_t data_fingerprint;
    ScheduleStart schedule;
    Divergence divergence;
    BestCheckpoint best;
} TrainProgress;

// The last step was neither skipped nor far above the loss of those before it.
static inline bool progress_is_healthy(const TrainProgress *progress) {
    return !progress->skipped_in_a_row && !progress->divergence.high_in_a_row;
}

// The part that is not tensors. The caller owns it.
json_t *train_state_to_json(const Engine *engine, const TrainProgress *progress);

// Collective. Loads the newest whole checkpoint of `steps`, which must not be empty. Newer, damaged
// ones are set aside with a note. `progress` comes in with the fingerprint of today's data, which
// must match.
bool resume_from_checkpoint(const RunFolder *run, const IntegerList *steps, Engine *engine,
                            TrainProgress *progress, const Notes *notes, Error *error);
