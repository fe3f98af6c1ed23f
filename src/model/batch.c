#include "model/batch.h"

#include <stdlib.h>

#include "base/util.h"

Batch batch_create(int64_t sequences, int64_t seq_len) {
    const int64_t tokens = sequences * seq_len;
    int32_t *memory = allocate(4 * (size_t)tokens, sizeof *memory);
    return (Batch){sequences,          seq_len, memory, memory + tokens, memory + 2 * tokens,
                   memory + 3 * tokens};
}

void batch_free(Batch *batch) {
    free(batch->ids);
    *batch = (Batch){0};
}

Batch batch_sequence(const Batch *batch, int64_t index) {
    const int64_t first = index * batch->seq_len;
    return (Batch){1,
                   batch->seq_len,
                   batch->ids + first,
                   batch->targets + first,
                   batch->positions + first,
                   batch->starts + first};
}

void batch_find_documents(Batch *batch) {
    for (int64_t t = 0; t < batch->sequences * batch->seq_len; t++) {
        const bool starts = t % batch->seq_len == 0 || batch->positions[t] == 0;
        batch->starts[t] = starts ? (int32_t)t : batch->starts[t - 1];
    }
}

int64_t batch_count_targets(const Batch *batch) {
    int64_t count = 0;
    for (int64_t t = 0; t < batch->sequences * batch->seq_len; t++)
        count += batch->targets[t] != NO_TARGET;
    return count;
}
