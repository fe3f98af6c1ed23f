// GEMM kernels on Arm's BFMMLA, which multiplies two rows of A by two columns of B over two words
// (BF16 pairs) of K, giving a 2 x 2 block of sums. Panels are therefore [words / 2][width][2].
#include "engine/backend/cpu/kernels/accumulators.h"
#include "engine/backend/cpu/kernels/pack.h"

enum { BLOCK_COLS = TILE_COLS / 2 };

INLINE Vec multiply_add(Vec a, Vec b, Vec sum) {
    return vbfmmlaq_f32(sum, vreinterpretq_bf16_f32(a), vreinterpretq_bf16_f32(b));
}

INLINE void zip_words(const int64_t width, PanelWord *panel, int64_t words) {
    for (PanelWord *at = panel; at < panel + words * width; at += 2 * width) {
        Vec rows[2][TILE_ROWS / LANES] = {0};
        for (int64_t i = 0; i < width / LANES; i++) {
            rows[0][i] = load_f32(at + i * LANES, LANES);
            rows[1][i] = load_f32(at + width + i * LANES, LANES);
        }
        for (int64_t i = 0; i < width / LANES; i++) {
            store_f32(at + 2 * i * LANES, vzip1q_f32(rows[0][i], rows[1][i]), LANES);
            store_f32(at + (2 * i + 1) * LANES, vzip2q_f32(rows[0][i], rows[1][i]), LANES);
        }
    }
}

static void pack_a(const Panels *to, const PackSource *from, int64_t lanes, int64_t depth) {
    pack_as(BF16_TO_PAIRS, TILE_ROWS, to, from, lanes, depth);
    for (int64_t panel = 0; panel * to->width < lanes; panel++)
        WITH_HEIGHT(to->width, zip_words, panel_at(to, panel), to->words);
}

static void pack_b(const Panels *to, const PackSource *from, int64_t lanes, int64_t depth) {
    pack_as(BF16_TO_PAIRS, TILE_COLS, to, from, lanes, depth);
    for (int64_t panel = 0; panel * TILE_COLS < lanes; panel++)
        zip_words(TILE_COLS, panel_at(to, panel), to->words);
}

// During accumulation, each pair of rows of `sums` holds two output rows as four 2 x 2 blocks.
// blocks_to_rows() rearranges the blocks into rows at the end.
INLINE void blocks_add(const int height, Accumulators *sums, const PanelWord *a,
                       const PanelWord *b) {
    Vec columns[BLOCK_COLS];
#pragma GCC unroll 4
    for (int j = 0; j < BLOCK_COLS; j++)
        columns[j] = load_f32(b + j * LANES, LANES);
#pragma GCC unroll 6
    for (int i = 0; i < height; i += 2) {
        const Vec rows = load_f32(a + 2 * i, LANES);
#pragma GCC unroll 4
        for (int j = 0; j < BLOCK_COLS; j++)
            sums->rows[i + j % 2][j / 2] =
                multiply_add(rows, columns[j], sums->rows[i + j % 2][j / 2]);
    }
}

INLINE void blocks_to_rows(const int height, Accumulators *sums) {
#pragma GCC unroll 12
    for (int i = 0; i < height; i++) {
        const int row = i - i % 2, half = i % 2;
        const VecPair rows = vec_zip_twos(sums->rows[row][half], sums->rows[row + 1][half]);
        sums->rows[row][half] = rows.left;
        sums->rows[row + 1][half] = rows.right;
    }
}

INLINE void multiply_strip_as(const int height, const Strip *strip, const Strip *upcoming,
                              const Panels *as, const PanelWord *panel, const Panels *bs,
                              Prefetch *prefetches) {
    for (int64_t col = 0, j = 0; col < strip->cols; col += TILE_COLS, j++) {
        const PanelWord *a = panel, *b = panel_at(bs, j);
        prefetch_tile(upcoming, col);
        Accumulators sums;
        clear_sums(height, &sums);
        for (int64_t left = bs->words; left > 0; left -= PREFETCH_WORDS) {
            prefetch_some(&prefetches[0]);
            prefetch_some(&prefetches[1]);
            for (int64_t p = min_i64(PREFETCH_WORDS, left); p > 0;
                 p -= 2, a += 2 * as->width, b += 2 * TILE_COLS)
                blocks_add(height, &sums, a, b);
        }
        blocks_to_rows(height, &sums);
        store_sums(height, &sums, strip, col);
    }
}

NOINLINE void multiply_strip(const Strip *strip, const Strip *upcoming, const Panels *a,
                             const PanelWord *panel, const Panels *b, Prefetch *prefetches) {
    WITH_HEIGHT(strip->rows, multiply_strip_as, strip, upcoming, a, panel, b, prefetches);
}

static void multiply(const Panels *a, const Panels *b, const GemmTarget *target,
                     Prefetch *prefetches) {
    for_each_strip(multiply_strip, a, b, target, prefetches, a->words >= 128);
}

const GemmKernels KERNELS(GEMM_BF16) = {
    .tile_rows = TILE_ROWS,
    .tile_row_step = TILE_ROW_STEP,
    .tile_cols = TILE_COLS,
    .word_elements = 2,
    .word_step = 2,
    .pack_a = pack_a,
    .pack_b = pack_b,
    .multiply = multiply,
    .peak_loop = peak_loop,
};
