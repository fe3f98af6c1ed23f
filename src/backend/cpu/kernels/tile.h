// The register-tiled product, for any instruction that multiplies words and adds into FP32 lanes.
// The including file first defines it as `Vec multiply_add(Vec a, Vec b, Vec sum)`.
#pragma once

#include "backend/cpu/kernels/pack.h"

enum { TILE_COLS = 2 * LANES };

typedef struct {
    Vec rows[TILE_ROWS][2];
} Sums;

// The rows of the target that one panel of A makes.
typedef struct {
    char *out[TILE_ROWS], *addend[TILE_ROWS];
    Dtype out_dtype, addend_dtype;
    bool has_addend;
    int64_t rows, cols;
} Strip;

INLINE void find_strip(Strip *strip, const GemmTarget *target, int64_t first, int64_t height) {
    strip->out_dtype = target->out.dtype;
    strip->addend_dtype = target->addend.dtype;
    strip->has_addend = target->addend.data;
    strip->rows = min_i64(height, target->rows - first);
    strip->cols = target->cols;
    for (int64_t i = 0; i < strip->rows; i++) {
        strip->out[i] = row_start(&target->out, first + i);
        strip->addend[i] = strip->has_addend ? row_start(&target->addend, first + i) : NULL;
    }
}

INLINE void prefetch_rows(char *const *rows, int64_t count, int64_t col, Dtype dtype) {
    const int64_t size = dtype == DTYPE_BF16 ? 2 : 4;
    for (int64_t i = 0; i < count; i++) {
        __builtin_prefetch(rows[i] + col * size, 1, 2);
        __builtin_prefetch(rows[i] + (col + TILE_COLS) * size - 1, 1, 2);
    }
}

INLINE void finish_as(const Dtype out_dtype, const bool has_addend, const Dtype addend_dtype,
                      const Strip *strip, const Sums *sums, int64_t col, int64_t cols) {
    for (int64_t i = 0, rows = strip->rows; i < rows; i++) {
        Vec left = sums->rows[i][0], right = sums->rows[i][1];
        if (has_addend) {
            const Span addend = {strip->addend[i] + col * dtype_size(addend_dtype), addend_dtype,
                                 cols};
            left += load(addend, 0);
            if (cols > LANES)
                right += load(addend, LANES);
        }
        const Span out = {strip->out[i] + col * dtype_size(out_dtype), out_dtype, cols};
        store(out, 0, left);
        if (cols > LANES)
            store(out, LANES, right);
    }
}

// Shallow products spend much of their time here, so the usual cases have no branches in the loop.
static void finish_tile(const Strip *strip, const Sums *sums, int64_t col) {
    const bool whole = strip->cols - col >= TILE_COLS, f32_out = strip->out_dtype == DTYPE_F32;
    if (whole && !strip->has_addend && f32_out)
        finish_as(DTYPE_F32, false, DTYPE_F32, strip, sums, col, TILE_COLS);
    else if (whole && !strip->has_addend)
        finish_as(DTYPE_BF16, false, DTYPE_F32, strip, sums, col, TILE_COLS);
    else if (whole && strip->addend_dtype == DTYPE_F32 && f32_out)
        finish_as(DTYPE_F32, true, DTYPE_F32, strip, sums, col, TILE_COLS);
    else if (whole && strip->addend_dtype == DTYPE_F32)
        finish_as(DTYPE_BF16, true, DTYPE_F32, strip, sums, col, TILE_COLS);
    else
        finish_as(strip->out_dtype, strip->has_addend, strip->addend_dtype, strip, sums, col,
                  min_i64(TILE_COLS, strip->cols - col));
}

// These three are unrolled over a constant height, so that `sums` lives in registers.

INLINE void sums_clear(const int height, Sums *sums) {
#pragma GCC unroll 12
    for (int i = 0; i < height; i++)
        sums->rows[i][0] = sums->rows[i][1] = vec_splat(0);
}

INLINE void sums_add(const int height, Sums *sums, const Word *a, Vec left, Vec right) {
#pragma GCC unroll 12
    for (int i = 0; i < height; i++) {
        const Vec word = vec_splat(f32_from_bits(a[i]));
        sums->rows[i][0] = multiply_add(word, left, sums->rows[i][0]);
        sums->rows[i][1] = multiply_add(word, right, sums->rows[i][1]);
    }
}

INLINE void sums_copy(const int height, Sums *to, const Sums *from) {
#pragma GCC unroll 12
    for (int i = 0; i < height; i++) {
        to->rows[i][0] = from->rows[i][0];
        to->rows[i][1] = from->rows[i][1];
    }
}

// Calls `function` with the least height that covers `rows`, as a constant.
#define WITH_HEIGHT(rows, function, ...)                                                   \
    ((rows) > TILE_ROWS - TILE_ROW_STEP ? function(TILE_ROWS, __VA_ARGS__)                 \
     : (rows) > TILE_ROW_STEP           ? function(TILE_ROWS - TILE_ROW_STEP, __VA_ARGS__) \
                                        : function(TILE_ROW_STEP, __VA_ARGS__))

INLINE void multiply_tile(const int height, Sums *result, const Word *a, int64_t a_width,
                          const Word *b, int64_t words) {
    Sums sums;
    sums_clear(height, &sums);
#pragma GCC unroll 2
    for (int64_t p = 0; p < words; p++, a += a_width, b += TILE_COLS)
        sums_add(height, &sums, a, load_f32(b, LANES), load_f32(b + LANES, LANES));
    sums_copy(height, result, &sums);
}

// A panel of A stays in the L1 cache while the panels of B stream past it from L2.
static void multiply(const Panels *a, const Panels *b, const GemmTarget *target) {
    const bool deep = a->words >= 32; // enough for a prefetch to arrive in time
    for (int64_t row = 0, i = 0; row < target->rows; row += a->width, i++) {
        Strip strip;
        find_strip(&strip, target, row, a->width);
        for (int64_t col = 0, j = 0; col < strip.cols; col += TILE_COLS, j++) {
            if (deep)
                prefetch_rows(strip.out, strip.rows, col, strip.out_dtype);
            if (deep && strip.has_addend && strip.addend[0] != strip.out[0])
                prefetch_rows(strip.addend, strip.rows, col, strip.addend_dtype);
            Sums sums;
            WITH_HEIGHT(strip.rows, multiply_tile, &sums, panel_at(a, i), a->width, panel_at(b, j),
                        a->words);
            finish_tile(&strip, &sums, col);
        }
    }
}

INLINE void multiply_unpacked_tile(const int height, const Packing packing, Sums *result,
                                   const Panels *a, const Rows *b, int64_t depth, int64_t col,
                                   int64_t cols) {
    const int64_t step = packing == BF16_TO_PAIRS ? 2 : 1;
    const Word *words = a->data;
    Sums sums;
    sums_clear(height, &sums);
    for (int64_t p = 0; p < depth; p += step, words += a->width) {
        const char *first = row_start(b, p),
                   *second = step == 2 && p + 1 < depth ? row_start(b, p + 1) : NULL;
        sums_add(height, &sums, words, load_words(packing, first, second, col, cols),
                 load_words(packing, first, second, col + LANES, cols - LANES));
    }
    sums_copy(height, result, &sums);
}

INLINE void multiply_unpacked_as(const Packing packing, const Panels *a, const Rows *b,
                                 int64_t depth, const GemmTarget *target) {
    Strip strip;
    find_strip(&strip, target, 0, a->width);
    for (int64_t col = 0; col < strip.cols; col += TILE_COLS) {
        Sums sums;
        if (strip.cols - col >= TILE_COLS)
            WITH_HEIGHT(strip.rows, multiply_unpacked_tile, packing, &sums, a, b, depth, col,
                        TILE_COLS);
        else
            WITH_HEIGHT(strip.rows, multiply_unpacked_tile, packing, &sums, a, b, depth, col,
                        strip.cols - col);
        finish_tile(&strip, &sums, col);
    }
}

static void spin(int64_t rounds) {
    volatile Vec unknown = vec_splat(0x1p-20F);
    const Vec factor = unknown;
    Vec sums[2 * TILE_ROWS];
#pragma GCC unroll 24
    for (int i = 0; i < 2 * TILE_ROWS; i++)
        sums[i] = unknown;
    for (int64_t round = 0; round < rounds; round++) {
#pragma GCC unroll 24
        for (int i = 0; i < 2 * TILE_ROWS; i++)
            sums[i] = multiply_add(factor, factor, sums[i]);
    }
#pragma GCC unroll 24
    for (int i = 0; i < 2 * TILE_ROWS; i++)
        unknown = sums[i];
}
