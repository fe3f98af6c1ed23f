// What TensorBoard shows of a run.
#pragma once

#include "config/recipe.h"
#include "run/log/metrics.h"

// Each adds one record.
void tags_add_step(Bytes *buffer, const StepMetrics *metrics);
void tags_add_recipe(Bytes *buffer, const Recipe *recipe, int64_t step);
