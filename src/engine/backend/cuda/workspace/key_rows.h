// Workspace for a gradient of keys that repeats bit for bit. Each query of a chunk writes a row for
// each key that it attends to, and sum_dk_partials() adds them up in the order of the queries.
#pragma once

#ifdef __cplusplus
extern "C" {
#endif

#include "engine/backend/cuda/cuda.h"

// A query's slots number the keys that it attends to. This is the most that any has.
ANYWHERE int64_t max_slots(const Tensor *selection, const CausalMask *causal_mask) {
    return tensor_present(*selection) ? min_i64(selection->cols, causal_mask->seq_len)
                                      : causal_mask->seq_len;
}

// The shape alone. Row query * slots + slot is of that pair, counting from the chunk's first query.
// For BF16 keys the rows are packed into I16; see kernels/dk_partials.cuh.
static inline Tensor dk_partials_like(Tensor keys, int64_t queries, int64_t slots) {
    const int64_t cols = round_up(keys.cols, 8);
    const Tensor rows = {NULL, keys.dtype == DTYPE_BF16 ? DTYPE_I16 : DTYPE_F32, queries * slots,
                         cols, cols};
    return rows;
}

#ifdef __cplusplus
}
#endif
