// `moxie eval`: computes a trained model's loss on a dataset, under any parallel layout.
#pragma once

#include "config/recipe.h"
#include "engine/comm/job.h"

typedef struct {
    double loss;               // in nats per token
    int64_t tokens, sequences; // `tokens` excludes tokens masked from the loss
} Evaluation;

// Every rank must call this. It evaluates the run's validation split if `held_out` is set, and
// otherwise all the data.
bool evaluate(Evaluation *result, Recipe *recipe, bool held_out, Job *job, const Notes *notes,
              Error *error);
