// A micro-batch of sequences in host memory, which is all that the data and the engine share.
#pragma once

#include <stdint.h>

enum { NO_TARGET = -1, PADDING = -1 };

// Each array is [sequences * seq_len].
typedef struct {
    int64_t sequences, seq_len;
    int32_t *ids;
    int32_t *targets;   // the token to predict after each, or NO_TARGET
    int32_t *positions; // a 0 starts a document, as does the start of a sequence; or PADDING

    // From batch_find_documents(). A padding token is a document of its own.
    int32_t *starts, *real;
    int32_t *shifted, *picked; // what batch_shift() and batch_pick() last returned
} Batch;

Batch batch_create(int64_t sequences, int64_t seq_len);
void batch_free(Batch *batch);

// Sequence `index` alone, sharing the batch's memory.
Batch batch_sequence(const Batch *batch, int64_t index);

void batch_find_documents(Batch *batch);

// `values` from `places` further on in the same document, and `vacant` where it has ended.
const int32_t *batch_shift(const Batch *batch, const int32_t *values, int64_t offset, int32_t fill);

// A supply of sequences, any of which can be fetched at any time.
typedef struct {
    // Fills in the ids, targets and positions of `out`, a batch of one.
    void (*fetch)(const void *context, int64_t index, const Batch *out);
    const void *context;
} SequenceSource;
