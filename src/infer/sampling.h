// Chooses the next token from its logits.
#pragma once

#include <stdint.h>

typedef struct {
    double temperature; // 0 takes the likeliest token, and of equals the first
    int64_t top_k;      // 0 for all
    double top_p;       // the fewest of those that have this share of their probability
} Sampling;

// `bits` is a random draw. Returns -1 if a logit is not finite.
int32_t sample_token(const Sampling *sampling, const float *logits, int64_t count, uint64_t bits);

// From which each prompt's draws are keyed by its number.
uint64_t sampling_key(uint64_t seed);
