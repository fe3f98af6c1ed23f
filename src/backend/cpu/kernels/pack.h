// Copies operands into panels, as floats or as pairs of BF16 values.
#pragma once

#include "backend/cpu/kernels/vector.h"

typedef enum { F32_TO_F32, BF16_TO_F32, BF16_TO_PAIRS } Packing;

enum { CACHE_LINE = 64, BAND_ROWS = 16 };

// Writes up to LANES source words, already transposed, to successive rows of a panel.
INLINE void store_transposed(const Packing packing, Word *to, int64_t width, const Vec block[LANES],
                             int64_t words) {
#pragma GCC unroll 16
    for (int64_t p = 0; p < LANES; p++) {
        if (packing != BF16_TO_F32) {
            if (p < words)
                store_f32(to + p * width, block[p], LANES);
        } else { // the pairs were transposed whole, which halves the shuffles
            if (2 * p < words)
                store_f32(to + 2 * p * width, (Vec)((VecU)block[p] << 16), LANES);
            if (2 * p + 1 < words)
                store_f32(to + (2 * p + 1) * width, (Vec)((VecU)block[p] & 0xFFFF0000), LANES);
        }
    }
}

// Fills up to LANES lanes of a panel from rows [first, first + count). Spare lanes repeat the last.
INLINE void pack_lanes(const Packing packing, Word *to, const Panels *panels, const Rows *from,
                       int64_t first, int64_t count, int64_t lanes, int64_t depth) {
    const int64_t halves = packing == F32_TO_F32 ? 2 * depth : depth;
    const int64_t block_words = packing == BF16_TO_F32 ? 2 * LANES : LANES, width = panels->width;
    const char *rows[LANES], *next[LANES];
    for (int64_t i = 0; i < LANES; i++) {
        rows[i] = row_start(from, first + min_i64(i, count - 1));
        next[i] = row_start(from, min_i64(first + count + i, lanes - 1));
    }

    Vec block[LANES];
    int64_t half = 0, word = 0;
    for (; half + 2 * LANES <= halves; half += 2 * LANES, word += block_words) {
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) {
            block[i] = load_f32(rows[i] + 2 * half, LANES);
            __builtin_prefetch(next[i] + 2 * half, 0, 2);
        }
        vec_transpose(block);
        store_transposed(packing, to + word * width, width, block, block_words);
    }
    if (half < halves) {
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++)
            block[i] = vec_load_halves(rows[i] + 2 * half, halves - half);
        vec_transpose(block);
        store_transposed(packing, to + word * width, width, block, panels->words - word);
    }
}

INLINE void pack_rows_as(const Packing packing, const Panels *to, const Rows *from, int64_t lanes,
                         int64_t depth) {
    for (int64_t panel = 0, first = 0; first < lanes; panel++, first += to->width) {
        for (int64_t lane = 0; lane < to->width; lane += LANES) {
            const int64_t row = min_i64(first + lane, lanes - 1);
            const int64_t count = min_i64(min_i64(LANES, to->width), lanes - row);
            pack_lanes(packing, panel_at(to, panel) + lane, to, from, row, count, lanes, depth);
        }
    }
}

// The words for lanes [lane, lane + LANES). `second` is NULL where the depth is odd.
INLINE Vec load_words(const Packing packing, const char *first, const char *second, int64_t lane,
                      int64_t count) {
    if (count <= 0)
        return vec_splat(0);
    if (packing == F32_TO_F32)
        return load_f32(first + 4 * lane, count);
    if (packing == BF16_TO_F32)
        return load_bf16(first + 2 * lane, count);
    const VecU low = vec_widen(first + 2 * lane, count);
    return (Vec)(second ? low | vec_widen(second + 2 * lane, count) << 16 : low);
}

// Fills `words` words of one panel from lane `lane` of `rows`, which has two for each pair.
INLINE void pack_panel_words(const Packing packing, const bool wide, Word *to, int64_t width,
                             const char *const *rows, int64_t words, int64_t lane, int64_t count) {
    for (int64_t p = 0; p < words; p++, to += width) {
        const char *first = rows[packing == BF16_TO_PAIRS ? 2 * p : p];
        const char *second = packing == BF16_TO_PAIRS ? rows[2 * p + 1] : NULL;
        store_f32(to, load_words(packing, first, second, lane, count), LANES);
        if (wide)
            store_f32(to + LANES, load_words(packing, first, second, lane + LANES, count - LANES),
                      LANES);
    }
}

// A band of source rows at a time: they are read side by side, and each panel is written in order.
INLINE void pack_cols_as(const Packing packing, const Panels *to, const Rows *from, int64_t lanes,
                         int64_t depth) {
    const int64_t step = packing == BF16_TO_PAIRS ? 2 : 1, size = packing == F32_TO_F32 ? 4 : 2;
    const int64_t width = to->width;
    for (int64_t first = 0; first < depth; first += BAND_ROWS) {
        const char *rows[BAND_ROWS], *next[BAND_ROWS];
        for (int64_t i = 0; i < BAND_ROWS; i++) {
            rows[i] = first + i < depth ? row_start(from, first + i) : NULL;
            next[i] = row_start(from, min_i64(first + BAND_ROWS + i, depth - 1));
        }
        const int64_t words = ceil_div(min_i64(BAND_ROWS, depth - first), step);
        int64_t fetched =
            first + BAND_ROWS < depth ? 0 : INT64_MAX; // bytes of the next band's rows
        for (int64_t panel = 0, lane = 0; lane < lanes; panel++, lane += width) {
            for (; fetched < (lane + width) * size; fetched += CACHE_LINE) {
                for (int64_t i = 0; i < BAND_ROWS; i++)
                    __builtin_prefetch(next[i] + fetched, 0, 2);
            }
            Word *words_to = panel_at(to, panel) + first / step * width;
            if (width > LANES && lanes - lane >= width)
                pack_panel_words(packing, true, words_to, width, rows, words, lane,
                                 2 * (int64_t)LANES);
            else if (width <= LANES && lanes - lane >= LANES)
                pack_panel_words(packing, false, words_to, width, rows, words, lane, LANES);
            else
                pack_panel_words(packing, width > LANES, words_to, width, rows, words, lane,
                                 lanes - lane);
        }
    }
}
