#include "engine/model/batch.h"

#include <stdlib.h>

#include "base/util.h"

Batch batch_create(int64_t sequences, int64_t seq_len) {
    const int64_t n = sequences * seq_len;
    int32_t *all = allocate(7 * (size_t)n, sizeof *all);
    return (Batch){sequences,   seq_len,     all,         all + n,    all + 2 * n,
                   all + 3 * n, all + 4 * n, all + 5 * n, all + 6 * n};
}

void batch_free(Batch *batch) {
    free(batch->ids);
    *batch = (Batch){0};
}

Batch batch_sequence(const Batch *batch, int64_t index) {
    const int64_t first = index * batch->seq_len;
    return (Batch){.sequences = 1,
                   .seq_len = batch->seq_len,
                   .ids = batch->ids + first,
                   .targets = batch->targets + first,
                   .positions = batch->positions + first};
}

void batch_find_documents(Batch *batch) {
    for (int64_t first = 0; first < batch->sequences * batch->seq_len; first += batch->seq_len) {
        for (int64_t t = first, start = first; t < first + batch->seq_len; t++) {
            const int32_t position = batch->positions[t];
            batch->real[t] = position != PADDING;
            batch->starts[t] = (int32_t)(position <= 0 ? t : start);
            start = position == PADDING ? t + 1 : position <= 0 ? t : start;
        }
    }
}

const int32_t *batch_shift(const Batch *batch, const int32_t *values, int64_t places,
                           int32_t vacant) {
    const int64_t tokens = batch->sequences * batch->seq_len;
    for (int64_t t = 0; t < tokens; t++) {
        const bool within = t + places < tokens && batch->starts[t + places] == batch->starts[t];
        batch->shifted[t] = within ? values[t + places] : vacant;
    }
    return batch->shifted;
}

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
