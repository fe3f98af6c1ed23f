// What a BF16 value becomes in MXFP8, without its code ever being made.
#pragma once

#include "engine/backend/cpu/kernels/vector.h"

INLINE VecI pick(VecI mask, VecI yes, VecI no) {
    return (mask & yes) | (~mask & no);
}

INLINE VecI splat_int(int32_t value) {
    return (VecI){0} + value;
}

INLINE Vec magnitude_of(Vec x) {
    return (Vec)((VecI)x & INT32_MAX);
}

// 2^(e - 127), which for e = 0 is subnormal.
INLINE Vec power_of_two(VecI e) {
    return (Vec)pick(e > 0, e << 23, splat_int(0x00400000));
}

// 448 is 1.75 * 2^8, so a mantissa above 1.75 must carry into the exponent.
INLINE VecI scale_for(Vec largest) {
    const VecI e = (((VecI)largest + 0x1FFFFF) >> 23) - 8;
    return pick(largest == INFINITY, splat_int(254), e & (e > 0));
}

// The E4M3 magnitude nearest to x over its scale.
INLINE Vec nearest_e4m3(Vec x, VecI scale) {
    const Vec scaled = vec_min(vec_splat(448), magnitude_of(x) * power_of_two(254 - scale));
    // Adding a number whose last bit is worth one E4M3 step rounds to that step.
    const Vec big = (Vec)((VecI)vec_max(scaled, vec_splat(0x1p-6F)) & 0x7F800000) * 0x1p20F;
    return (scaled + big) - big;
}

// That magnitude times the scale, with the sign of x.
INLINE Vec decoded_value(Vec x, Vec magnitude, VecI scale) {
    // A block of zeros has a subnormal scale, which is slow to multiply by.
    return (Vec)((VecI)(magnitude * (Vec)((VecI)power_of_two(scale) & (magnitude != 0))) |
                 ((VecI)x & INT32_MIN));
}
