// A supply of sequences, any of which can be fetched at any time.
#pragma once

#include "engine/model/batch.h"

typedef struct {
    // Fills in the ids, targets and positions of `out`, a batch of one.
    void (*fetch)(const void *context, int64_t index, const Batch *out);
    const void *context;
} SequenceSource;
