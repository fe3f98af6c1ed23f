// The vector primitives for AVX2 with FMA. simd/portable/simd.h explains each.
#pragma once

#include <immintrin.h>

enum { LANES = 8, TILE_ROWS = 6, TILE_ROW_STEP = 2 };

#include "engine/backend/cpu/simd/types.h"

// AVX2's masks select whole 32-bit words, so an odd last 16-bit element is moved separately.
static inline Vec vec_load_halves(const void *from, int64_t halves) {
    const VecI lanes = {0, 1, 2, 3, 4, 5, 6, 7};
    const int32_t words = (int32_t)(halves >> 1);
    const VecI whole = (VecI)_mm256_maskload_epi32(from, (__m256i)(lanes < words));
    return (Vec)(halves & 1 ? whole | ((lanes == words) & ((const uint16_t *)from)[halves - 1])
                            : whole);
}

static inline void vec_store_halves(void *to, Vec value, int64_t halves) {
    const int32_t words = (int32_t)(halves >> 1);
    _mm256_maskstore_ps(to, (__m256i)((VecI){0, 1, 2, 3, 4, 5, 6, 7} < words), value);
    if (halves & 1)
        ((uint16_t *)to)[halves - 1] =
            (uint16_t)((VecU)_mm256_permutevar8x32_ps(value, _mm256_set1_epi32(words)))[0];
}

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

static inline float vec_reduce_max(Vec a) {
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
    for (int i = 0; i < 4; i++) { // transposes the grid of 4 x 4 blocks
        v[i] = _mm256_permute2f128_ps(t[i], t[i + 4], 0x20);
        v[i + 4] = _mm256_permute2f128_ps(t[i], t[i + 4], 0x31);
    }
}

static inline VecPair halves_zip(VecH low, VecH high) {
    return (VecPair){(Vec)_mm256_unpacklo_epi16((__m256i)low, (__m256i)high),
                     (Vec)_mm256_unpackhi_epi16((__m256i)low, (__m256i)high)};
}

static inline VecPair zipped_in_order(VecPair zipped) {
    return (VecPair){_mm256_permute2f128_ps(zipped.left, zipped.right, 0x20),
                     _mm256_permute2f128_ps(zipped.left, zipped.right, 0x31)};
}

static inline VecH upper_halves(VecU left, VecU right) {
    return (VecH)_mm256_permute4x64_epi64(
        _mm256_packus_epi32((__m256i)(left >> 16), (__m256i)(right >> 16)), 0xD8);
}

static inline VecH halves_max(VecH a, VecH b) {
    return (VecH)_mm256_max_epu16((__m256i)a, (__m256i)b);
}

static inline VecH halves_min(VecH a, VecH b) {
    return (VecH)_mm256_min_epu16((__m256i)a, (__m256i)b);
}

static inline bool halves_any_below(VecH a, VecH b) {
    const __m256i excess = _mm256_subs_epu16((__m256i)b, (__m256i)a);
    return !_mm256_testz_si256(excess, excess);
}

static inline int64_t vec_compress(VecI kept, int32_t *a_to, VecI a, int32_t *b_to, VecI b) {
    // For each 4-bit mask, the indices of its set bits, in four bits each.
    static const uint16_t PLACES[16] = {0,   0x0,  0x1,  0x10,  0x2,  0x20,  0x21,  0x210,
                                        0x3, 0x30, 0x31, 0x310, 0x32, 0x320, 0x321, 0x3210};
    const unsigned mask = (unsigned)_mm256_movemask_ps((Vec)kept), low = mask & 15;
    const uint32_t positions = PLACES[low] | (PLACES[mask >> 4] | 0x4444U)
                                                 << 4 * __builtin_popcount(low);
    const __m256i order = (__m256i)(((VecU){0} + positions) >> (VecU){0, 4, 8, 12, 16, 20, 24, 28});
    _mm256_storeu_si256((void *)a_to, _mm256_permutevar8x32_epi32((__m256i)a, order));
    _mm256_storeu_si256((void *)b_to, _mm256_permutevar8x32_epi32((__m256i)b, order));
    return __builtin_popcount(mask);
}
