// The learning rate: a linear warm-up, then the recipe's decay.
#pragma once

#include "config/recipe.h"

// `step` counts from 1 to `steps`.
double learning_rate(const OptimizerSettings *settings, int64_t step, int64_t steps);

// The indexer's warm-up has a rate of its own, and the schedule waits for it.
double recipe_learning_rate(const Recipe *recipe, int64_t step);
