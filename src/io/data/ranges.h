// A set of token positions or document indices, stored as ranges and indexable in sorted order.
#pragma once

#include "base/util.h"

typedef struct {
    Range numbers;
    int64_t before; // the total size of the earlier ranges
} CountedRange;

// A zeroed struct is the empty set.
typedef struct {
    CountedRange *items;
    size_t count;
    int64_t total;
} Ranges;

// Ranges may be added in any order, and may overlap. Sort the set before reading it.
void ranges_add(Ranges *ranges, Range numbers);
void ranges_sort(Ranges *ranges);
void ranges_free(Ranges *ranges);

// Returns the members of `all` that are in neither `a` nor `b`.
Ranges ranges_remainder(Range all, const Ranges *a, const Ranges *b);

// Returns a range of at most `limit` consecutive values, starting at the set's `index`-th member.
Range ranges_contiguous(const Ranges *ranges, int64_t index, int64_t limit);

uint64_t ranges_hash(const Ranges *ranges, uint64_t seed);

// Binary-searches structs that are sorted by an int64_t key. `first_key` points to the first item's
// key. Returns the index of the last item whose key is at most `value`, or 0.
static inline size_t find_last_at_most(const int64_t *first_key, size_t item_size, size_t count,
                                       int64_t value) {
    size_t low = 0, high = count;
    while (high - low > 1) {
        const size_t middle = (low + high) / 2;
        *(first_key[middle * (item_size / sizeof *first_key)] <= value ? &low : &high) = middle;
    }
    return low;
}
