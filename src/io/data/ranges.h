// A set of token or document numbers, kept as ranges, that can be counted through in order.
#pragma once

#include "base/util.h"

typedef struct {
    Range numbers;
    int64_t before; // how many the earlier ranges have
} CountedRange;

// All zeros is the empty set.
typedef struct {
    CountedRange *items;
    size_t count;
    int64_t total;
} Ranges;

// Ranges may be added in any order, and may overlap. The set can be read once it is sorted.
void ranges_add(Ranges *ranges, Range numbers);
void ranges_sort(Ranges *ranges);
void ranges_free(Ranges *ranges);

// The numbers of `all` that are in neither set.
Ranges ranges_remainder(Range all, const Ranges *a, const Ranges *b);

// The set's number at `index`, and those that follow it without a gap, up to `most` in all.
Range ranges_run(const Ranges *ranges, int64_t index, int64_t limit);

uint64_t ranges_hash(const Ranges *ranges, uint64_t seed);

// Binary search in an array of structs that are sorted by an int64_t field. Returns the index of
// the last item whose field is at most `value`, or 0. `first_key` points at the first item's field.
static inline size_t find_last_at_most(const int64_t *first_key, size_t item_size, size_t count,
                                       int64_t value) {
    size_t low = 0, high = count;
    while (high - low > 1) {
        const size_t middle = (low + high) / 2;
        *(first_key[middle * (item_size / sizeof *first_key)] <= value ? &low : &high) = middle;
    }
    return low;
}
