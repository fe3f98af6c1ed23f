// The register-tiled product of packed panels, for any instruction that multiplies words and adds
// into FP32 lanes. The including file first defines it as `Vec multiply_add(Vec a, Vec b, Vec
// sum)`.
#pragma once

#include "backend/cpu/kernels/vector.h"

enum { TILE_COLS = 2 * LANES };

INLINE void finish_row(const GemmTarget *tile, int64_t row, Vec left, Vec right, int64_t cols) {
    if (tile->addend.data) {
        const Span addend = {row_start(&tile->addend, row), tile->addend.dtype, cols};
        left += load(addend, 0);
        if (cols > LANES)
            right += load(addend, LANES);
    }
    const Span out = {row_start(&tile->out, row), tile->out.dtype, cols};
    store(out, 0, left);
    if (cols > LANES)
        store(out, LANES, right);
}

// Apart from the sums' loop, so that those stay in registers and the code stays small.
static void finish_tile(const GemmTarget *target, const Vec sums[][2]) {
    const GemmTarget tile = *target;
    if (tile.cols == TILE_COLS) {
        for (int64_t i = 0; i < tile.rows; i++)
            finish_row(&tile, i, sums[i][0], sums[i][1], TILE_COLS);
    } else {
        for (int64_t i = 0; i < tile.rows; i++)
            finish_row(&tile, i, sums[i][0], sums[i][1], tile.cols);
    }
}

INLINE void multiply_tile(const int height, const Word *a, int64_t a_width, const Word *b,
                          int64_t words, Vec results[][2]) {
    Vec sums[TILE_ROWS][2];
#pragma GCC unroll 12
    for (int i = 0; i < height; i++)
        sums[i][0] = sums[i][1] = vec_splat(0);
#pragma GCC unroll 2
    for (int64_t p = 0; p < words; p++, a += a_width, b += TILE_COLS) {
        const Vec left = load_f32(b, LANES), right = load_f32(b + LANES, LANES);
#pragma GCC unroll 12
        for (int i = 0; i < height; i++) {
            const Vec word = vec_splat(f32_from_bits(a[i]));
            sums[i][0] = multiply_add(word, left, sums[i][0]);
            sums[i][1] = multiply_add(word, right, sums[i][1]);
        }
    }
#pragma GCC unroll 12
    for (int i = 0; i < height; i++) {
        results[i][0] = sums[i][0];
        results[i][1] = sums[i][1];
    }
}

INLINE void prefetch_tile(const Rows *rows, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        const char *row = row_start(rows, i);
        __builtin_prefetch(row, 1, 2);
        __builtin_prefetch(row + TILE_COLS * dtype_size(rows->dtype) - 1, 1, 2);
    }
}

// A panel of A stays in the L1 cache while the panels of B stream past it from L2.
static void multiply(const Panels *a, const Panels *b, const GemmTarget *target) {
    for (int64_t row = 0, i = 0; row < target->rows; row += a->width, i++) {
        for (int64_t col = 0, j = 0; col < target->cols; col += TILE_COLS, j++) {
            const GemmTarget tile = {
                .out = rows_from(target->out, row, col),
                .addend = rows_from(target->addend, row, col),
                .rows = min_i64(a->width, target->rows - row),
                .cols = min_i64(TILE_COLS, target->cols - col),
            };
            prefetch_tile(&tile.out, tile.rows);
            if (tile.addend.data && tile.addend.data != tile.out.data)
                prefetch_tile(&tile.addend, tile.rows);

            Vec sums[TILE_ROWS][2];
            const Word *left = panel_at(a, i), *right = panel_at(b, j);
            if (tile.rows > TILE_ROWS - TILE_ROW_STEP)
                multiply_tile(TILE_ROWS, left, a->width, right, a->words, sums);
            else if (tile.rows > TILE_ROW_STEP)
                multiply_tile(TILE_ROWS - TILE_ROW_STEP, left, a->width, right, a->words, sums);
            else
                multiply_tile(TILE_ROW_STEP, left, a->width, right, a->words, sums);
            finish_tile(&tile, (const Vec(*)[2])sums);
        }
    }
}
