#include "io/data/ranges.h"

#include <stdlib.h>
#include <xxhash.h>

void ranges_add(Ranges *ranges, Stretch numbers) {
    if (numbers.count <= 0)
        return;
    ranges->items = grow(ranges->items, ranges->count, sizeof *ranges->items);
    ranges->items[ranges->count++] = (Range){numbers};
}

static int compare_ranges(const void *first, const void *second) {
    const Range *a = first, *b = second;
    return (a->numbers.first > b->numbers.first) - (a->numbers.first < b->numbers.first);
}

void ranges_sort(Ranges *ranges) {
    if (!ranges->count)
        return;
    qsort(ranges->items, ranges->count, sizeof *ranges->items, compare_ranges);
    Range *last = ranges->items;
    last->before = 0;
    for (size_t i = 1; i < ranges->count; i++) {
        const Stretch next = ranges->items[i].numbers;
        const int64_t before = last->before + last->numbers.count;
        if (next.first > stretch_end(last->numbers))
            *++last = (Range){next, before};
        else
            last->numbers.count =
                max_i64(last->numbers.count, stretch_end(next) - last->numbers.first);
    }
    ranges->count = (size_t)(last - ranges->items) + 1;
    ranges->total = last->before + last->numbers.count;
}

void ranges_free(Ranges *ranges) {
    free(ranges->items);
    *ranges = (Ranges){0};
}

Ranges ranges_remainder(Stretch all, const Ranges *a, const Ranges *b) {
    Ranges taken = {0}, rest = {0};
    for (size_t i = 0; i < a->count + b->count; i++)
        ranges_add(&taken, (i < a->count ? a->items[i] : b->items[i - a->count]).numbers);
    ranges_sort(&taken);
    int64_t first = all.first;
    for (size_t i = 0; i < taken.count; i++) {
        ranges_add(&rest, (Stretch){first, taken.items[i].numbers.first - first});
        first = stretch_end(taken.items[i].numbers);
    }
    ranges_add(&rest, (Stretch){first, stretch_end(all) - first});
    ranges_sort(&rest);
    ranges_free(&taken);
    return rest;
}

Stretch ranges_run(const Ranges *ranges, int64_t index, int64_t most) {
    REQUIRE(index >= 0 && index < ranges->total);
    size_t low = 0, high = ranges->count;
    while (high - low > 1) {
        const size_t middle = (low + high) / 2;
        *(ranges->items[middle].before <= index ? &low : &high) = middle;
    }
    const Range *range = &ranges->items[low];
    const int64_t first = range->numbers.first + index - range->before;
    return (Stretch){first, min_i64(most, stretch_end(range->numbers) - first)};
}

uint64_t ranges_hash(const Ranges *ranges, uint64_t seed) {
    return XXH3_64bits_withSeed(ranges->items, ranges->count * sizeof *ranges->items, seed);
}
