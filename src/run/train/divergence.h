// Detects a loss that has diverged, as opposed to one that is only noisy.
#pragma once

#include <stdbool.h>
#include <stdint.h>

// Zero-initialize this struct before the first step.
typedef struct {
    int64_t steps;
    double mean; // a moving average of the loss
    // A step counts as high if its loss exceeds `limit`, or if `mean` exceeds `mean_limit`. Both
    // limits are the lowest moving average so far plus a margin, but `mean_limit` ignores the noisy
    // averages of the first steps, and is 0 until 32 steps have been averaged.
    double limit, mean_limit;
    int64_t high_in_a_row; // consecutive steps that counted as high
} Divergence;

// `loss` is one step's loss in nats per token. It must be finite.
void divergence_add(Divergence *divergence, double loss);

// Whether the last `steps` steps were all high and the moving average is above `limit`.
bool divergence_has_lasted(const Divergence *divergence, int64_t steps);

// Whether a validation loss shows that the weights are broken. Overfitting raises that loss too, so
// this is true only if the loss is not finite, or exceeds both `limit` and ten times the loss of a
// uniform prediction.
bool divergence_in_val_loss(const Divergence *divergence, double loss, int64_t vocab_size);
