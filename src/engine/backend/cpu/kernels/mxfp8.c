// E4M3 codes and E8M0 scales. These must run with subnormal numbers kept.
#include "engine/backend/cpu/kernels/mx_rounding.h"

typedef uint8_t VecBytes __attribute__((vector_size(LANES)));
// GCC makes vector code of a conversion only if it doubles or halves the width.
typedef uint16_t VecShorts __attribute__((vector_size(2 * LANES)));

INLINE VecI load_bytes(const void *from, int64_t count) {
    VecBytes bytes = {0};
    if (count >= LANES)
        memcpy(&bytes, from, LANES);
    else
        memcpy(&bytes, from, (size_t)count);
    const VecShorts shorts = __builtin_convertvector(bytes, VecShorts);
    return (VecI)vec_widen(&shorts, LANES);
}

INLINE void store_bytes(void *to, VecI value, int64_t count) {
    VecShorts shorts;
    vec_narrow(&shorts, (VecU)value, LANES);
    const VecBytes bytes = __builtin_convertvector(shorts, VecBytes);
    if (count >= LANES)
        memcpy(to, &bytes, LANES);
    else
        memcpy(to, &bytes, (size_t)count);
}

typedef struct {
    VecI nonzero, underflowed;
    Vec squares, error_squares;
} RoundingSums;

INLINE void encode(const QuantizeArgs *a, RoundingSums *statistics, int64_t row, int64_t col,
                   int64_t count, Vec x, VecI scale) {
    const Vec rounded = nearest_e4m3(x, scale), decoded = decoded_value(x, rounded, scale);
    const VecI sign = (VecI)x & INT32_MIN;
    if (tensor_present(a->mx.codes)) {
        const VecI subnormal = (VecI)(rounded + 0x1p14F) & 15,
                   normal = ((VecI)rounded >> 20) - (120 << 3);
        const VecI code = pick(rounded < 0x1p-6F, subnormal, normal) | (VecI)((VecU)sign >> 24);
        store_bytes(tensor_at(a->mx.codes, row, col),
                    (VecI)vec_if_nan(x, (Vec)splat_int(0x7F), (Vec)code), count);
    }
    if (statistics) {
        statistics->nonzero -= x != 0;
        statistics->underflowed -= (x != 0) & (decoded == 0);
        statistics->squares = vec_fma(x, x, statistics->squares);
        statistics->error_squares = vec_fma(decoded - x, decoded - x, statistics->error_squares);
    }
}

INLINE void quantize_down(const QuantizeArgs *a, const MxBand *band, RoundingSums *statistics,
                          int64_t col) {
    const int64_t count = band->cols - col;
    Vec values[MX_BLOCK], largest = vec_splat(0);
    for (int64_t i = 0; i < band->rows; i++) {
        values[i] = load_bf16(row_start(&band->x, i) + 2 * col, count);
        largest = vec_max(magnitude_of(values[i]), largest);
    }
    const VecI scale = scale_for(largest);
    if (tensor_present(a->mx.scales))
        store_bytes(tensor_at(a->mx.scales, band->first / MX_BLOCK, col), scale, count);
    for (int64_t i = 0; i < band->rows; i++)
        encode(a, statistics, band->first + i, col, count, values[i], scale);
}

INLINE void quantize_across(const QuantizeArgs *a, const MxBand *band, RoundingSums *statistics,
                            int64_t row) {
    const FloatSpan x = {row_start(&band->x, row), DTYPE_BF16, band->cols};
    for (int64_t block = 0; block < x.length; block += MX_BLOCK) {
        const int64_t end = min_i64(block + MX_BLOCK, x.length);
        Vec largest = vec_splat(0);
        for (int64_t col = block; col < end; col += LANES)
            largest = vec_max(magnitude_of(load(x, col)), largest);
        const VecI scale = scale_for(vec_splat(vec_largest(largest)));
        if (tensor_present(a->mx.scales))
            *(uint8_t *)tensor_at(a->mx.scales, band->first + row, block / MX_BLOCK) =
                (uint8_t)scale[0];
        for (int64_t col = block; col < end; col += LANES)
            encode(a, statistics, band->first + row, col, end - col, load(x, col), scale);
    }
}

INLINE void quantize_band(const QuantizeArgs *a, const MxBand *band, RoundingSums *statistics) {
    for (int64_t col = 0; a->mx.down_columns && col < band->cols; col += LANES)
        quantize_down(a, band, statistics, col);
    for (int64_t row = 0; !a->mx.down_columns && row < band->rows; row++)
        quantize_across(a, band, statistics, row);
}

static void quantize(const QuantizeArgs *args, const MxBand *band) {
    const QuantizeArgs a = *args; // a copy, which the stores cannot alias
    if (!band->statistics) {
        quantize_band(&a, band, NULL);
        return;
    }
    RoundingSums statistics = {{0}};
    quantize_band(&a, band, &statistics);
    band->statistics[MX_NONZERO] = vec_sum(__builtin_convertvector(statistics.nonzero, Vec));
    band->statistics[MX_UNDERFLOWED] =
        vec_sum(__builtin_convertvector(statistics.underflowed, Vec));
    band->statistics[MX_SQUARES] = vec_sum(statistics.squares);
    band->statistics[MX_ERROR_SQUARES] = vec_sum(statistics.error_squares);
}

static void dequantize(const void *args, int64_t first, int64_t end) {
    const DequantizeArgs *a = args;
    const MxTensor mx = a->mx;
    const int64_t cols = a->out.cols;
    const uint32_t mode = subnormals_keep();
    for (int64_t row = first; row < end; row++) {
        const uint8_t *scales = tensor_at(mx.scales, mx.down_columns ? row / MX_BLOCK : row, 0),
                      *codes = tensor_at(mx.codes, row, 0);
        uint16_t *out = tensor_at(a->out, row, 0);
        EACH_STEP(col, 0, cols, LANES, {
            const VecI code = load_bytes(codes + col, cols - col), low = code & 0x7F;
            const VecI scale = mx.down_columns ? load_bytes(scales + col, cols - col)
                                               : splat_int(scales[col / MX_BLOCK]);
            const VecI subnormal = (VecI)(__builtin_convertvector(low, Vec) * 0x1p-9F);
            const VecI bits =
                pick(low < 8, subnormal,
                     pick(low == 0x7F, (VecI)vec_splat(NAN), (low + (120 << 3)) << 20));
            store_bf16(out + col, (Vec)((VecU)bits | ((VecU)code >> 7 << 31)) * power_of_two(scale),
                       cols - col);
        });
    }
    subnormals_restore(mode);
}

const MxKernels KERNELS(MX_KERNELS) = {.quantize = quantize, .dequantize = dequantize};
