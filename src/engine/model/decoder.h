// Inference with a KV cache: prefill and decoding of one sequence, on one rank.
#pragma once

#include "engine/model/model.h"

typedef struct {
    Model *model;
    int64_t capacity; // the most tokens that the KV cache holds
    KvCache *caches;  // one for each layer
} Decoder;

// The KV cache is allocated in the device's arena, and lives as long as the arena.
Decoder decoder_create(Model *model, int64_t capacity);
void decoder_free(Decoder *decoder);

// Runs a forward pass of every possible shape on a dry-run device, which computes nothing but
// records the peak memory.
void decoder_dry_run(Decoder *decoder);

// Runs the tokens at `positions`, and writes the logits of the next token. The KV cache must hold
// all earlier positions. Cached positions from positions.first on are replaced or discarded.
void decoder_forward(Decoder *decoder, const int32_t *sequence, Range positions, float *logits);
