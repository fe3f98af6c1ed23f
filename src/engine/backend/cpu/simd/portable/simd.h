// The vector primitives in the compiler's generic vectors, for any processor. The sources in
// kernels/ are compiled once against each simd.h.
#pragma once

#include <math.h>

// The GEMM micro-kernel keeps TILE_ROWS x 2 vectors in registers.
enum { LANES = 4, TILE_ROWS = 4, TILE_ROW_STEP = 2 };

#include "engine/backend/cpu/simd/unmasked.h"

static inline Vec vec_splat(float value) {
    return (Vec){value, value, value, value};
}

// Loads up to LANES 16-bit values, each into the low half of a lane.
static inline VecU vec_widen(const void *from, int64_t count) {
    const uint16_t *halves = from;
    if (count >= LANES)
        return (VecU){halves[0], halves[1], halves[2], halves[3]};
    return (VecU){halves[0], count > 1 ? halves[1] : 0, count > 2 ? halves[2] : 0, 0};
}

static inline void vec_narrow(void *to, VecU value, int64_t count) {
    for (int i = 0; i < LANES && i < count; i++)
        ((uint16_t *)to)[i] = (uint16_t)value[i];
}

static inline Vec vec_fma(Vec a, Vec b, Vec c) {
    return a * b + c;
}

static inline Vec vec_blend(VecI mask, Vec yes, Vec no) {
    return (Vec)((mask & (VecI)yes) | (~mask & (VecI)no));
}

// vec_max() and vec_min() return b if a or b is NaN.
static inline Vec vec_max(Vec a, Vec b) {
    return vec_blend(a > b, a, b);
}

static inline Vec vec_min(Vec a, Vec b) {
    return vec_blend(a < b, a, b);
}

static inline Vec vec_sqrt(Vec a) {
    return (Vec){sqrtf(a[0]), sqrtf(a[1]), sqrtf(a[2]), sqrtf(a[3])};
}

static inline float vec_sum(Vec a) {
    return (a[0] + a[2]) + (a[1] + a[3]);
}

static inline float vec_reduce_max(Vec a) {
    return fmaxf(fmaxf(a[0], a[2]), fmaxf(a[1], a[3]));
}

static inline Vec vec_if_nan(Vec test, Vec yes, Vec no) {
    return vec_blend(test != test, yes, no); // NOLINT(misc-redundant-expression)
}

// The transpose must copy bits without any floating-point arithmetic, because a lane may hold a
// pair of BF16 values instead of a float.
static inline void vec_transpose(Vec v[LANES]) {
    const VecU a = (VecU)v[0], b = (VecU)v[1], c = (VecU)v[2], d = (VecU)v[3];
    for (int i = 0; i < LANES; i++)
        v[i] = (Vec)(VecU){a[i], b[i], c[i], d[i]};
}

// Builds 32-bit words whose lower halves come from `low` and upper halves from `high`. The words
// are in whatever order is fastest for the instruction set, and zipped_in_order() sorts them.
static inline VecPair halves_zip(VecH low, VecH high) {
    return (VecPair){
        (Vec)(VecH){low[0], high[0], low[1], high[1], low[2], high[2], low[3], high[3]},
        (Vec)(VecH){low[4], high[4], low[5], high[5], low[6], high[6], low[7], high[7]}};
}

static inline VecPair zipped_in_order(VecPair zipped) {
    return zipped;
}

// The upper halves of two vectors' lanes, in order.
static inline VecH upper_halves(VecU left, VecU right) {
    const VecH a = (VecH)left, b = (VecH)right;
    return (VecH){a[1], a[3], a[5], a[7], b[1], b[3], b[5], b[7]};
}

static inline VecH halves_max(VecH a, VecH b) {
    const VecH larger = (VecH)(a > b);
    return (larger & a) | (~larger & b);
}

static inline VecH halves_min(VecH a, VecH b) {
    return halves_max(a, b) ^ a ^ b;
}

// Whether any 16-bit element of `a` is less than the matching element of `b`.
static inline bool halves_any_below(VecH a, VecH b) {
    const VecU below = (VecU)(a < b);
    return below[0] | below[1] | below[2] | below[3];
}
