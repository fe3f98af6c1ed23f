// Deterministic dK needs no atomics: each query of a chunk writes one partial row for each key that
// it attends to, and sum_dk_partials() adds those rows in query order.
#pragma once

#ifdef __cplusplus
extern "C" {
#endif

#include "engine/backend/cuda/cuda.h"

// A slot is an index into the list of keys that a query attends to. Returns the longest such list.
ANYWHERE int64_t max_slots(const Tensor *selection, const CausalMask *causal_mask) {
    return tensor_present(*selection) ? min_i64(selection->cols, causal_mask->seq_len)
                                      : causal_mask->seq_len;
}

// Returns the shape of the partials, with no data. Their rows are indexed by [query, slot]. For
// BF16 keys they are packed into I16; see kernels/sparse.cuh.
static inline Tensor dk_partials_like(Tensor keys, int64_t queries, int64_t slots) {
    const int64_t cols = round_up(keys.cols, 8);
    const Tensor rows = {NULL, keys.dtype == DTYPE_BF16 ? DTYPE_I16 : DTYPE_F32, queries * slots,
                         cols, cols};
    return rows;
}

#ifdef __cplusplus
}
#endif
