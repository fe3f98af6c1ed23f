// The accumulators of a GEMM micro-kernel. Each function is unrolled over a constant tile height,
// so that the accumulators stay in registers.
#pragma once

#include "engine/backend/cpu/kernels/strip.h"

// Returns sum + a * b in FP32, where a and b hold panel words. Each GEMM source file defines it.
INLINE Vec multiply_add(Vec a, Vec b, Vec sum);

typedef struct {
    Vec rows[TILE_ROWS][2];
} Accumulators;

// Calls `function` with the smallest tile height that covers `rows`, as a compile-time constant.
#define WITH_HEIGHT(rows, function, ...)                                                   \
    ((rows) > TILE_ROWS - TILE_ROW_STEP ? function(TILE_ROWS, __VA_ARGS__)                 \
     : (rows) > TILE_ROW_STEP           ? function(TILE_ROWS - TILE_ROW_STEP, __VA_ARGS__) \
                                        : function(TILE_ROW_STEP, __VA_ARGS__))

INLINE void clear_sums(const int height, Accumulators *sums) {
    UNROLL(12)
    for (int i = 0; i < height; i++)
        sums->rows[i][0] = sums->rows[i][1] = vec_splat(0);
}

INLINE void store_sums_as(const Epilogue epilogue, const int height, const Accumulators *sums,
                          const Strip *strip, int64_t col) {
    UNROLL(12)
    for (int i = 0; i < height; i++)
        store_row(epilogue, strip, i, col, sums->rows[i][0], sums->rows[i][1]);
}

INLINE void store_sums(const int height, const Accumulators *sums, const Strip *strip,
                       int64_t col) {
    if (strip->rows == height && strip->cols - col >= TILE_COLS) {
        WITH_EPILOGUE(strip->epilogue, store_sums_as, height, sums, strip, col);
    } else {
        Vec spilled[TILE_ROWS][2];
        UNROLL(12)
        for (int i = 0; i < height; i++) {
            spilled[i][0] = sums->rows[i][0];
            spilled[i][1] = sums->rows[i][1];
        }
        store_tile(strip, (const Vec(*)[2])spilled, col);
    }
}

// See GemmKernels.peak_loop. The volatile variable stops the compiler from removing the arithmetic.
static void peak_loop(int64_t rounds) {
    volatile Vec unknown = vec_splat(0x1p-20F);
    const Vec operand = unknown;
    Vec sums[2 * TILE_ROWS];
    UNROLL(24)
    for (int i = 0; i < 2 * TILE_ROWS; i++)
        sums[i] = unknown;
    for (int64_t round = 0; round < rounds; round++) {
        UNROLL(24)
        for (int i = 0; i < 2 * TILE_ROWS; i++)
            sums[i] = multiply_add(operand, operand, sums[i]);
    }
    UNROLL(24)
    for (int i = 0; i < 2 * TILE_ROWS; i++)
        unknown = sums[i];
}
