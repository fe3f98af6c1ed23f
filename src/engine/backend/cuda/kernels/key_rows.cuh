// Writing the rows of room/dk_partials.h, and summing them by key.
#pragma once

#include "engine/backend/cuda/kernels/elements.cuh"
#include "engine/backend/cuda/workspace/key_rows.h"

// Moving the rows is the cost of a repeatable sum, so they take 16 bits an element. BF16 would add
// an error as large as that of the products. Instead an octet has one exponent, and 15 bits of each
// element in fixed point: the error is at most 2^-14 of the largest. Each word holds two elements,
// and above them two bits of the exponent. If any is not finite, or passes 2^118, all become NaN.

// An element plus this has the element's 15 bits as its lowest.
__device__ __forceinline__ float fixed_point_zero(uint32_t exponent) {
    return __uint_as_float(exponent << 23 | 0x4000);
}

__device__ __forceinline__ uint4 pack_fixed_point(const Vec8 &o) {
    uint32_t largest = 0, words[4];
#pragma unroll
    for (int i = 0; i < VEC8; i++)
        largest = max(largest, __float_as_uint(o.v[i]) & 0x7FFFFFFF);
    const uint32_t exponent = min(((largest + 0x400) >> 23) + 10, 255U); // room to round up
    const float zero = fixed_point_zero(exponent);
#pragma unroll
    for (int i = 0; i < VEC8; i += 2)
        words[i / 2] = (__float_as_uint(o.v[i] + zero) & 0x7FFF) |
                       (__float_as_uint(o.v[i + 1] + zero) & 0x7FFF) << 15 | exponent >> i << 30;
    return make_uint4(words[0], words[1], words[2], words[3]);
}

__device__ __forceinline__ Vec8 unpack_fixed_point(uint4 bits) {
    const uint32_t words[4] = {bits.x, bits.y, bits.z, bits.w},
                   exponent =
                       bits.x >> 30 | bits.y >> 30 << 2 | bits.z >> 30 << 4 | bits.w >> 30 << 6;
    Vec8 o;
#pragma unroll
    for (int i = 0; i < VEC8; i++)
        o.v[i] = __uint_as_float(exponent << 23 | (words[i / 2] >> i % 2 * 15 & 0x7FFF)) -
                 fixed_point_zero(exponent);
    return o;
}

// `col` is a multiple of 8, below rows.cols. Elements past the keys' width must be finite: zeros.
__device__ __forceinline__ void store_dk_partial(const Tensor &rows, int64_t row, int col,
                                                 const Vec8 &o) {
    if (rows.dtype == DTYPE_I16) {
        *reinterpret_cast<uint4 *>(row_of<uint16_t>(rows, row) + col) = pack_fixed_point(o);
        return;
    }
    float4 *to = reinterpret_cast<float4 *>(row_of<float>(rows, row) + col);
    to[0] = make_float4(o.v[0], o.v[1], o.v[2], o.v[3]);
    to[1] = make_float4(o.v[4], o.v[5], o.v[6], o.v[7]);
}

struct DkPartials {
    Tensor rows; // I16 or F32, as dk_partials_like() has it; only the slots in use are read
    Tensor selection;
    CausalMask causal_mask;
    int64_t first_query, queries; // the chunk
    int64_t slots;                // rows for each query, at least max_slots()
};

// dkeys (F32) gains each key's rows. A key's gradient is read and written once for each 256
// queries, so the larger the chunk, up to that, the better.
void sum_dk_partials(Tensor dkeys, DkPartials chunk);
