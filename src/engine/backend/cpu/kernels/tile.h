// The register-tiled GEMM micro-kernel, built on the multiply_add() that the including file
// defines. That file first defines WIDE_TILES, which says whether to use wide_tile.h too.
#pragma once

#include "engine/backend/cpu/kernels/accumulators.h"
#include "engine/backend/cpu/kernels/pack.h"
#include "engine/backend/cpu/kernels/wide_tile.h"

INLINE void accumulate(const int height, Accumulators *sums, const PanelWord *a,
                       const int64_t lane_step, Vec left, Vec right) {
    UNROLL(12)
    for (int i = 0; i < height; i++) {
        const Vec word = vec_splat(f32_from_bits(a[i * lane_step]));
        sums->rows[i][0] = multiply_add(word, left, sums->rows[i][0]);
        sums->rows[i][1] = multiply_add(word, right, sums->rows[i][1]);
    }
}

// A panel of A stays in the L1 cache while the panels of B stream past it.
INLINE void multiply_strip_as(const int height, const bool by_rows, const Strip *strip,
                              const Strip *upcoming, const Panels *as, const PanelWord *panel,
                              const Panels *bs, Prefetch *prefetches, int64_t first_col) {
    const int64_t lane_step = by_rows ? ROW_WORDS : 1, word_step = by_rows ? 1 : as->pitch;
    for (int64_t col = first_col, j = col / TILE_COLS; col < strip->cols; col += TILE_COLS, j++) {
        const PanelWord *a = panel, *b = panel_at(bs, j);
        prefetch_tile(upcoming, col);
        Accumulators sums;
        clear_sums(height, &sums);
        for (int64_t left = bs->words; left > 0; left -= PREFETCH_WORDS) {
            const int64_t words = min_i64(PREFETCH_WORDS, left);
            prefetch_some(&prefetches[0]);
            prefetch_some(&prefetches[1]);
            UNROLL(4)
            for (int64_t p = 0; p < words; p++, a += word_step, b += TILE_COLS)
                accumulate(height, &sums, a, lane_step, load_f32(b, LANES),
                           load_f32(b + LANES, LANES));
        }
        store_sums(height, &sums, strip, col);
    }
}

NOINLINE void multiply_strip(const Strip *strip, const Strip *upcoming, const Panels *a,
                             const PanelWord *panel, const Panels *b, Prefetch *prefetches) {
    const int64_t col = WIDE_TILES && strip->rows == TILE_ROWS && a->words >= PREFETCH_WORDS
                            ? multiply_wide_tiles(strip, a, panel, b, prefetches)
                            : 0;
    if (a->by_rows)
        WITH_HEIGHT(strip->rows, multiply_strip_as, true, strip, upcoming, a, panel, b, prefetches,
                    col);
    else
        WITH_HEIGHT(strip->rows, multiply_strip_as, false, strip, upcoming, a, panel, b, prefetches,
                    col);
}

static void multiply(const Panels *a, const Panels *b, const GemmTarget *target,
                     Prefetch *prefetches) {
    for_each_strip(multiply_strip, a, b, target, prefetches, a->words >= 64);
}
