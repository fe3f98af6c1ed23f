// The learning rate: a linear warm-up, then the recipe's decay.
#pragma once

#include "config/recipe.h"

// `step` counts from 1 to `steps`.
double learning_rate(const OptimizerSettings *settings, int64_t step, int64_t steps);
