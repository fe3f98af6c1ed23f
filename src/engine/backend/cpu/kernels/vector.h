// Typed vector loads and stores, and elementary functions, built on the simd.h in the include path.
#pragma once

#include <math.h>

#include "base/util.h"
#include "engine/backend/cpu/kernels.h"
#include "simd.h"

// The build defines ISA as the instruction set's name, which KERNELS() appends to a symbol.
#define JOIN_NAMES(name, isa) name##_##isa
#define WITH_ISA(name, isa) JOIN_NAMES(name, isa)
#define KERNELS(name) WITH_ISA(name, ISA)

// Inlining and unrolling make many copies of each loop. Sanitizer and emulation builds turn them
// off, and compile several times faster.
#ifdef COMPACT_KERNELS
#define INLINE static inline
#define UNROLL(times)
#else
#define INLINE static inline __attribute__((always_inline))
#define PRAGMA(text) _Pragma(#text)
#define UNROLL(times) PRAGMA(GCC unroll times)
#endif
#define NOINLINE static __attribute__((noinline))

// `count` is the number of elements that remain. If it is LANES or more, a whole vector is moved.
// Otherwise the lanes past `count` load as zero and are not stored.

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

// Loads up to 2 * LANES 16-bit values.
INLINE VecH load_halves(const void *from, int64_t count) {
    return (VecH)(count < 2 * LANES ? vec_load_halves(from, count) : load_f32(from, LANES));
}

INLINE void store_halves(void *to, VecH value, int64_t count) {
    if (count < 2 * LANES)
        vec_store_halves(to, (Vec)value, count);
    else
        store_f32(to, (Vec)value, LANES);
}

// Rounds to BF16 in the upper half of each lane, with exactly the bits that bf16_from_f32() gives.
INLINE VecU round_to_upper(Vec value) {
    const VecU bits = (VecU)value, rounded = bits + 0x7FFF + ((bits >> 16) & 1);
    return (VecU)vec_if_nan(value, vec_splat(NAN), (Vec)rounded);
}

// Rounds two vectors to packed BF16. It may flush subnormals, and may not canonicalize NaNs.
INLINE VecH round_to_halves(Vec left, Vec right) {
#ifdef HAS_NARROW_PAIR
    return narrow_pair(left, right);
#else
    return upper_halves(round_to_upper(left), round_to_upper(right));
#endif
}

INLINE void store_bf16(void *to, Vec value, int64_t count) {
    vec_narrow(to, round_to_upper(value) >> 16, count);
}

// An array of `length` F32 or BF16 elements.
typedef struct {
    void *data;
    Dtype dtype;
    int64_t length;
} FloatSpan;

INLINE FloatSpan row_of(Tensor t, int64_t row, int64_t length) {
    return (FloatSpan){t.data ? tensor_at(t, row, 0) : NULL, t.dtype, length};
}

INLINE FloatSpan row_span(Tensor t, int64_t row) {
    return row_of(t, row, t.cols);
}

INLINE FloatSpan flat_span(Tensor t, int64_t end) {
    return (FloatSpan){t.data, t.dtype, end};
}

INLINE FloatSpan f32_span(const float *data, int64_t length) {
    return (FloatSpan){(float *)data, DTYPE_F32, length};
}

INLINE Vec load(FloatSpan span, int64_t i) {
    return span.dtype == DTYPE_BF16 ? load_bf16((uint16_t *)span.data + i, span.length - i)
                                    : load_f32((float *)span.data + i, span.length - i);
}

INLINE void store(FloatSpan span, int64_t i, Vec value) {
    if (span.dtype == DTYPE_BF16)
        store_bf16((uint16_t *)span.data + i, value, span.length - i);
    else
        store_f32((float *)span.data + i, value, span.length - i);
}

// Working on two vectors at a time halves the cost of converting to BF16.
enum { PAIR = 2 * LANES };

INLINE VecPair load_pair(FloatSpan span, int64_t i) {
    const int64_t count = span.length - i;
    if (count < PAIR)
        return (VecPair){load(span, i), count > LANES ? load(span, i + LANES) : vec_splat(0)};
    span.length = i + PAIR;
    return (VecPair){load(span, i), load(span, i + LANES)};
}

INLINE void store_pair(FloatSpan span, int64_t i, Vec left, Vec right) {
    const int64_t count = span.length - i;
    if (span.dtype == DTYPE_BF16) {
        store_halves((uint16_t *)span.data + i, round_to_halves(left, right), count);
    } else if (count >= PAIR) {
        store_f32((float *)span.data + i, left, LANES);
        store_f32((float *)span.data + i + LANES, right, LANES);
    } else {
        store(span, i, left);
        if (count > LANES)
            store(span, i + LANES, right);
    }
}

// A loop over [first, length) whose body is compiled twice. In the copy for whole steps, the
// compiler drops the bounds checks of spans with that `length`. The other copy handles the tail.
#define EACH_STEP(i, first, length, step, ...)    \
    do {                                          \
        int64_t i = (first);                      \
        for (; (length)-i >= (step); i += (step)) \
            __VA_ARGS__                           \
        if (i < (length))                         \
            __VA_ARGS__                           \
    } while (0)

INLINE VecI lane_numbers(void) {
    static const int32_t NUMBERS[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (VecI)load_f32(NUMBERS, LANES);
}

// Replaces the lanes past `count` with `padding`.
INLINE Vec vec_pad(Vec value, int64_t count, float padding) {
    if (count >= LANES)
        return value;
    const VecI kept = lane_numbers() < (int32_t)count;
    return (Vec)((kept & (VecI)value) | (~kept & (VecI)vec_splat(padding)));
}

INLINE VecPair pair_pad(VecPair pair, int64_t count, float padding) {
    if (count >= PAIR)
        return pair;
    return (VecPair){vec_pad(pair.left, count, padding),
                     vec_pad(pair.right, count - LANES, padding)};
}

// exp(x) to within 2 ulp. Gives exactly 0 below -87.7, saturates at exp(88), and propagates NaN.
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

// The logarithm of a positive, normal x. With x = m * 2^n and m near 1, it uses the series of
// log(m) = 2 atanh((m - 1) / (m + 1)).
INLINE Vec vec_log(Vec x) {
    const VecI n = ((VecI)x - 0x3F3504F3) >> 23; // the constant is the bits of sqrt(1/2)
    const Vec m = (Vec)((VecU)x - ((VecU)n << 23)), z = (m - 1) / (m + 1), square = z * z;
    Vec series = vec_fma(square, vec_splat(2.0F / 7), vec_splat(2.0F / 5));
    series = vec_fma(square, series, vec_splat(2.0F / 3));
    series = vec_fma(square, series, vec_splat(2));
    return vec_fma(__builtin_convertvector(n, Vec), vec_splat(0.693147181F), z * series);
}

INLINE Vec vec_sigmoid(Vec x) {
    return 1 / (1 + vec_exp(-x));
}

INLINE float span_max(FloatSpan x) {
    Vec left = vec_splat(-INFINITY), right = left;
    EACH_STEP(i, 0, x.length, PAIR, {
        const VecPair pair = pair_pad(load_pair(x, i), x.length - i, -INFINITY);
        left = vec_max(left, pair.left);
        right = vec_max(right, pair.right);
    });
    return vec_reduce_max(vec_max(left, right));
}

// exp(scale * (x - shift)) for the elements from i on, and 0 for those past the end.
INLINE VecPair pair_exponentiate(FloatSpan x, int64_t i, float shift, float scale) {
    const VecPair p = load_pair(x, i);
    return pair_pad(
        (VecPair){vec_exp((p.left - shift) * scale), vec_exp((p.right - shift) * scale)},
        x.length - i, 0);
}

// x = exp(scale * (x - shift)), for an F32 x. Returns the sum.
INLINE float span_exponentiate(FloatSpan x, float shift, float scale) {
    Vec sums = vec_splat(0);
    EACH_STEP(i, 0, x.length, PAIR, {
        const VecPair p = pair_exponentiate(x, i, shift, scale);
        store_pair(x, i, p.left, p.right);
        sums += p.left + p.right;
    });
    return vec_sum(sums);
}

// out = factor * x
INLINE void span_scale(FloatSpan out, FloatSpan x, float factor) {
    out.length = x.length;
    EACH_STEP(i, 0, x.length, PAIR, {
        const VecPair pair = load_pair(x, i);
        store_pair(out, i, pair.left * factor, pair.right * factor);
    });
}
