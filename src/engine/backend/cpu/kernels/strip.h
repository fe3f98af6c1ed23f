// The GEMM epilogue, which stores finished tiles, and the prefetching that overlaps with the tiles.
#pragma once

#include "engine/backend/cpu/kernels/vector.h"

enum { TILE_COLS = 2 * LANES, MAX_STRIP_ROWS = 32 };

// Prefetches the next `rows_each` rows, if any are left.
INLINE void prefetch_some(Prefetch *fetch) {
    if (fetch->next == fetch->end)
        return;
    const int64_t end = min_i64(fetch->next + fetch->rows_each, fetch->end),
                  bytes = fetch->row_bytes;
    for (int64_t row = fetch->next; row < end; row++) {
        const char *start = row_start(&fetch->rows, row);
        for (int64_t byte = 0; byte < bytes; byte += CACHE_LINE)
            __builtin_prefetch(start + byte, 0, 2);
        if ((uintptr_t)start % CACHE_LINE)
            __builtin_prefetch(start + bytes - 1, 0, 2);
    }
    fetch->next = end;
}

// Full tiles have a specialized epilogue for each type of output, with and without an addend.
typedef enum { TO_F32, TO_BF16, ADD_TO_F32, ADD_TO_BF16 } Epilogue;

// Calls `function` with a specialized epilogue as a compile-time constant.
#define WITH_EPILOGUE(epilogue, function, ...)                    \
    ((epilogue) == ADD_TO_F32 ? function(ADD_TO_F32, __VA_ARGS__) \
     : (epilogue) == TO_F32   ? function(TO_F32, __VA_ARGS__)     \
     : (epilogue) == TO_BF16  ? function(TO_BF16, __VA_ARGS__)    \
                              : function(ADD_TO_BF16, __VA_ARGS__))

// A strip is the rows of the output that one panel of A produces.
typedef struct {
    char *out[MAX_STRIP_ROWS], *addend[MAX_STRIP_ROWS];
    Dtype out_dtype, addend_dtype;
    bool has_addend;
    Epilogue epilogue;
    int64_t rows, cols;
} Strip;

INLINE void find_strip(Strip *strip, const GemmTarget *target, int64_t first, int64_t height) {
    const RowView out = target->out, addend = target->addend;
    const int64_t rows = min_i64(height, target->rows - first);
    const bool f32 = out.dtype == DTYPE_F32;
    strip->out_dtype = out.dtype;
    strip->addend_dtype = addend.dtype;
    strip->has_addend = addend.data;
    strip->epilogue = addend.data ? (f32 ? ADD_TO_F32 : ADD_TO_BF16) : f32 ? TO_F32 : TO_BF16;
    strip->rows = rows;
    strip->cols = target->cols;
    for (int64_t i = 0; i < rows; i++) {
        strip->out[i] = row_start(&out, first + i);
        strip->addend[i] = addend.data ? row_start(&addend, first + i) : NULL;
    }
}

INLINE void prefetch_rows(char *const *rows, int64_t count, int64_t col, Dtype dtype) {
    const int64_t size = dtype == DTYPE_BF16 ? 2 : 4, last = (col + TILE_COLS) * size - 1;
    for (int64_t i = 0; i < count; i++) {
        __builtin_prefetch(rows[i] + last, 1, 3);
        if (TILE_COLS * size > CACHE_LINE)
            __builtin_prefetch(rows[i] + last - CACHE_LINE, 1, 3);
    }
}

INLINE void prefetch_tile(const Strip *strip, int64_t col) {
    prefetch_rows(strip->out, strip->rows, col, strip->out_dtype);
    if (strip->rows > 0 && strip->has_addend && strip->addend[0] != strip->out[0])
        prefetch_rows(strip->addend, strip->rows, col, strip->addend_dtype);
}

// Adds the addend to one row of a full-width tile, and stores the row.
INLINE void store_row(const Epilogue epilogue, const Strip *strip, int64_t row, int64_t col,
                      Vec left, Vec right) {
    if (epilogue == ADD_TO_F32 || epilogue == ADD_TO_BF16) {
        const char *addend = strip->addend[row];
        if (__builtin_expect(strip->addend_dtype == DTYPE_F32, true)) {
            left += load_f32(addend + 4 * col, LANES);
            right += load_f32(addend + 4 * (col + LANES), LANES);
        } else {
            left += load_bf16(addend + 2 * col, LANES);
            right += load_bf16(addend + 2 * (col + LANES), LANES);
        }
    }
    char *out = strip->out[row];
    if (epilogue == TO_F32 || epilogue == ADD_TO_F32) {
        store_f32(out + 4 * col, left, LANES);
        store_f32(out + 4 * (col + LANES), right, LANES);
    } else {
        store_f32(out + 2 * col, (Vec)round_to_halves(left, right), LANES);
    }
}

// The general epilogue, for a tile of any shape and type whose sums are in memory.
static void store_tile(const Strip *strip, const Vec (*sums)[2], int64_t col) {
    const int64_t cols = min_i64(TILE_COLS, strip->cols - col);
    for (int64_t i = 0; i < strip->rows; i++) {
        const FloatSpan out = {strip->out[i] + col * dtype_size(strip->out_dtype), strip->out_dtype,
                               cols};
        for (int64_t half = 0; half < 2 && half * LANES < cols; half++) {
            Vec sum = sums[i][half];
            if (strip->has_addend)
                sum += load((FloatSpan){strip->addend[i] + col * dtype_size(strip->addend_dtype),
                                        strip->addend_dtype, cols},
                            half * LANES);
            store(out, half * LANES, sum);
        }
    }
}

typedef void StripKernel(const Strip *strip, const Strip *upcoming, const Panels *a,
                         const PanelWord *panel, const Panels *b, Prefetch *prefetches);

// Runs `kernel` on each strip. The kernel prefetches the output of the strip `upcoming`, which is
// normally the next strip. If `large_k` is set it is the current strip, because a tile then takes
// long enough for its own output to arrive before it is stored.
INLINE void for_each_strip(StripKernel *kernel, const Panels *a, const Panels *b,
                           const GemmTarget *target, Prefetch *prefetches, bool large_k) {
    Strip strips[2];
    find_strip(&strips[0], target, 0, a->width);
    for (int64_t row = 0, i = 0; row < target->rows; row += a->width, i++) {
        find_strip(&strips[(i + 1) % 2], target, row + a->width, a->width);
        kernel(&strips[i % 2], &strips[(i + !large_k) % 2], a, panel_at(a, i), b, prefetches);
    }
}
