// Samples the next token from its logits, with temperature, top-k, top-p and min-p.
#pragma once

#include <stdint.h>

typedef struct {
    double temperature; // 0 is greedy decoding, with ties going to the lowest id
    int64_t top_k;      // 0 for no limit
    double top_p;       // nucleus sampling, applied after top-k
    double min_p;       // drops tokens below this fraction of the highest probability
} SamplingParams;

// Applies a repetition penalty once to each token in `ids`. Above 1, it makes them less likely.
void penalize_repetition(float *logits, int64_t count, const int32_t *ids, int64_t id_count,
                         double penalty);

// `bits` is a uniform random number. Returns -1 if a logit is not finite.
int32_t sample_token(const SamplingParams *sampling, const float *logits, int64_t count,
                     uint64_t bits);

// Returns the root RNG key. Each prompt's key is derived from it and the prompt's index.
uint64_t sampling_key(uint64_t seed);
