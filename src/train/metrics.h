// metrics.jsonl: one line of JSON for each step.
#pragma once

#include "model/tally.h"

typedef struct {
    int64_t step;
    Losses losses;
    double grad_norm, lr;
    double step_time_s, tokens_per_s, model_tflops_per_device;
    int64_t tokens, skipped_steps;
    int64_t peak_bytes, bytes_sent; // the most of any rank
    bool skipped, validated;
    double val_loss;
    const int64_t *expert_load; // [moe_layers, experts]
    int64_t moe_layers, experts;
    char *numerics;            // JSON, or NULL
    const StringList *caveats; // why the run is not train-equivalent
} StepMetrics;

typedef struct {
    char *path;
    int fd;
    int64_t size;
} MetricsFile;

// Keeps the lines up to `last_step`, and drops what a killed run wrote after its checkpoint.
bool metrics_open(MetricsFile *file, const char *folder, int64_t last_step, Error *error);
bool metrics_append(MetricsFile *file, const StepMetrics *metrics, Error *error);
bool metrics_sync(MetricsFile *file, Error *error);
void metrics_close(MetricsFile *file);
