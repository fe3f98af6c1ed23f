// A global batch, dealt in micro-batches to the data ranks in turn.
#pragma once

#include "base/batch.h"
#include "engine/model/batch.h"
#include "engine/model/model.h"

typedef struct {
    SequenceSource source;
    int64_t first, count; // which of its sequences
    const Model *model;
    Batch *micro; // where each is fetched to
} Feed;

// That each data rank runs. The last may be padded, which keeps its shapes and its memory as
// planned.
int64_t feed_micro_batches(const Feed *feed);

// Returns the place of its first sequence in the global batch.
int64_t feed_fetch(const Feed *feed, int64_t micro);

// Collective: over the whole global batch.
BatchCounts feed_counts(const Feed *feed);
