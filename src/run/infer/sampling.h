// Chooses the next token from its logits.
#pragma once

#include <stdint.h>

typedef struct {
    double temperature; // 0 takes the likeliest token, and of equals the first
    int64_t top_k;      // 0 for all
    double top_p;       // the fewest of those that have this share of their probability
    double min_p;       // and of those, the ones at least this likely beside the likeliest
} Sampling;

// Makes each token that is among `ids` less likely, by a `penalty` above 1.
void penalize_repetition(float *logits, int64_t count, const int32_t *ids, int64_t id_count,
                         double penalty);

// `bits` is a random draw. Returns -1 if a logit is not finite.
int32_t sample_token(const Sampling *sampling, const float *logits, int64_t count, uint64_t bits);

// From which each prompt's draws are keyed by its number.
uint64_t sampling_key(uint64_t seed);
