// Matrix kernels on AVX-512 BF16, whose vdpbf16ps does two multiply-adds in each lane.
#include "backend/cpu/kernels/vector.h"

INLINE Vec multiply_add(Vec a, Vec b, Vec sum) {
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}

#include "backend/cpu/kernels/tile.h"

static void pack_rows(const Panels *to, const Rows *from, int64_t lanes, int64_t depth) {
    pack_rows_as(BF16_TO_PAIRS, to, from, lanes, depth);
}

static void pack_cols(const Panels *to, const Rows *from, int64_t lanes, int64_t depth) {
    pack_cols_as(BF16_TO_PAIRS, to, from, lanes, depth);
}

static void multiply_unpacked(const Panels *a, const Rows *b, int64_t depth,
                              const GemmTarget *target) {
    multiply_unpacked_as(BF16_TO_PAIRS, a, b, depth, target);
}

const GemmKernels GEMM_BF16_PAIRS = {
    .tile_rows = TILE_ROWS,
    .tile_row_step = TILE_ROW_STEP,
    .tile_cols = TILE_COLS,
    .word_elements = 2,
    .pack_rows = pack_rows,
    .pack_cols = pack_cols,
    .multiply = multiply,
.spin = spin, .word_step = 1,
    .multiply_unpacked = multiply_unpacked,
};
