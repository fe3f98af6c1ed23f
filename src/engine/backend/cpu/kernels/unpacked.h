// GEMM micro-kernels that read B where it is stored. They are used when A has so few rows that
// packing B would cost more than it saves.
#pragma once

#include "engine/backend/cpu/kernels/tile.h"

// ---- B is gathered, and is not K-major

// Loading BF16 values with halves_zip() permutes the columns. The sums are accumulated in that
// permuted order, and the columns are put back in order once, before they are stored.
INLINE void multiply_gathered_tile(const int height, const PackMode mode, const Strip *strip,
                                   const PanelWord *a, const RowView *b, int64_t depth, int64_t col,
                                   int64_t cols) {
    const int64_t step = mode == BF16_TO_PAIRS ? 2 : 1, stride = b->stride;
    const char *const columns = b->data + col * (mode == F32_TO_F32 ? 4 : 2);
    const int32_t *const index = b->index;
    Accumulators sums;
    clear_sums(height, &sums);
    int64_t p = 0;
    UNROLL(2)
    for (; p + step <= depth; p += step, a++) {
        const VecPair words = load_zipped(mode, columns + index[p] * stride,
                                          columns + index[p + step - 1] * stride, true, cols);
        accumulate(height, &sums, a, ROW_WORDS, words.left, words.right);
    }
    if (p < depth) {
        const VecPair words = load_zipped(mode, columns + index[p] * stride, NULL, false, cols);
        accumulate(height, &sums, a, ROW_WORDS, words.left, words.right);
    }
    UNROLL(12)
    for (int i = 0; i < height; i++) {
        const VecPair row = in_order(mode, (VecPair){sums.rows[i][0], sums.rows[i][1]});
        sums.rows[i][0] = row.left;
        sums.rows[i][1] = row.right;
    }
    store_sums(height, &sums, strip, col);
}

INLINE void multiply_gathered(const PackMode mode, const Panels *a, const RowView *b, int64_t depth,
                              const GemmTarget *target) {
    Strip strips[2];
    find_strip(&strips[0], target, 0, a->width);
    find_strip(&strips[1], target, a->width, a->width);
    for (int64_t col = 0; col < target->cols; col += TILE_COLS) {
        for (int i = 0; i < 2 && strips[i].rows > 0; i++) {
            if (target->cols - col >= TILE_COLS)
                WITH_HEIGHT(strips[i].rows, multiply_gathered_tile, mode, &strips[i],
                            panel_at(a, i), b, depth, col, TILE_COLS);
            else
                WITH_HEIGHT(strips[i].rows, multiply_gathered_tile, mode, &strips[i],
                            panel_at(a, i), b, depth, col, target->cols - col);
        }
    }
}

// ---- B is K-major

// Returns the p-th panel word of LANES columns of B. `block` was transposed in 32-bit units, so for
// BF16_TO_F32 each of its vectors holds two depths, and the wanted one is widened here.
INLINE Vec transposed_word(const PackMode mode, const Vec block[LANES], int64_t p) {
    if (mode != BF16_TO_F32)
        return block[p];
    return (Vec)(p % 2 ? (VecU)block[p / 2] & 0xFFFF0000 : (VecU)block[p / 2] << 16);
}

// One tile's rows of a K-major B. The memory `ahead` bytes after each load is prefetched.
typedef struct {
    const char *rows[TILE_COLS];
    int64_t bytes, ahead;
} TileSource;

// Each row of the tile is two vectors wide, which divides the tile into a left and a right half.
// Step 2i + h loads the i-th vector of each stored row of B that belongs to half h, transposes
// these vectors, and adds their products to that half. Consecutive steps alternate between the
// halves, so that a step does not wait for the previous step's sums.
INLINE void accumulate_step(const int height, const bool by_rows, const PackMode mode,
                            Vec (*tile)[2], const Panels *as, const TileSource *b, int64_t step) {
    const int64_t half = step & 1, offset = (step >> 1) * (int64_t)sizeof(Vec);
    const int64_t size = mode == F32_TO_F32 ? 4 : 2, word_step = by_rows ? 1 : as->pitch;
    const PanelWord *a = as->data + words_in(mode, offset / size) * word_step;
    Vec block[LANES], sums[TILE_ROWS];
    UNROLL(16)
    for (int i = 0; i < LANES; i++) {
        const char *from = b->rows[half * LANES + i] + offset;
        block[i] = load_f32(from, LANES);
        __builtin_prefetch(from + b->ahead, 0, 3);
    }
    vec_transpose(block);
    UNROLL(12)
    for (int i = 0; i < height; i++)
        sums[i] = tile[i][half];
    const int64_t words = words_in(mode, (int64_t)sizeof(Vec) / size);
    UNROLL(32)
    for (int64_t p = 0; p < words; p++, a += word_step) {
        const Vec word = transposed_word(mode, block, p);
        UNROLL(12)
        for (int i = 0; i < height; i++)
            sums[i] = multiply_add(vec_splat(f32_from_bits(a[by_rows ? i * ROW_WORDS : i])), word,
                                   sums[i]);
    }
    UNROLL(12)
    for (int i = 0; i < height; i++)
        tile[i][half] = sums[i];
}

INLINE void accumulate_steps(const int height, const bool by_rows, const PackMode mode,
                             Vec (*tile)[2], const Panels *as, const TileSource *b) {
    for (int64_t step = 0; step < 2 * (b->bytes / (int64_t)sizeof(Vec)); step++)
        accumulate_step(height, by_rows, mode, tile, as, b, step);
}

// Multiplies by a K-major B, which it transposes in registers. A must be a single panel. While it
// reads each row of B, it prefetches the row that is target->cols further on, for the next call.
INLINE void multiply_transposing(const PackMode mode, const Panels *a, const RowView *b,
                                 int64_t depth, const GemmTarget *target) {
    TileSource source;
    source.bytes = depth * (mode == F32_TO_F32 ? 4 : 2);
    source.ahead = target->cols * b->stride;
    Strip strip;
    find_strip(&strip, target, 0, a->width);
    for (int64_t col = 0; col < target->cols; col += TILE_COLS) {
        Vec tile[TILE_ROWS][2];
        for (int64_t i = 0; i < a->width; i++)
            tile[i][0] = tile[i][1] = vec_splat(0);
        for (int64_t i = 0; i < TILE_COLS; i++)
            source.rows[i] = row_start(b, min_i64(col + i, target->cols - 1));
        if (a->by_rows && strip.rows == 1)
            accumulate_steps(1, true, mode, tile, a, &source);
        else if (a->by_rows)
            WITH_HEIGHT(strip.rows, accumulate_steps, true, mode, tile, a, &source);
        else
            WITH_HEIGHT(strip.rows, accumulate_steps, false, mode, tile, a, &source);
        store_tile(&strip, (const Vec(*)[2])tile, col);
    }
}

INLINE void multiply_unpacked_as(const PackMode mode, const Panels *a, const PackSource *b,
                                 int64_t depth, const GemmTarget *target) {
    if (b->k_major)
        multiply_transposing(mode, a, &b->rows, depth, target);
    else
        multiply_gathered(mode, a, &b->rows, depth, target);
}
