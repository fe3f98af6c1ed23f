// Detects a loss that has diverged, as opposed to one that is only noisy.
#pragma once

#include <stdbool.h>
#include <stdint.h>

// All zeros is the state before the first step.
typedef struct {
    int64_t steps;
    double mean; // a moving average of the loss
    // A step's loss is high above `limit`: the lowest moving average so far, plus a margin. The
    // average is high above `mean_limit`, which counts only full windows and is 0 until there is
    // one.
    double limit, mean_limit;
    int64_t high_in_a_row; // consecutive steps whose loss or average was high
} Divergence;

// `loss` is one step's loss in nats per token. It must be finite.
void divergence_add(Divergence *divergence, double loss);

// Whether the last `steps` steps and the average are high, which a few hard batches cannot explain.
bool divergence_has_lasted(const Divergence *divergence, int64_t steps);

// Whether a validation loss shows that the weights are broken. Overfitting raises that loss too, so
// it must be many times the loss of a uniform prediction, or not finite.
bool divergence_shows_in(const Divergence *divergence, double loss, int64_t vocab_size);
