// A global batch, and its division into micro-batches, which go to the data-parallel ranks in turn.
#pragma once

#include "engine/model/micro_batch.h"

typedef struct {
    SequenceSource source;
    int64_t first, count; // the range of the source's sequences
    int64_t step;         // determines the sparse-attention phase and the random key
    // As in StepContext: whether to compute gradients, and MXFP8 quantization statistics.
    bool computes_grads, collects_mx_stats;
    LogitSink sink;
} GlobalBatch;

// The number of micro-batches that each data-parallel rank runs. The last may be padded, so that
// its shapes and memory stay as planned.
int64_t global_batch_micro_batches(const GlobalBatch *batch, const Model *model);

// Reads this rank's micro-batch `micro` into `out`. Returns the index of its first sequence.
int64_t global_batch_fetch(const GlobalBatch *batch, const Model *model, int64_t micro, Batch *out);

// Counts the tokens of the whole global batch, using `buffer` for the micro-batches. Every rank
// must call it.
BatchCounts global_batch_counts(const GlobalBatch *batch, const Model *model, Batch *buffer);
