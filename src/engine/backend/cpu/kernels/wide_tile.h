// A second tile shape for the GEMM micro-kernel. A wide tile has half the rows of a normal tile and
// twice the columns, so it spans two panels of B. It uses as many accumulators and gives the same
// sums, but needs fewer loads: 10 instead of 14 for each 24 multiply-adds with AVX-512. In exchange
// it reads twice as much of B from the L2 cache.
#pragma once

#include "engine/backend/cpu/kernels/accumulators.h"

enum { WIDE_ROWS = TILE_ROWS / 2, WIDE_COLS = 2 * TILE_COLS };

// Row i of a wide tile is in the rows 2i and 2i + 1 of the accumulators.
INLINE void accumulate_wide(Accumulators *sums, const PanelWord *a, const int64_t lane_step,
                            const PanelWord *first, const PanelWord *second) {
    const Vec b[] = {load_f32(first, LANES), load_f32(first + LANES, LANES),
                     load_f32(second, LANES), load_f32(second + LANES, LANES)};
    UNROLL(6)
    for (int i = 0; i < WIDE_ROWS; i++) {
        const Vec word = vec_splat(f32_from_bits(a[i * lane_step]));
        UNROLL(4)
        for (int j = 0; j < 4; j++)
            sums->rows[2 * i + j / 2][j % 2] =
                multiply_add(word, b[j], sums->rows[2 * i + j / 2][j % 2]);
    }
}

INLINE void store_wide(const Epilogue epilogue, const Accumulators *sums, const Strip *strip,
                       int64_t row, int64_t col) {
    UNROLL(12)
    for (int i = 0; i < TILE_ROWS; i++)
        store_row(epilogue, strip, row + i / 2, col + i % 2 * TILE_COLS, sums->rows[i][0],
                  sums->rows[i][1]);
}

INLINE void prefetch_wide_row(const char *row, int64_t col, Dtype dtype) {
    const int64_t size = dtype == DTYPE_BF16 ? 2 : 4;
    const char *last = row + (col + WIDE_COLS) * size - 1;
    UNROLL(4)
    for (int64_t byte = 0; byte < WIDE_COLS * 4; byte += CACHE_LINE) {
        if (byte < WIDE_COLS * size)
            __builtin_prefetch(last - byte, 1, 3);
    }
}

// Computes one wide tile. Its output is prefetched a few rows at a time, because prefetching it all
// at once would occupy the L1 cache's fill buffers, which the loads of B need.
INLINE void multiply_wide_tile(const bool by_rows, const Strip *strip, const Panels *as,
                               const PanelWord *panel, const Panels *bs, Prefetch *prefetches,
                               int64_t row, int64_t col) {
    const int64_t lane_step = by_rows ? ROW_WORDS : 1, word_step = by_rows ? 1 : as->pitch;
    const PanelWord *a = panel + row * lane_step, *first = panel_at(bs, col / TILE_COLS),
                    *second = first + bs->step;
    const bool has_own_addend = strip->has_addend && strip->addend[0] != strip->out[0];
    Accumulators sums;
    clear_sums(TILE_ROWS, &sums);
    for (int64_t left = bs->words, next = row; left > 0; left -= PREFETCH_WORDS) {
        const int64_t words = min_i64(PREFETCH_WORDS, left);
        const int64_t end =
            left > PREFETCH_WORDS ? min_i64(next + 2, row + WIDE_ROWS) : row + WIDE_ROWS;
        for (; next < end; next++) {
            prefetch_wide_row(strip->out[next], col, strip->out_dtype);
            if (has_own_addend)
                prefetch_wide_row(strip->addend[next], col, strip->addend_dtype);
        }
        prefetch_some(&prefetches[0]);
        prefetch_some(&prefetches[1]);
        UNROLL(2)
        for (int64_t p = 0; p < words; p++, a += word_step, first += TILE_COLS, second += TILE_COLS)
            accumulate_wide(&sums, a, lane_step, first, second);
    }
    WITH_EPILOGUE(strip->epilogue, store_wide, &sums, strip, row, col);
}

// Computes as many of a full-height strip's columns as fill whole wide tiles, and returns the
// number of columns computed.
INLINE int64_t multiply_wide_tiles(const Strip *strip, const Panels *a, const PanelWord *panel,
                                   const Panels *b, Prefetch *prefetches) {
    const int64_t tiles = strip->cols / WIDE_COLS * 2;
    for (int64_t i = 0; i < tiles; i++) {
        const int64_t row = (i & 1) * WIDE_ROWS, col = (i >> 1) * WIDE_COLS;
        if (a->by_rows)
            multiply_wide_tile(true, strip, a, panel, b, prefetches, row, col);
        else
            multiply_wide_tile(false, strip, a, panel, b, prefetches, row, col);
    }
    return tiles / 2 * WIDE_COLS;
}
