// The learning-rate schedule: linear warm-up, then a cosine, linear, constant or
// warmup-stable-decay (WSD) schedule.
#pragma once

#include "config/engine_settings.h"

// A run may be resumed with a different train.steps. This is the schedule's state at the last such
// change. The schedule continues from that state to the new last step, so the learning rate does
// not jump. A zeroed struct is the start of a run.
typedef struct {
    int64_t step;       // not counting the steps of the indexer's warm-up
    double lr_fraction; // the learning rate as a fraction of optimizer.lr
    bool is_warm;       // the warm-up is over, and a longer run does not restart it
} ScheduleState;

// `step` counts from 1. While only the sparse-attention indexer trains (its warm-up), the rate is
// indexer.warmup_lr and the main schedule is paused.
double learning_rate_at(const EngineSettings *settings, ScheduleState start, int64_t step);

// Continues the schedule from `start`, and returns its state after `step`.
ScheduleState schedule_position(const EngineSettings *settings, ScheduleState start, int64_t step);
