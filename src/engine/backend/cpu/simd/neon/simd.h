// The vector primitives for 64-bit Arm. simd/portable/simd.h explains each.
#pragma once

#include <arm_neon.h>

enum { LANES = 4, TILE_ROWS = 12, TILE_ROW_STEP = 4 };

#include "engine/backend/cpu/simd/unmasked.h"

static inline Vec vec_splat(float value) {
    return vdupq_n_f32(value);
}

static inline VecU vec_widen(const void *from, int64_t count) {
    return vmovl_u16(count >= LANES ? vld1_u16(from)
                                    : vget_low_u16((VecH)vec_load_halves(from, count)));
}

static inline void vec_narrow(void *to, VecU value, int64_t count) {
    const uint16x4_t halves = vmovn_u32(value);
    if (count >= LANES)
        vst1_u16(to, halves);
    else
        vec_store_halves(to, (Vec)vcombine_u16(halves, halves), count);
}

static inline Vec vec_fma(Vec a, Vec b, Vec c) {
    return vfmaq_f32(c, a, b);
}

// These use a select, because Arm's own max and min return NaN if either argument is NaN.
static inline Vec vec_max(Vec a, Vec b) {
    return vbslq_f32(vcgtq_f32(a, b), a, b);
}

static inline Vec vec_min(Vec a, Vec b) {
    return vbslq_f32(vcltq_f32(a, b), a, b);
}

static inline Vec vec_sqrt(Vec a) {
    return vsqrtq_f32(a);
}

static inline float vec_sum(Vec a) {
    return vaddvq_f32(a);
}

static inline float vec_reduce_max(Vec a) {
    return vmaxvq_f32(a);
}

static inline Vec vec_if_nan(Vec test, Vec yes, Vec no) {
    return vbslq_f32(vceqq_f32(test, test), no, yes);
}

// Returns the first two lanes of a and of b, and then the last two lanes of each.
static inline VecPair vec_zip_twos(Vec a, Vec b) {
    return (VecPair){(Vec)vzip1q_u64((uint64x2_t)a, (uint64x2_t)b),
                     (Vec)vzip2q_u64((uint64x2_t)a, (uint64x2_t)b)};
}

static inline void vec_transpose(Vec v[LANES]) {
    const VecPair even = vec_zip_twos(vtrn1q_f32(v[0], v[1]), vtrn1q_f32(v[2], v[3]));
    const VecPair odd = vec_zip_twos(vtrn2q_f32(v[0], v[1]), vtrn2q_f32(v[2], v[3]));
    v[0] = even.left;
    v[1] = odd.left;
    v[2] = even.right;
    v[3] = odd.right;
}

static inline VecPair halves_zip(VecH low, VecH high) {
    return (VecPair){(Vec)vzip1q_u16(low, high), (Vec)vzip2q_u16(low, high)};
}

static inline VecPair zipped_in_order(VecPair zipped) {
    return zipped;
}

static inline VecH upper_halves(VecU left, VecU right) {
    return vuzp2q_u16((VecH)left, (VecH)right);
}

static inline VecH halves_max(VecH a, VecH b) {
    return vmaxq_u16(a, b);
}

static inline VecH halves_min(VecH a, VecH b) {
    return vminq_u16(a, b);
}

static inline bool halves_any_below(VecH a, VecH b) {
    return vmaxvq_u16(vcltq_u16(a, b));
}

#ifdef __ARM_FEATURE_BF16_VECTOR_ARITHMETIC
#define HAS_NARROW_PAIR
static inline VecH narrow_pair(Vec left, Vec right) {
    return vreinterpretq_u16_bf16(vcvtq_high_bf16_f32(vcvtq_low_bf16_f32(left), right));
}
#endif
