// TensorBoard's event files: protocol buffers of the type Event, in TFRecord's frames.
#pragma once

#include "config/recipe.h"
#include "run/log/metrics.h"

extern const LogFormat EVENT_FORMAT;

// Each adds one record.
void events_add_step(Bytes *buffer, const StepMetrics *metrics);
void events_add_recipe(Bytes *buffer, const Recipe *recipe, int64_t step);
