// The causal mask of the attention ops, for sequences of packed documents.
#pragma once

#include "engine/backend/tensor.h"

// The keys always cover whole sequences, and key i belongs to token i. A query attends from the
// start of its document up to its own token. The queries may cover only one or two runs of
// consecutive tokens in each sequence, as under context parallelism. Their rows are in token order.
typedef struct {
    Tensor starts;         // I32, a row for each query: the first token of its document
    int64_t seq_len;       // a document starts at every multiple of this
    int64_t run_len;       // 0 if every token has a query
    int64_t run_starts[2]; // positions in a sequence; the second is 0 if there is one run
} CausalMask;

HOST_DEVICE int64_t causal_mask_run_len(const CausalMask *s) {
    return s->run_len ? s->run_len : s->seq_len;
}

// The number of runs in one sequence.
HOST_DEVICE int64_t causal_mask_runs(const CausalMask *s) {
    return s->run_starts[1] ? 2 : 1;
}

HOST_DEVICE int64_t causal_mask_queries(const CausalMask *s) {
    return causal_mask_runs(s) * causal_mask_run_len(s);
}

HOST_DEVICE int64_t causal_mask_sequences(const CausalMask *s) {
    return s->starts.rows / causal_mask_queries(s);
}

// The token that the query in `row` belongs to.
HOST_DEVICE int64_t causal_mask_token(const CausalMask *s, int64_t row) {
    if (!s->run_len)
        return row;
    const int64_t place = row % causal_mask_queries(s);
    return row / causal_mask_queries(s) * s->seq_len + s->run_starts[place >= s->run_len] +
           place % s->run_len;
}

// The first key that the query in `row` attends to. It reads device memory, so it is for back ends.
HOST_DEVICE int64_t causal_mask_start(const CausalMask *s, int64_t row) {
    return *(const int32_t *)tensor_at(s->starts, row, 0);
}
