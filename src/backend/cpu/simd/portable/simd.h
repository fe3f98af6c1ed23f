// The vector primitives in the compiler's generic vectors, for any processor. The sources in
// kernels/ are compiled once against each simd.h.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#define KERNELS(name) name##_PORTABLE

// The matrix kernel keeps TILE_ROWS x 2 vectors in registers. TILE_ROWS is at most LANES.
enum { LANES = 4, TILE_ROWS = 4, TILE_ROW_STEP = 2 };

typedef float Vec __attribute__((vector_size(16)));
typedef int32_t VecI __attribute__((vector_size(16)));
typedef uint32_t VecU __attribute__((vector_size(16)));

#include "backend/cpu/simd/unmasked.h"

static inline Vec vec_splat(float value) {
    return (Vec){value, value, value, value};
}

// Up to LANES 16-bit values, each in the low half of a lane.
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

// Both give b if either is NaN.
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

static inline float vec_largest(Vec a) {
    return fmaxf(fmaxf(a[0], a[2]), fmaxf(a[1], a[3]));
}

static inline Vec vec_if_nan(Vec test, Vec yes, Vec no) {
    return vec_blend(test != test, yes, no); // NOLINT(misc-redundant-expression)
}

// Moves bits only: lanes may hold pairs of BF16 values.
static inline void vec_transpose(Vec v[LANES]) {
    const VecU a = (VecU)v[0], b = (VecU)v[1], c = (VecU)v[2], d = (VecU)v[3];
    for (int i = 0; i < LANES; i++)
        v[i] = (Vec)(VecU){a[i], b[i], c[i], d[i]};
}
