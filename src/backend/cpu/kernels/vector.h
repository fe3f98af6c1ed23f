// Typed loads and stores and elementary functions, over whichever simd.h is on the include path.
#pragma once

#include <math.h>

#include "backend/cpu/kernels.h"
#include "base/util.h"
#include "simd.h"

#define INLINE static inline __attribute__((always_inline))

// `count` is how many elements are left: a whole vector moves if it is LANES or more. Lanes past
// it load as zero and are not stored.

INLINE Vec load_f32(const void *from, int64_t count) {
    if (count < LANES)
        return vec_load_halves(from, 2 * count);
    Vec value;
    memcpy(&value, from, sizeof value);
    return value;
}

INLINE void store_f32(void *to, Vec value, int64_t count) {
    if (count < LANES)
        vec_store_halves(to, value, 2 * count);
    else
        memcpy(to, &value, sizeof value);
}

INLINE Vec load_bf16(const void *from, int64_t count) {
    return (Vec)(vec_widen(from, count) << 16);
}

// Bit for bit as bf16_from_f32().
INLINE void store_bf16(void *to, Vec value, int64_t count) {
    const VecU bits = (VecU)value, rounded = bits + 0x7FFF + ((bits >> 16) & 1);
    vec_narrow(to, (VecU)vec_if_nan(value, vec_splat(NAN), (Vec)rounded) >> 16, count);
}

// `length` F32 or BF16 elements.
typedef struct {
    void *data;
    Dtype dtype;
    int64_t length;
} Span;

INLINE Span row_span(Tensor t, int64_t row) {
    return (Span){t.data ? tensor_at(t, row, 0) : NULL, t.dtype, t.cols};
}

INLINE Span flat_span(Tensor t, int64_t end) {
    return (Span){t.data, t.dtype, end};
}

INLINE Span f32_span(const float *data, int64_t length) {
    return (Span){(float *)data, DTYPE_F32, length};
}

INLINE Vec load(Span span, int64_t i) {
    return span.dtype == DTYPE_BF16 ? load_bf16((uint16_t *)span.data + i, span.length - i)
                                    : load_f32((float *)span.data + i, span.length - i);
}

INLINE void store(Span span, int64_t i, Vec value) {
    if (span.dtype == DTYPE_BF16)
        store_bf16((uint16_t *)span.data + i, value, span.length - i);
    else
        store_f32((float *)span.data + i, value, span.length - i);
}

INLINE VecI lane_numbers(void) {
    static const int32_t NUMBERS[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (VecI)load_f32(NUMBERS, LANES);
}

// Replaces the lanes past `count`.
INLINE Vec vec_pad(Vec value, int64_t count, float padding) {
    if (count >= LANES)
        return value;
    const VecI kept = lane_numbers() < (int32_t)count;
    return (Vec)((kept & (VecI)value) | (~kept & (VecI)vec_splat(padding)));
}

// Within 2 ulp. Gives exactly 0 below -87.7, saturates at exp(88), and keeps a NaN.
INLINE Vec vec_exp(Vec x) {
    x = vec_min(vec_splat(88), vec_max(vec_splat(-88), x));
    // x = n ln 2 + r. Adding 1.5 * 2^23 leaves the nearest integer n in the low bits.
    const Vec shifted = vec_fma(x, vec_splat(1.44269504F), vec_splat(0x1.8p23F));
    const Vec n = shifted - 0x1.8p23F;
    const Vec r = vec_fma(n, vec_splat(2.12194440e-4F), vec_fma(n, vec_splat(-0.693359375F), x));
    Vec series = vec_fma(r, vec_splat(1.0F / 720), vec_splat(1.0F / 120));
    series = vec_fma(r, series, vec_splat(1.0F / 24));
    series = vec_fma(r, series, vec_splat(1.0F / 6));
    series = vec_fma(r, series, vec_splat(0.5F));
    series = vec_fma(r, series, vec_splat(1));
    series = vec_fma(r, series, vec_splat(1));
    return series * (Vec)(((VecU)shifted + 127) << 23);
}

// Of a positive, normal x = m * 2^n with m near 1, by the series of 2 atanh((m - 1) / (m + 1)).
INLINE Vec vec_log(Vec x) {
    const VecI n = ((VecI)x - 0x3F3504F3) >> 23; // those are the bits of sqrt(1/2)
    const Vec m = (Vec)((VecU)x - ((VecU)n << 23)), z = (m - 1) / (m + 1), square = z * z;
    Vec series = vec_fma(square, vec_splat(2.0F / 7), vec_splat(2.0F / 5));
    series = vec_fma(square, series, vec_splat(2.0F / 3));
    series = vec_fma(square, series, vec_splat(2));
    return vec_fma(__builtin_convertvector(n, Vec), vec_splat(0.693147181F), z * series);
}

INLINE Vec vec_sigmoid(Vec x) {
    return 1 / (1 + vec_exp(-x));
}

INLINE float span_largest(Span x) {
    Vec largest = vec_splat(-INFINITY);
    for (int64_t i = 0; i < x.length; i += LANES)
        largest = vec_max(largest, vec_pad(load(x, i), x.length - i, -INFINITY));
    return vec_largest(largest);
}

// out = factor * x
INLINE void span_scale(Span out, Span x, float factor) {
    for (int64_t i = 0; i < x.length; i += LANES)
        store(out, i, load(x, i) * factor);
}
