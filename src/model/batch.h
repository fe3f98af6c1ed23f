// A micro-batch of sequences, in host memory.
#pragma once

#include <stdint.h>

enum { NO_TARGET = -1 };

// Each array is [sequences * seq_len].
typedef struct {
    int64_t sequences, seq_len;
    int32_t *ids;
    int32_t *targets;   // the token to predict after each, or NO_TARGET
    int32_t *positions; // a 0 starts a document, and so does the start of a sequence
    int32_t *starts;    // the first token of each one's document, from batch_find_documents()
} Batch;

Batch batch_create(int64_t sequences, int64_t seq_len);
void batch_free(Batch *batch);

// Sequence `index` alone, sharing the batch's memory.
Batch batch_sequence(const Batch *batch, int64_t index);

void batch_find_documents(Batch *batch);
int64_t batch_count_targets(const Batch *batch);
