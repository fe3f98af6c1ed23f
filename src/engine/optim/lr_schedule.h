// The learning rate: a linear warm-up, then the recipe's decay.
#pragma once

#include "config/engine_settings.h"

// Where the schedule stood when the run's length was last changed. It goes on from there to the new
// last step, so the rate does not jump. All zeros is the start of a run.
typedef struct {
    int64_t step; // of the schedule, which does not count the indexer's warm-up
    double share; // of the peak rate
    bool is_warm; // the warm-up is over, and does not come back
} ScheduleStart;

// `step` counts from 1 to `steps`.
double learning_rate(const OptimizerSettings *settings, int64_t step, int64_t steps);

// The indexer's warm-up has a rate of its own, and the schedule waits for it.
double learning_rate_at(const EngineSettings *settings, ScheduleStart start, int64_t step);

// Where the schedule of `recipe` from `start` stands after `step`.
ScheduleStart schedule_position(const EngineSettings *settings, ScheduleStart start, int64_t step);
