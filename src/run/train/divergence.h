// Tells a run whose loss has blown up from one whose loss is only noisy.
#pragma once

#include <stdbool.h>
#include <stdint.h>

// All zeros has seen no step.
typedef struct {
    int64_t steps; // that it has seen
    double mean;   // a moving average of the loss
    // A loss above the first is far above the lowest that the average has been. The second is the
    // same from averages of a full window alone, which cannot be low by chance; 0 until there is
    // one.
    double limit, mean_limit;
    int64_t high_in_a_row; // the last steps, whose loss or average was above its limit
} Divergence;

// `loss` is a step's, in nats for each token, and finite.
void divergence_add(Divergence *divergence, double loss);

// The last `steps` were high, and so is the average: this is more than a few hard batches.
bool divergence_has_lasted(const Divergence *divergence, int64_t steps);

// Whether a loss on other data shows the weights to be broken. Overfitting raises it too, so it has
// to be many times that of guessing among the tokens, or not finite.
bool divergence_shows_in(const Divergence *divergence, double loss, int64_t vocab_size);
