#include "io/data/ranges.h"

#include <stdlib.h>
#include <xxhash.h>

void ranges_add(Ranges *ranges, Range numbers) {
    if (numbers.count <= 0)
        return;
    ranges->items = grow(ranges->items, ranges->count, sizeof *ranges->items);
    ranges->items[ranges->count++] = (CountedRange){numbers};
}

static int compare_ranges(const void *first, const void *second) {
    const CountedRange *a = first, *b = second;
    return (a->numbers.first > b->numbers.first) - (a->numbers.first < b->numbers.first);
}

void ranges_sort(Ranges *ranges) {
    if (!ranges->count)
        return;
    qsort(ranges->items, ranges->count, sizeof *ranges->items, compare_ranges);
    CountedRange *last = ranges->items;
    last->before = 0;
    for (size_t i = 1; i < ranges->count; i++) {
        const Range next = ranges->items[i].numbers;
        const int64_t before = last->before + last->numbers.count;
        if (next.first > range_end(last->numbers))
            *++last = (CountedRange){next, before};
        else
            last->numbers.count =
                max_i64(last->numbers.count, range_end(next) - last->numbers.first);
    }
    ranges->count = (size_t)(last - ranges->items) + 1;
    ranges->total = last->before + last->numbers.count;
}

void ranges_free(Ranges *ranges) {
    free(ranges->items);
    *ranges = (Ranges){0};
}

Ranges ranges_remainder(Range all, const Ranges *a, const Ranges *b) {
    Ranges taken = {0}, rest = {0};
    for (size_t i = 0; i < a->count + b->count; i++)
        ranges_add(&taken, (i < a->count ? a->items[i] : b->items[i - a->count]).numbers);
    ranges_sort(&taken);
    int64_t first = all.first;
    for (size_t i = 0; i < taken.count; i++) {
        ranges_add(&rest, (Range){first, taken.items[i].numbers.first - first});
        first = range_end(taken.items[i].numbers);
    }
    ranges_add(&rest, (Range){first, range_end(all) - first});
    ranges_sort(&rest);
    ranges_free(&taken);
    return rest;
}

Range ranges_contiguous(const Ranges *ranges, int64_t index, int64_t limit) {
    REQUIRE(index >= 0 && index < ranges->total);
    const size_t found =
        find_last_at_most(&ranges->items->before, sizeof(CountedRange), ranges->count, index);
    const CountedRange *range = &ranges->items[found];
    const int64_t first = range->numbers.first + index - range->before;
    return (Range){first, min_i64(limit, range_end(range->numbers) - first)};
}

uint64_t ranges_hash(const Ranges *ranges, uint64_t seed) {
    return XXH3_64bits_withSeed(ranges->items, ranges->count * sizeof *ranges->items, seed);
}
