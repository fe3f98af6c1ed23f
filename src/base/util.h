// Integer helpers, ranges, string lists, and heap allocation for small objects on the host. Tensors
// are not allocated here, but from a device's memory arena.
#pragma once

#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include "base/error.h"
#include "base/host_device.h"

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

HOST_DEVICE int64_t min_i64(int64_t a, int64_t b) {
    return a < b ? a : b;
}

HOST_DEVICE int64_t max_i64(int64_t a, int64_t b) {
    return a > b ? a : b;
}

HOST_DEVICE int64_t ceil_div(int64_t a, int64_t b) {
    return (a + b - 1) / b;
}

HOST_DEVICE int64_t round_up(int64_t a, int64_t multiple) {
    return ceil_div(a, multiple) * multiple;
}

static inline int64_t gcd_i64(int64_t a, int64_t b) {
    while (b) {
        const int64_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

static inline int64_t lcm_i64(int64_t a, int64_t b) {
    const int64_t multiple = a / gcd_i64(a, b) * b;
    REQUIRE(multiple > 0);
    return multiple;
}

// A range of consecutive rows, columns, tokens or other items.
typedef struct {
    int64_t first, count;
} Range;

static inline int64_t range_end(Range s) {
    return s.first + s.count;
}

static inline bool range_has(Range s, int64_t item) {
    return item >= s.first && item < range_end(s);
}

// The intersection of two ranges, which may be empty.
static inline Range range_overlap(Range a, Range b) {
    const int64_t first = max_i64(a.first, b.first);
    return (Range){first, max_i64(0, min_i64(range_end(a), range_end(b)) - first)};
}

// Splits `total` items into `parts` ranges whose sizes differ by at most one, and returns range
// `index`.
static inline Range split_range(int64_t total, int64_t parts, int64_t index) {
    const int64_t first = total * index / parts;
    return (Range){first, total * (index + 1) / parts - first};
}

// Returns the median of `values`, which must not be empty. It sorts them in place.
double median_of(double *values, size_t count);

// Returns an allocator's result, or calls memory_ran_out() if that is NULL.
void *allocated(void *memory) __attribute__((returns_nonnull));

// These never return NULL. Release the result with free().
void *allocate(size_t count, size_t size) __attribute__((returns_nonnull)); // zeroed
void *reallocate(void *memory, size_t count, size_t size) __attribute__((returns_nonnull));

// Makes space for one more element in an array of `count` elements, and returns the array, which
// may have moved. The capacity is not stored: this doubles it whenever `count` is a power of two.
// That works only if `items` is NULL or was returned by an earlier call of grow().
void *grow(void *items, size_t count, size_t size) __attribute__((returns_nonnull));

// These return a new string, and never NULL. Release it with free().
char *string_copy(const char *text) __attribute__((returns_nonnull));
char *string_format(const char *format, ...) PRINTF_LIKE(1) __attribute__((returns_nonnull));
char *string_vformat(const char *format, va_list arguments)
    __attribute__((returns_nonnull, format(printf, 1, 0)));

// A growable list of strings, which owns the strings. A zeroed struct is an empty list.
typedef struct {
    char **items;
    size_t count;
} StringList;

void string_list_take(StringList *list, char *item);               // appends `item` and owns it
void string_list_add(StringList *list, const char *item);          // appends a copy
void string_list_extend(StringList *list, const StringList *more); // appends copies
bool string_list_has(const StringList *list, const char *item);
char *string_list_join(const StringList *list, const char *separator); // the caller frees it
void string_list_free(StringList *list);
