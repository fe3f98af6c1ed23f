// What TensorBoard shows of a run.
#pragma once

#include "config/recipe.h"
#include "train/metrics.h"

// Each adds one record.
void tags_add_step(Buffer *buffer, const StepMetrics *metrics);
void tags_add_recipe(Buffer *buffer, const Recipe *recipe, int64_t step);
