// The learning-rate schedule: linear warm-up, then cosine, linear, constant or WSD decay.
#pragma once

#include "config/engine_settings.h"

// The schedule's state when the run's length last changed. The schedule continues from there to the
// new last step, so the rate does not jump. A zeroed struct is the start of a run.
typedef struct {
    int64_t step;       // not counting the steps of the indexer's warm-up
    double lr_fraction; // the learning rate as a fraction of optimizer.lr
    bool is_warm;       // the warm-up is over, and a longer run does not restart it
} ScheduleStart;

// `step` counts from 1. The indexer's warm-up uses indexer.warmup_lr, and pauses the main schedule.
double learning_rate_at(const EngineSettings *settings, ScheduleStart start, int64_t step);

// Continues the schedule from `start`, and returns its state after `step`.
ScheduleStart schedule_position(const EngineSettings *settings, ScheduleStart start, int64_t step);
