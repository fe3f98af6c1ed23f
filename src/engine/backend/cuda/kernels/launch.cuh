// What every kernel file starts from. The same source is compiled by nvcc, and for the emulator by
// the host's compiler: so kernels start only through launch(), and have only dynamic shared memory.
#pragma once

#include <cuda_runtime.h>
#include <math.h>

#include "engine/backend/cuda/gpu.h"
#include "engine/backend/cuda/kernels/ptx.cuh"

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xFFFFFFFF;
constexpr float LOG2_OF_E = 1.44269504F;    // turns an exponent into one for fast_exp2()
constexpr int MAX_SHARED_BYTES = 227 << 10; // for a block, on every supported GPU

// Blocks have one dimension. Only a grid's first may pass 65,535.
struct LaunchShape {
    int64_t blocks[3]; // the last two may be left out
    int threads;
    size_t shared_bytes;
};

// Arguments are copied, so they may point only into the GPU's memory.
template <typename... Parameters, typename... Arguments>
void launch(void (*kernel)(Parameters...), LaunchShape shape, const Arguments &...arguments) {
    if (shape.blocks[0] == 0)
        return;
    REQUIRE(shape.blocks[0] <= INT32_MAX);
    if (shape.shared_bytes > 48 << 10)
        CUDA_CHECK(cudaFuncSetAttribute((const void *)kernel,
                                        cudaFuncAttributeMaxDynamicSharedMemorySize,
                                        (int)shape.shared_bytes));
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3((unsigned)shape.blocks[0], (unsigned)max_i64(shape.blocks[1], 1),
                          (unsigned)max_i64(shape.blocks[2], 1));
    config.blockDim = dim3((unsigned)shape.threads);
    config.dynamicSmemBytes = shape.shared_bytes;
    config.stream = COMPUTE_STREAM;
    CUDA_CHECK(cudaLaunchKernelEx(&config, kernel, arguments...));
}

// The block's shared memory, for a launch with sizeof(Layout) bytes of it.
template <typename Layout> __device__ __forceinline__ Layout &shared() {
    static_assert(sizeof(Layout) <= MAX_SHARED_BYTES);
    return *reinterpret_cast<Layout *>(shared_memory());
}

__device__ __forceinline__ int thread_index() {
    return (int)threadIdx.x;
}

__device__ __forceinline__ int lane_index() {
    return (int)threadIdx.x % WARP;
}

__device__ __forceinline__ int warp_index() {
    return (int)threadIdx.x / WARP;
}

// A thread's place in a grid of one dimension.
__device__ __forceinline__ int64_t grid_index() {
    return (int64_t)blockIdx.x * blockDim.x + threadIdx.x;
}
