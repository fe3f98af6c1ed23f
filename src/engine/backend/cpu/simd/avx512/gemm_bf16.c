// GEMM kernels on AVX-512 BF16, whose vdpbf16ps does two multiply-adds in each lane.
#define WIDE_TILES false

#include "engine/backend/cpu/kernels/unpacked.h"

INLINE Vec multiply_add(Vec a, Vec b, Vec sum) {
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}

static void pack_a(const Panels *to, const PackSource *from, int64_t lanes, int64_t depth) {
    pack_as(BF16_TO_PAIRS, TILE_ROWS, to, from, lanes, depth);
}

static void pack_b(const Panels *to, const PackSource *from, int64_t lanes, int64_t depth) {
    pack_as(BF16_TO_PAIRS, TILE_COLS, to, from, lanes, depth);
}

static void multiply_unpacked(const Panels *a, const PackSource *b, int64_t depth,
                              const GemmTarget *target) {
    multiply_unpacked_as(BF16_TO_PAIRS, a, b, depth, target);
}

const GemmKernels KERNELS(GEMM_BF16) = {
    .tile_rows = TILE_ROWS,
    .tile_row_step = TILE_ROW_STEP,
    .tile_cols = TILE_COLS,
    .word_elements = 2,
    .word_step = 1,
    .supports_by_rows = true,
    .pack_a = pack_a,
    .pack_b = pack_b,
    .multiply = multiply,
    .multiply_unpacked = multiply_unpacked,
    .peak_loop = peak_loop,
};
