// ---- Reductions in a fixed order. Every thread must call them, and every thread gets the result.
#pragma once

#include "engine/backend/cuda/kernels/launch.cuh"

// Reduces within each aligned group of LANES lanes.
template <int LANES = WARP, typename T> __device__ __forceinline__ T warp_sum(T x) {
#pragma unroll
    for (int distance = LANES / 2; distance; distance /= 2)
        x += __shfl_xor_sync(ALL_LANES, x, distance);
    return x;
}

template <int LANES = WARP> __device__ __forceinline__ float warp_max(float x) {
#pragma unroll
    for (int distance = LANES / 2; distance; distance /= 2)
        x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, distance));
    return x;
}

// `parts` is shared memory with one element per warp. It may be reused as soon as this returns.
template <typename T> __device__ __forceinline__ T block_sum(T x, T *parts) {
    x = warp_sum(x);
    if (lane_index() == 0)
        parts[warp_index()] = x;
    __syncthreads();
    x = 0;
    for (unsigned warp = 0; warp < blockDim.x / WARP; warp++)
        x += parts[warp];
    __syncthreads();
    return x;
}

__device__ __forceinline__ float block_max(float x, float *parts) {
    x = warp_max(x);
    if (lane_index() == 0)
        parts[warp_index()] = x;
    __syncthreads();
    for (unsigned warp = 0; warp < blockDim.x / WARP; warp++)
        x = fmaxf(x, parts[warp]);
    __syncthreads();
    return x;
}
