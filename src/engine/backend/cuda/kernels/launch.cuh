// Kernel launches, thread indices, and warp-wide and block-wide collectives. The emulator compiles
// the kernels for the host, so they must start through launch() and use only dynamic shared memory.
#pragma once

#include <cuda_runtime.h>
#include <math.h>

#include "engine/backend/cuda/gpu.h"
#include "engine/backend/cuda/kernels/ptx.cuh"

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xFFFFFFFF;
constexpr float LOG2_OF_E = 1.44269504F;    // converts an exponent to base 2, for fast_exp2()
constexpr int MAX_SHARED_BYTES = 227 << 10; // per thread block, on every supported GPU

// Thread blocks are one-dimensional. Only the grid's first dimension may exceed 65,535.
struct LaunchShape {
    int64_t blocks[3]; // the last two may be omitted
    int threads;
    size_t shared_bytes;
};

// Arguments are passed by value, so any pointers in them must be to GPU memory.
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

// Returns the block's shared memory. The launch must have asked for sizeof(Layout) bytes.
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

// Returns the thread's global index in a one-dimensional grid.
__device__ __forceinline__ int64_t grid_index() {
    return (int64_t)blockIdx.x * blockDim.x + threadIdx.x;
}
