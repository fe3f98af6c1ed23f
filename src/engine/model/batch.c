#include "engine/model/batch.h"

#include <stdlib.h>

#include "base/util.h"

const int32_t *batch_pick(const Batch *batch, const int32_t *values, const CausalMask *runs) {
    const int64_t length = causal_mask_run_len(runs);
    for (int64_t row = 0; row < batch->sequences * causal_mask_queries(runs); row += length)
        memcpy(batch->picked + row, values + causal_mask_token(runs, row),
               (size_t)length * sizeof *values);
    return batch->picked;
}

void batch_add_counts(const Batch *batch, int64_t mtp_depth, BatchCounts *counts) {
    const int64_t tokens = batch->sequences * batch->seq_len;
    for (int64_t depth = 0; depth <= mtp_depth; depth++) {
        const int32_t *targets = batch_shift(batch, batch->targets, depth, NO_TARGET);
        for (int64_t t = 0; t < tokens; t++)
            counts->targets[depth] += targets[t] != NO_TARGET;
    }
    for (int64_t t = 0; t < tokens; t++) {
        counts->tokens += batch->real[t];
        counts->documents += batch->real[t] && batch->starts[t] == t;
    }
}
