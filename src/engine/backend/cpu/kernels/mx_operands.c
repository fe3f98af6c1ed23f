// Rounds a product's factors to MXFP8, in 16-bit integers. Whatever its block's scale, a value that
// is normal in E4M3 just keeps three bits of mantissa, and all but about one in 10,000 are. Only a
// block with one that is not, or with an infinity or a NaN, takes the long way.
#include "engine/backend/cpu/kernels/mx_rounding.h"

enum { MAGNITUDE = 0x7FFF, INFINITE = 0x7F80 };

INLINE VecH keep_three_bits(VecH x) {
    return (x + 7 + ((x >> 4) & 1)) & 0xFFF0;
}

// Less one, so that zero, which is exact at any scale, counts as huge.
INLINE VecH magnitude_less_one(VecH x) {
    return (x & MAGNITUDE) - 1;
}

// A block is plain if no smallness is below this: its scale times 2^-6, less one.
INLINE VecH fast_path_limit(VecH largest) {
    const VecH exponent = halves_max((largest + 0x1F) & INFINITE, (VecH){0} + (15 << 7));
    return (exponent - (14 << 7) - 1) | (VecH)(largest >= INFINITE);
}

INLINE Vec round_exactly(Vec x, VecI scale) {
    return decoded_value(x, nearest_e4m3(x, scale), scale);
}

NOINLINE void round_block_across(uint16_t *to, const uint16_t *from, int64_t count) {
    const uint32_t mode = subnormals_keep();
    Vec largest = vec_splat(0);
    for (int64_t i = 0; i < count; i += LANES)
        largest = vec_max(magnitude_of(load_bf16(from + i, count - i)), largest);
    const VecI scale = scale_for(vec_splat(vec_largest(largest)));
    for (int64_t i = 0; i < count; i += LANES)
        store_bf16(to + i, round_exactly(load_bf16(from + i, count - i), scale), count - i);
    subnormals_restore(mode);
}

INLINE uint16_t largest_half(VecH x) {
    const VecU words = (VecU)halves_max(x, (VecH)((VecU)x >> 16)) & 0xFFFF;
    return (uint16_t)vec_largest(__builtin_convertvector((VecI)words, Vec));
}

// The row's largest value bounds every block's, so one test clears most rows.
static void round_across(const RowView *to, const RowView *from, int64_t rows, int64_t cols) {
    for (int64_t row = 0; row < rows; row++) {
        const uint16_t *x = (const uint16_t *)row_start(from, row);
        uint16_t *out = (uint16_t *)row_start(to, row);
        VecH largest = {0}, smallest = largest - 1;
        EACH_STEP(i, 0, cols, PAIR, {
            const VecH some = load_halves(x + i, cols - i);
            largest = halves_max(largest, some & MAGNITUDE);
            smallest = halves_min(smallest, magnitude_less_one(some));
            store_halves(out + i, keep_three_bits(some), cols - i);
        });
        const VecH limit = fast_path_limit((VecH){0} + largest_half(largest));
        if (!halves_any_below(smallest, limit))
            continue;
        for (int64_t block = 0; block < cols; block += MX_BLOCK) {
            const int64_t end = min_i64(block + MX_BLOCK, cols);
            smallest = (VecH){0} - 1;
            EACH_STEP(i, block, end, PAIR, {
                smallest = halves_min(smallest, magnitude_less_one(load_halves(x + i, end - i)));
            });
            if (halves_any_below(smallest, limit))
                round_block_across(out + block, x + block, end - block);
        }
    }
}

NOINLINE void round_blocks_down(const RowView *to, const char *const *from, int64_t rows,
                                int64_t first, int64_t end) {
    const uint32_t mode = subnormals_keep();
    for (int64_t col = first; col < end; col += LANES) {
        Vec values[MX_BLOCK], largest = vec_splat(0);
        for (int64_t i = 0; i < rows; i++) {
            values[i] = load_bf16(from[i] + 2 * col, end - col);
            largest = vec_max(magnitude_of(values[i]), largest);
        }
        const VecI scale = scale_for(largest);
        for (int64_t i = 0; i < rows; i++)
            store_bf16(row_start(to, i) + 2 * col, round_exactly(values[i], scale), end - col);
    }
    subnormals_restore(mode);
}

static void round_down(const RowView *to, const RowView *from, int64_t rows, int64_t cols) {
    const char *x[MX_BLOCK];
    for (int64_t i = 0; i < rows; i++)
        x[i] = row_start(from, i);
    char *const out = to->data;
    const int64_t stride = to->stride;
    EACH_STEP(col, 0, cols, PAIR, {
        VecH largest = {0}, smallest = largest - 1;
        for (int64_t i = 0; i < rows; i++) {
            const VecH some = load_halves(x[i] + 2 * col, cols - col);
            largest = halves_max(largest, some & MAGNITUDE);
            smallest = halves_min(smallest, magnitude_less_one(some));
            store_halves(out + i * stride + 2 * col, keep_three_bits(some), cols - col);
        }
        if (halves_any_below(smallest, fast_path_limit(largest)))
            round_blocks_down(to, x, rows, col, min_i64(col + PAIR, cols));
    });
}

const MxOperandKernels KERNELS(MX_OPERAND_KERNELS) = {.across = round_across, .down = round_down};
