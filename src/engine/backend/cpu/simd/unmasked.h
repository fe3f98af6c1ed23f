// Partial loads, stores and compression for the instruction sets that have no mask operations.
#pragma once

#include <string.h>

#include "engine/backend/cpu/simd/types.h"

// Loads the first `halves` 16-bit units of a vector and zeroes the rest. It reads no other memory.
static inline Vec vec_load_halves(const void *from, int64_t halves) {
    Vec value = {0};
    memcpy(&value, from, (size_t)halves * 2);
    return value;
}

static inline void vec_store_halves(void *to, Vec value, int64_t halves) {
    memcpy(to, &value, (size_t)halves * 2);
}

// Stores the lanes of `a` and `b` where `kept` is set, packed together, and returns their number.
// It may write a whole vector to each destination.
static inline int64_t vec_compress(VecI kept, int32_t *a_to, VecI a, int32_t *b_to, VecI b) {
    int64_t count = 0;
    for (int i = 0; i < LANES; i++) {
        a_to[count] = a[i];
        b_to[count] = b[i];
        count -= kept[i];
    }
    return count;
}
