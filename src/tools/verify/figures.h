// What a run's lines of metrics come to.
#pragma once

#include "config/recipe.h"
#include "tools/verify/values.h"

enum { TIMED_STEPS = 20, MEAN_STEPS = 10 };

// Without lines, the counts are 0 and the rest NaN.
typedef struct {
    int64_t steps, skipped, nan_steps; // the last have a loss or a norm that is not finite
    double first_lm, last_lm, first_mtp, last_mtp, held_out;
    double step_time_s, flops_per_token; // means of the last MEAN_STEPS
    int64_t peak_bytes;
} RunFigures;

RunFigures run_figures(const json_t *lines, const Recipe *recipe);

// The first line that has a held-out loss, or NULL.
const json_t *first_held_out(const json_t *lines);

double tokens_per_s(const Recipe *recipe, double step_time_s);
double tflops_per_device(double flops_per_token, double rate, double devices);

// Fails unless the steps count from 1, and each one's rates follow from its time and the recipe.
bool metrics_check(const json_t *lines, const Recipe *recipe, double devices, Error *error);

// The largest relative difference in a loss or the norm, from step `first` on. Infinite if one run
// lacks a step of the other's.
double metrics_distance(const json_t *a, const json_t *b, size_t first);
