// Writes TensorBoard event files: Event protocol buffers in TFRecord framing.
#pragma once

#include "config/recipe.h"
#include "run/log/metrics.h"

extern const LogFormat EVENT_FORMAT;

// Each of these appends one TFRecord to the buffer: a step's metrics as scalar summaries, or the
// recipe as a text summary.
void events_add_step(Bytes *buffer, const StepMetrics *metrics);
void events_add_recipe(Bytes *buffer, const Recipe *recipe, int64_t step);
