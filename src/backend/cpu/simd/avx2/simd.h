// The vector primitives for AVX2 with FMA. simd/portable/simd.h explains each.
#pragma once

#include <immintrin.h>
#include <stdint.h>
#include <string.h>

#define KERNELS(name) name##_AVX2

enum { LANES = 8, TILE_ROWS = 6, TILE_ROW_STEP = 2 };

typedef float Vec __attribute__((vector_size(32)));
typedef int32_t VecI __attribute__((vector_size(32)));
typedef uint32_t VecU __attribute__((vector_size(32)));

#include "backend/cpu/simd/unmasked.h"

static inline Vec vec_splat(float value) {
    return _mm256_set1_ps(value);
}

static inline VecU vec_widen(const void *from, int64_t count) {
    const __m128i halves = count >= LANES
                               ? _mm_loadu_si128(from)
                               : _mm256_castsi256_si128((__m256i)vec_load_halves(from, count));
    return (VecU)_mm256_cvtepu16_epi32(halves);
}

static inline void vec_narrow(void *to, VecU value, int64_t count) {
    const __m128i halves = _mm_packus_epi32(_mm256_castsi256_si128((__m256i)value),
                                            _mm256_extracti128_si256((__m256i)value, 1));
    if (count >= LANES)
        _mm_storeu_si128(to, halves);
    else
        vec_store_halves(to, (Vec)_mm256_zextsi128_si256(halves), count);
}

static inline Vec vec_fma(Vec a, Vec b, Vec c) {
    return _mm256_fmadd_ps(a, b, c);
}

static inline Vec vec_max(Vec a, Vec b) {
    return _mm256_max_ps(a, b);
}

static inline Vec vec_min(Vec a, Vec b) {
    return _mm256_min_ps(a, b);
}

static inline Vec vec_sqrt(Vec a) {
    return _mm256_sqrt_ps(a);
}

static inline float vec_sum(Vec a) {
    a += _mm256_permute2f128_ps(a, a, 1);
    a += _mm256_permute_ps(a, 0x4E);
    return a[0] + a[1];
}

static inline float vec_largest(Vec a) {
    a = vec_max(a, _mm256_permute2f128_ps(a, a, 1));
    a = vec_max(a, _mm256_permute_ps(a, 0x4E));
    return a[0] > a[1] ? a[0] : a[1];
}

static inline Vec vec_if_nan(Vec test, Vec yes, Vec no) {
    return _mm256_blendv_ps(no, yes, _mm256_cmp_ps(test, test, _CMP_UNORD_Q));
}

static inline __attribute__((always_inline)) void vec_transpose(Vec v[LANES]) {
    Vec t[LANES];
#pragma GCC unroll 8
    for (int i = 0; i < LANES; i += 4) { // each 4 x 4 block is transposed in place
        const Vec low_01 = _mm256_unpacklo_ps(v[i], v[i + 1]);
        const Vec high_01 = _mm256_unpackhi_ps(v[i], v[i + 1]);
        const Vec low_23 = _mm256_unpacklo_ps(v[i + 2], v[i + 3]);
        const Vec high_23 = _mm256_unpackhi_ps(v[i + 2], v[i + 3]);
        t[i] = _mm256_shuffle_ps(low_01, low_23, 0x44);
        t[i + 1] = _mm256_shuffle_ps(low_01, low_23, 0xEE);
        t[i + 2] = _mm256_shuffle_ps(high_01, high_23, 0x44);
        t[i + 3] = _mm256_shuffle_ps(high_01, high_23, 0xEE);
    }
#pragma GCC unroll 8
    for (int i = 0; i < 4; i++) { // and then the blocks change places
        v[i] = _mm256_permute2f128_ps(t[i], t[i + 4], 0x20);
        v[i + 4] = _mm256_permute2f128_ps(t[i], t[i + 4], 0x31);
    }
}
