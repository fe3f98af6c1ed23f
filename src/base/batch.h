// A micro-batch of sequences in host memory. It is the only type that the data loader and the
// engine share.
#pragma once

#include <stdint.h>

enum { NO_TARGET = -1, PADDING = -1 };

// Each array is [sequences * seq_len].
typedef struct {
    int64_t sequences, seq_len;
    int32_t *ids;
    int32_t *targets;   // the next token to predict, or NO_TARGET
    int32_t *positions; // position ids, or PADDING; id 0 or a new sequence starts a document

    // batch_find_documents() fills in the index at which each token's document starts, and the
    // token mask, which is 0 for padding. Each padding token counts as a document.
    int32_t *starts, *token_mask;
    int32_t *shifted, *picked; // batch_shift()'s result, and a buffer for one rank's tokens
} Batch;

Batch batch_create(int64_t sequences, int64_t seq_len);
void batch_free(Batch *batch);

// A view of sequence `index`, which shares the batch's memory.
Batch batch_sequence(const Batch *batch, int64_t index);

void batch_find_documents(Batch *batch);

// Shifts `values` left by `offset` tokens within each document, and pads each end with `fill`.
const int32_t *batch_shift(const Batch *batch, const int32_t *values, int64_t offset, int32_t fill);

// A dataset of sequences with random access.
typedef struct {
    // Fills in the ids, targets and positions of `out`, a batch of one sequence.
    void (*fetch)(const void *context, int64_t index, const Batch *out);
    const void *context;
} SequenceSource;
