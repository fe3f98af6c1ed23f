// What the model derives from a batch: a rank's own tokens, and the counts that losses divide by.
#pragma once

#include "base/batch.h"
#include "config/engine_settings.h"
#include "engine/backend/causal_mask.h"

// `values` of only the tokens in those runs.
const int32_t *batch_pick(const Batch *batch, const int32_t *values, const CausalMask *runs);

// What the losses divide by.
typedef struct {
    int64_t targets[1 + MAX_MTP_DEPTH]; // of the next token, then of each depth
    int64_t tokens, documents;          // without padding
} BatchCounts;

void batch_add_counts(const Batch *batch, int64_t mtp_depth, BatchCounts *counts);
