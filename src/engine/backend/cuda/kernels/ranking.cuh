// ---- Building blocks for top-k and sorting
#pragma once

#include "engine/backend/cuda/kernels/sums.cuh"

// Maps a float to an integer with the same order. A NaN sorts as -infinity, and no key is 0.
__device__ __forceinline__ uint32_t to_radix_key(float x) {
    const uint32_t bits = __float_as_uint(fmaxf(x, -INFINITY) + 0.0F); // adding 0 turns -0 into +0
    return bits >> 31 ? ~bits : bits | 1U << 31;
}

__device__ __forceinline__ float from_radix_key(uint32_t key) {
    return __uint_as_float(key >> 31 ? key & ~(1U << 31) : ~key);
}

// Returns how many of the lower lanes are set in `mask`.
__device__ __forceinline__ int lanes_before(unsigned mask) {
    return __popc(mask & ((1U << lane_index()) - 1));
}

__device__ __forceinline__ int warp_inclusive_scan(int x) {
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
        const int earlier = __shfl_up_sync(ALL_LANES, x, (unsigned)distance);
        x += lane_index() >= distance ? earlier : 0;
    }
    return x;
}

// A warp calls store_at(i, the sum of the values before i) for each i from 0 to `count` inclusive.
template <typename Value, typename Store>
__device__ __forceinline__ void warp_exclusive_scan(int count, Value value, Store store_at) {
    for (int first = 0, so_far = 0; first <= count; first += WARP) {
        const int i = first + lane_index(), own = i < count ? value(i) : 0,
                  inclusive = so_far + warp_inclusive_scan(own);
        if (i <= count)
            store_at(i, inclusive - own);
        so_far = __shfl_sync(ALL_LANES, inclusive, WARP - 1);
    }
}
