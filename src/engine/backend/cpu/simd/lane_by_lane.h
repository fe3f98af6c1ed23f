// Compression for instruction sets that have none. Included once VecI is defined.
#pragma once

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
