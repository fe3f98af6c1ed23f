// A tile of sums. Each function is unrolled over a constant height, so that it lives in registers.
#pragma once

#include "engine/backend/cpu/kernels/strip.h"

typedef struct {
    Vec rows[TILE_ROWS][2];
} Sums;

// Calls `function` with the least height that covers `rows`, as a constant.
#define WITH_HEIGHT(rows, function, ...)                                                   \
    ((rows) > TILE_ROWS - TILE_ROW_STEP ? function(TILE_ROWS, __VA_ARGS__)                 \
     : (rows) > TILE_ROW_STEP           ? function(TILE_ROWS - TILE_ROW_STEP, __VA_ARGS__) \
                                        : function(TILE_ROW_STEP, __VA_ARGS__))

INLINE void sums_clear(const int height, Sums *sums) {
    UNROLL(12)
    for (int i = 0; i < height; i++)
        sums->rows[i][0] = sums->rows[i][1] = vec_splat(0);
}

INLINE void sums_end_as(const Ending ending, const int height, const Sums *sums, const Strip *strip,
                        int64_t col) {
    UNROLL(12)
    for (int i = 0; i < height; i++)
        end_row(ending, strip, i, col, sums->rows[i][0], sums->rows[i][1]);
}

INLINE void sums_end(const int height, const Sums *sums, const Strip *strip, int64_t col) {
    if (strip->ending != TO_ANY && strip->rows == height && strip->cols - col >= TILE_COLS) {
        WITH_NORM_AND_MTP(strip->ending, sums_end_as, height, sums, strip, col);
    } else {
        Vec spilled[TILE_ROWS][2];
        UNROLL(12)
        for (int i = 0; i < height; i++) {
            spilled[i][0] = sums->rows[i][0];
            spilled[i][1] = sums->rows[i][1];
        }
        end_tile(strip, (const Vec(*)[2])spilled, col);
    }
}
