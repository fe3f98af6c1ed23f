// Partial loads and stores for instruction sets without masks. Included once Vec is defined.
#pragma once

// The first `halves` 16-bit units of a vector, the rest zero. Touches no other memory.
static inline Vec vec_load_halves(const void *from, int64_t halves) {
    Vec value = {0};
    memcpy(&value, from, (size_t)halves * 2);
    return value;
}

static inline void vec_store_halves(void *to, Vec value, int64_t halves) {
    memcpy(to, &value, (size_t)halves * 2);
}
