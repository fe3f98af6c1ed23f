// vdpbf16ps in plain AVX-512, after Intel's manual: in each lane the upper pair's product is added
// first and then the lower pair's, each by a fused multiply-add.
#pragma once

#include <immintrin.h>

static inline __m512 emulate_vdpbf16ps(__m512 sum, __m512i a, __m512i b) {
    const __m512i upper = _mm512_set1_epi32(-65536);
    sum = _mm512_fmadd_ps((__m512)(a & upper), (__m512)(b & upper), sum);
    return _mm512_fmadd_ps((__m512)_mm512_slli_epi32(a, 16), (__m512)_mm512_slli_epi32(b, 16), sum);
}

// NOLINTNEXTLINE(bugprone-reserved-identifier)
#define _mm512_dpbf16_ps(sum, a, b) emulate_vdpbf16ps(sum, (__m512i)(a), (__m512i)(b))
#define __m512bh __m512i // NOLINT(bugprone-reserved-identifier)
#define GEMM_BF16_PAIRS GEMM_BF16_PAIRS_STAND_IN
