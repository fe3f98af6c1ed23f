// Streaming top-k. Scores above the current threshold are appended to a list of candidates, which
// is pruned whenever it fills up.
#include "engine/backend/cpu/kernels/vector.h"

// Maps floats to integers with the same order, with -0 equal to +0. No result is INT32_MIN.
INLINE VecI sort_keys_of(Vec scores) {
    const VecI bits = (VecI)scores, negative = bits >> 31;
    return ((bits & INT32_MAX) ^ negative) - negative;
}

INLINE VecI load_ints(const int32_t *from) {
    return (VecI)load_f32(from, LANES);
}

static int64_t count_above(const TopK *top, int32_t limit) {
    VecI counts = {0};
    UNROLL(4)
    for (int64_t i = 0; i < top->count; i += LANES)
        counts -= load_ints(top->sort_keys + i) > limit;
    return (int64_t)vec_sum(__builtin_convertvector(counts, Vec));
}

static int32_t highest_key(const TopK *top) {
    int32_t highest = INT32_MIN;
    for (int64_t i = 0; i < top->count; i++)
        highest = top->sort_keys[i] > highest ? top->sort_keys[i] : highest;
    return highest;
}

// Keeps the candidates above `limit`, and the first `ties` candidates that equal `limit`.
static void keep_above(TopK *top, int32_t limit, int64_t ties) {
    int32_t *sort_keys = top->sort_keys, *positions = top->positions;
    int64_t kept = 0, i = 0;
    for (const int64_t count = top->count; ties > 0 && i < count; i++) {
        const int64_t tie = sort_keys[i] == limit, keeps = tie | (sort_keys[i] > limit);
        sort_keys[kept] = sort_keys[i];
        positions[kept] = positions[i];
        kept += keeps;
        ties -= tie;
    }
    for (const int64_t count = top->count; i < count; i += LANES) {
        const VecI some = load_ints(sort_keys + i);
        kept += vec_compress(some > limit, sort_keys + kept, some, positions + kept,
                             load_ints(positions + i));
    }
    top->count = kept;
    top->limit = limit;
}

// Keeps the best k candidates and at most `spare` more, by a binary search for the threshold.
static void prune(TopK *top, int64_t spare) {
    if (top->count <= top->k + spare)
        return;
    store_f32(top->sort_keys + top->count, (Vec)((VecI){0} + INT32_MIN), LANES);
    // More than k + spare candidates are at or above `low`, and fewer than k are above `high`.
    int64_t low = max_i64((int64_t)top->limit - 1, INT32_MIN), high = highest_key(top), above = 0;
    // The k-th score is usually near the highest, so the search starts just below `high`.
    for (int64_t reach = 1 << 25; high - low > 1; reach *= 4) {
        const int64_t middle = high - min_i64((high - low) / 2, reach);
        const int64_t found = count_above(top, (int32_t)middle);
        if (found >= top->k && found <= top->k + spare) {
            keep_above(top, (int32_t)middle, 0);
            return;
        }
        *(found > top->k ? &low : &high) = middle;
        above = found > top->k ? above : found;
        reach = min_i64(reach, INT32_MAX);
    }
    keep_above(top, (int32_t)high, top->k - above);
}

static void add_candidates(TopK *top, const float *scores, int64_t count, int64_t first) {
    if (top->count + count > top->capacity)
        prune(top, top->k / 8);
    int32_t *const sort_keys = top->sort_keys, *const positions = top->positions;
    const int32_t limit = top->limit;
    int64_t kept = top->count;
    EACH_STEP(i, 0, count, LANES, {
        const VecI some = sort_keys_of(load_f32(scores + i, count - i));
        VecI better = some > limit;
        if (count - i < LANES)
            better &= lane_numbers() < (int32_t)(count - i);
        kept += vec_compress(better, sort_keys + kept, some, positions + kept,
                             lane_numbers() + (int32_t)(first + i));
    });
    top->count = kept;
}

static void finish(TopK *top) {
    prune(top, 0);
}

const TopKKernels KERNELS(TOP_K_KERNELS) = {.add_candidates = add_candidates, .finish = finish};
