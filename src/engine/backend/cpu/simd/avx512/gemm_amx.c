// GEMM kernels on AMX. Each of its eight tile registers holds 16 rows of 16 BF16 pairs. Four
// registers accumulate a 32 x 32 output tile, two hold rows of A, and two hold packed B.
#include "engine/backend/cpu/kernels/pack.h"
#include "engine/backend/cpu/kernels/strip.h"

enum { SIDE = 16, ROW_BYTES = SIDE * sizeof(PanelWord), REGISTERS = 8 };

// A compiler barrier, because GCC does not know which memory the tile instructions read.
INLINE void finish_stores(const void *read_next) {
    __asm__ volatile("" : : "r"(read_next) : "memory");
}

static void enter(void) {
    _Alignas(64) struct {
        uint8_t palette, start_row, reserved[14];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } config = {.palette = 1};
    for (int i = 0; i < REGISTERS; i++) {
        config.row_bytes[i] = ROW_BYTES;
        config.rows[i] = SIDE;
    }
    finish_stores(&config);
    _tile_loadconfig(&config);
}

static void leave(void) {
    _tile_release();
}

static void pack_b(const Panels *to, const PackSource *from, int64_t lanes, int64_t depth) {
    pack_as(BF16_TO_PAIRS, TILE_COLS, to, from, lanes, depth);
}

// AMX loads A by rows, so each 16 x 16 square is transposed unless the panel is `by_rows`.
static void pack_a(const Panels *to, const PackSource *from, int64_t lanes, int64_t depth) {
    pack_b(to, from, lanes, depth);
    for (int64_t panel = 0; !to->by_rows && panel * to->width < lanes; panel++) {
        for (int64_t word = 0; word < to->words; word += SIDE) {
            for (int64_t lane = 0; lane < to->width; lane += SIDE) {
                PanelWord *square = panel_at(to, panel) + word * to->width + lane;
                Vec rows[SIDE];
#pragma GCC unroll 16
                for (int i = 0; i < SIDE; i++)
                    rows[i] = load_f32(square + i * to->width, LANES);
                vec_transpose(rows);
                store_transposed(BF16_TO_PAIRS, square, to->width, rows, SIDE);
            }
        }
    }
}

INLINE void multiply_tile(const bool tall, Vec (*sums)[2], const Panels *as, const PanelWord *a,
                          const PanelWord *b, Prefetch *prefetches) {
    const int64_t a_stride = (as->by_rows ? ROW_WORDS : as->width) * (int64_t)sizeof(PanelWord);
    const int64_t a_step = as->by_rows ? SIDE : SIDE * as->width;
    const int64_t lower = as->by_rows ? SIDE * ROW_WORDS : SIDE;
    _tile_zero(0);
    _tile_zero(1);
    if (tall) {
        _tile_zero(2);
        _tile_zero(3);
    }
    for (int64_t word = 0; word < as->words; word += SIDE, a += a_step, b += SIDE * TILE_COLS) {
        _tile_loadd(4, a, a_stride);
        _tile_stream_loadd(6, b, 2 * ROW_BYTES); // so that B does not push A out of the L1 cache
        _tile_dpbf16ps(0, 4, 6);
        _tile_stream_loadd(7, b + SIDE, 2 * ROW_BYTES);
        _tile_dpbf16ps(1, 4, 7);
        if (tall) {
            _tile_loadd(5, a + lower, a_stride);
            _tile_dpbf16ps(2, 5, 6);
            _tile_dpbf16ps(3, 5, 7);
        }
        if (word % PREFETCH_WORDS == 0) {
            prefetch_some(&prefetches[0]);
            prefetch_some(&prefetches[1]);
        }
    }
    _tile_stored(0, &sums[0][0], 2 * ROW_BYTES);
    _tile_stored(1, &sums[0][1], 2 * ROW_BYTES);
    if (tall) {
        _tile_stored(2, &sums[SIDE][0], 2 * ROW_BYTES);
        _tile_stored(3, &sums[SIDE][1], 2 * ROW_BYTES);
    }
}

INLINE void store_tile_rows(const Epilogue epilogue, const Strip *strip, Vec (*sums)[2],
                            int64_t col) {
    for (int64_t i = 0, rows = strip->rows; i < rows; i++)
        store_row(epilogue, strip, i, col, sums[i][0], sums[i][1]);
}

NOINLINE void multiply_strip(const Strip *strip, const Strip *upcoming, const Panels *a,
                             const PanelWord *panel, const Panels *b, Prefetch *prefetches) {
    Vec sums[2 * SIDE][2];
    finish_stores(panel);
    for (int64_t col = 0, j = 0; col < strip->cols; col += TILE_COLS, j++) {
        prefetch_tile(upcoming, col);
        if (strip->rows > SIDE)
            multiply_tile(true, sums, a, panel, panel_at(b, j), prefetches);
        else
            multiply_tile(false, sums, a, panel, panel_at(b, j), prefetches);
        if (strip->cols - col < TILE_COLS)
            store_tile(strip, (const Vec(*)[2])sums, col);
        else
            WITH_EPILOGUE(strip->epilogue, store_tile_rows, strip, sums, col);
    }
}

static void multiply(const Panels *a, const Panels *b, const GemmTarget *target,
                     Prefetch *prefetches) {
    for_each_strip(multiply_strip, a, b, target, prefetches, a->words >= 128);
}

static void peak_loop(int64_t rounds) {
    PanelWord ones[SIDE]; // loaded with a stride of 0, so it fills every row
    for (int i = 0; i < SIDE; i++)
        ones[i] = 0x3F803F80;
    finish_stores(ones);
    _tile_loadd(4, ones, 0);
    _tile_loadd(6, ones, 0);
    finish_stores(ones);
    for (int64_t round = 0; round < rounds; round++) {
        _tile_dpbf16ps(0, 4, 6);
        _tile_dpbf16ps(1, 4, 6);
        _tile_dpbf16ps(2, 4, 6);
        _tile_dpbf16ps(3, 4, 6);
    }
}

const GemmKernels KERNELS(GEMM_AMX) = {
    .tile_rows = 2 * SIDE,
    .tile_row_step = SIDE,
    .tile_cols = TILE_COLS,
    .word_elements = 2,
    .word_step = SIDE,
    .supports_by_rows = true,
    .pack_a = pack_a,
    .pack_b = pack_b,
    .multiply = multiply,
    .peak_loop = peak_loop,
    .enter = enter,
    .leave = leave,
};
