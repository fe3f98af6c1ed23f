// Partial loads, stores and compression for the instruction sets that have no mask operations.
#pragma once

#include <string.h>

#include "engine/backend/cpu/simd/types.h"

// The first `halves` 16-bit units of a vector, the rest zero. Touches no other memory.
static inline Vec vec_load_halves(const void *from, int64_t halves) {
    Vec value = {0};
    memcpy(&value, from, (size_t)halves * 2);
    return value;
}

static inline void vec_store_halves(void *to, Vec value, int64_t halves) {
    memcpy(to, &value, (size_t)halves * 2);
}

// Stores the lanes of `a` and of `b` where `kept` is set, side by side. Returns how many. It may
// write a whole vector to each.
static inline int64_t vec_compress(VecI kept, int32_t *a_to, VecI a, int32_t *b_to, VecI b) {
    int64_t count = 0;
    for (int i = 0; i < LANES; i++) {
        a_to[count] = a[i];
        b_to[count] = b[i];
        count -= kept[i];
    }
    return count;
}
