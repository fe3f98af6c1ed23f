// A trained model's loss on some data, under any layout.
#pragma once

#include "config/recipe.h"
#include "engine/comm/job.h"

typedef struct {
    double loss;               // nats for each token
    int64_t tokens, sequences; // the first counts only targets
} Evaluation;

// Collective. With `held_out` it is of what training validates on, and else of all the data.
bool evaluate(Evaluation *result, Recipe *recipe, bool held_out, Job *job, const Notes *notes,
              Error *error);
