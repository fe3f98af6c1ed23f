// Which keys each query of an attention op may see.
#pragma once

#include "engine/backend/tensor.h"

// Keys are of whole sequences, and are numbered as their tokens are. A query sees them from the
// start of its document up to its own token. Queries may be of only one or two runs of tokens in
// each sequence; their rows are in the order of their tokens.
typedef struct {
    Tensor starts;         // I32, a row for each query: the first token of its document
    int64_t seq_len;       // a document starts at every multiple of this
    int64_t run_len;       // 0 if every token has a query
    int64_t run_starts[2]; // within a sequence; the second is 0 if there is one run
} CausalMask;

ANYWHERE int64_t causal_mask_run_len(const CausalMask *s) {
    return s->run_len ? s->run_len : s->seq_len;
}

// These two are of one sequence.
ANYWHERE int64_t causal_mask_runs(const CausalMask *s) {
    return s->run_starts[1] ? 2 : 1;
}

ANYWHERE int64_t causal_mask_queries(const CausalMask *s) {
    return causal_mask_runs(s) * causal_mask_run_len(s);
}

ANYWHERE int64_t causal_mask_sequences(const CausalMask *s) {
    return s->starts.rows / causal_mask_queries(s);
}

ANYWHERE int64_t causal_mask_token(const CausalMask *s, int64_t row) {
    if (!s->run_len)
        return row;
    const int64_t place = row % causal_mask_queries(s);
    return row / causal_mask_queries(s) * s->seq_len + s->run_starts[place >= s->run_len] +
           place % s->run_len;
}

// For back ends, which alone read tensors.
ANYWHERE int64_t causal_mask_start(const CausalMask *s, int64_t row) {
    return *(const int32_t *)tensor_at(s->starts, row, 0);
}
