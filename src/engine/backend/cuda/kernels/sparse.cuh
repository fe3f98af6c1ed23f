// Shared by the sparse attention kernels: the keys that a query attends to, and deterministic dK.
#pragma once

#include "engine/backend/cuda/kernels/elements.cuh"

// The keys of one query: its top-k selection, or without a selection all its visible keys.
struct AttendedKeys {
    const int32_t *selected; // null without a selection
    int start, count;

    // Returns the key in a slot, or -1 past the last slot. Keys are in ascending order.
    __device__ __forceinline__ int key(int slot) const {
        return slot >= count ? -1 : selected ? __ldg(selected + slot) : start + slot;
    }

    // Returns how many of the keys are less than `bound`.
    __device__ __forceinline__ int slots_before(int bound) const {
        if (!selected)
            return max(0, min(bound - start, count));
        int low = 0, high = count;
        while (low < high) {
            const int middle = (low + high) / 2;
            if ((unsigned)__ldg(selected + middle) < (unsigned)bound) // -1 sorts last
                low = middle + 1;
            else
                high = middle;
        }
        return low;
    }
};

__device__ __forceinline__ AttendedKeys attended_keys(const Tensor &selection,
                                                      const CausalMask &causal_mask,
                                                      int64_t query) {
    const int start = *row_of<int32_t>(causal_mask.starts, query);
    AttendedKeys keys = {nullptr, start, (int)causal_mask_token(&causal_mask, query) + 1 - start};
    if (tensor_present(selection)) {
        keys.selected = row_of<int32_t>(selection, query);
        keys.count = min(keys.count, (int)selection.cols);
        if (keys.key(keys.count - 1) < 0) // the selection has fewer keys than are visible
            keys.count = keys.slots_before(INT32_MAX);
    }
    return keys;
}

// Deterministic dK (see workspace/attention.h) is memory-bound, so its partial sums are stored in
// 16 bits per element. Rounding them to BF16 would add as much error as the BF16 GEMM that computes
// them. Instead, 8 elements share an exponent and keep 15 bits each in fixed point, so the error is
// at most 2^-14 of the largest element. Each 32-bit word holds two elements, and two bits of the
// exponent at the top. If any element is not finite or exceeds 2^118, all 8 become NaN.

// Adding this constant to an element leaves the element's 15 bits in the low bits of the sum.
__device__ __forceinline__ float fixed_point_zero(uint32_t exponent) {
    return __uint_as_float(exponent << 23 | 0x4000);
}

__device__ __forceinline__ uint4 pack_fixed_point(const Vec8 &o) {
    uint32_t largest = 0, words[4];
#pragma unroll
    for (int i = 0; i < VEC8; i++)
        largest = max(largest, __float_as_uint(o.v[i]) & 0x7FFFFFFF);
    const uint32_t exponent = min(((largest + 0x400) >> 23) + 10, 255U); // allows for rounding up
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

// Stores eight elements of a partial row of dK. `col` is a multiple of 8 below rows.cols. Elements
// past the keys' width must be zeros.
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
    Tensor rows; // shaped by dk_partials_like(); only the slots in use are read
    Tensor selection;
    CausalMask causal_mask;
    int64_t first_query, queries; // the chunk's range of queries
    int64_t slots;                // rows per query, at least max_slots()
};

// Adds each key's partials to the F32 dkeys. A key's gradient is read and written once per 256
// queries, so larger chunks are more efficient up to that size.
void sum_dk_partials(Tensor dkeys, DkPartials chunk);
