// Summarizes and checks a run's metrics. `lines` is a JSON array with one object per step.
#pragma once

#include "config/recipe.h"
#include "tools/verify/values.h"

enum { TIMED_STEPS = 20, MEAN_STEPS = 10 };

// For a run with no steps, the counts are 0 and the other figures are NaN.
typedef struct {
    int64_t steps, skipped, nan_steps; // a NaN step has a non-finite loss or gradient norm
    double first_lm, last_lm, first_mtp, last_mtp, held_out; // losses
    double step_time_s, flops_per_token;                     // means over the last MEAN_STEPS steps
    int64_t peak_bytes;
} RunFigures;

RunFigures run_figures(const json_t *lines, const Recipe *recipe);

// Returns the first line that has a held-out loss, or NULL.
const json_t *first_held_out(const json_t *lines);

double tokens_per_s(const Recipe *recipe, double step_time_s);
double tflops_per_device(double flops_per_token, double rate, double devices);

// Fails unless the steps count from 1 and their throughput matches their step time and the recipe.
bool metrics_check(const json_t *lines, const Recipe *recipe, double devices, Error *error);

// Returns the largest relative difference between two runs in a loss or the gradient norm, from
// step `first` on. It is infinite if the runs have different lengths.
double metrics_distance(const json_t *a, const json_t *b, size_t first);
