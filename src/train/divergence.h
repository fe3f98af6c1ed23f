// Tells a run whose loss has blown up from one whose loss is only noisy.
#pragma once

#include <stdbool.h>
#include <stdint.h>

// All zeros has seen no step.
typedef struct {
    int64_t steps;         // that it has seen
    double mean;           // a moving average of the loss
    double limit;          // a loss above it is far above the lowest that average has been
    int64_t high_in_a_row; // the last steps, whose loss was above the limit
} Divergence;

// `loss` is a step's, in nats for each token, and finite.
void divergence_add(Divergence *divergence, double loss);

// The average too is above the limit, so this is more than one hard batch.
bool divergence_is_sustained(const Divergence *divergence);

// Whether a loss on other data shows the weights to be broken. Overfitting raises it too, so it has
// to be many times that of guessing among the tokens, or not finite.
bool divergence_shows_in(const Divergence *divergence, double loss, int64_t vocab_size);
