// Runs a model forward on one rank, a few tokens of one sequence at a time. Absorbed attention
// needs only each earlier token's latent, so that and the indexer's key are all that is kept.
#pragma once

#include "engine/model/model.h"

typedef struct {
    Model *model;
    int64_t capacity; // tokens
    KvCache *caches;  // one for each layer
} Decoder;

// Its caches last as long as the device's arena.
Decoder decoder_create(Model *model, int64_t capacity);
void decoder_free(Decoder *decoder);

// On a dry device: takes the most memory that decoding can.
void decoder_rehearse(Decoder *decoder);

// Reads the sequence's tokens at `places`, after all those before them, and writes the logits that
// follow the last. Whatever was read at those places or later is forgotten.
void decoder_read(Decoder *decoder, const int32_t *sequence, Range places, float *logits);
