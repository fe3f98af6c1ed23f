// What the two forms of attention share.
#pragma once

#include "engine/backend/ref/internal.h"

static inline double dot(Tensor a, int64_t a_row, Tensor b, int64_t b_row, int64_t count) {
    double sum = 0;
    for (int64_t j = 0; j < count; j++)
        sum += get(a, a_row, j) * get(b, b_row, j);
    return sum;
}

// How many keys query t attends to, and which is the i-th.
static inline int64_t count_keys(Tensor selection, const CausalMask *causal_mask, int64_t t) {
    if (!tensor_present(selection))
        return causal_mask_token(causal_mask, t) + 1 - causal_mask_start(causal_mask, t);
    int64_t count = 0;
    while (count < selection.cols && *index_at(selection, t, count) >= 0)
        count++;
    return count;
}

static inline int64_t key_at(Tensor selection, const CausalMask *causal_mask, int64_t t,
                             int64_t i) {
    return tensor_present(selection) ? *index_at(selection, t, i)
                                     : causal_mask_start(causal_mask, t) + i;
}

// In place. Returns the logsumexp.
static inline double softmax(double *values, int64_t count) {
    double largest = -INFINITY, sum = 0;
    for (int64_t i = 0; i < count; i++)
        largest = fmax(largest, values[i]);
    for (int64_t i = 0; i < count; i++)
        sum += exp(values[i] - largest);
    for (int64_t i = 0; i < count; i++)
        values[i] = exp(values[i] - largest) / sum;
    return largest + log(sum);
}
