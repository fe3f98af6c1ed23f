// ---- Row groups: the threads that reduce along one row. See workspace/reductions.h.
#pragma once

#include "engine/backend/cuda/kernels/launch.cuh"
#include "engine/backend/cuda/workspace/rows.h"

struct RowGroup {
    int size, lane;   // the group's thread count, and this thread's index in the group
    int index, count; // the group's index in the thread block, and the block's group count
};

__device__ __forceinline__ RowGroup row_group_of(int size) {
    const int shift = __ffs(size) - 1;
    return {size, thread_index() & (size - 1), thread_index() >> shift, ROW_BLOCK >> shift};
}

constexpr int MAX_ROW_SUMS = 4;

// This occupies the start of the block's shared memory.
struct RowGroupSums {
    float parts[MAX_ROW_SUMS][ROW_BLOCK / WARP];
};

// Launches one row group per row.
inline LaunchShape row_group_launch(Tensor t) {
    return {{ceil_div(t.rows, ROW_BLOCK / row_threads(t.cols))}, ROW_BLOCK, sizeof(RowGroupSums)};
}

// Replaces each value with its sum over the row group. The whole thread block calls this.
template <int N>
__device__ __forceinline__ void row_group_sum(const RowGroup &group, float (&values)[N]) {
    static_assert(N <= MAX_ROW_SUMS);
    for (int distance = min(group.size, WARP) / 2; distance; distance /= 2) {
#pragma unroll
        for (int n = 0; n < N; n++)
            values[n] += __shfl_xor_sync(ALL_LANES, values[n], distance);
    }
    if (group.size <= WARP)
        return;
    RowGroupSums &sums = shared<RowGroupSums>();
#pragma unroll
    for (int n = 0; n < N; n++) {
        if (lane_index() == 0)
            sums.parts[n][warp_index()] = values[n];
        values[n] = 0;
    }
    __syncthreads();
    const int warps = group.size / WARP;
#pragma unroll 2
    for (int warp = 0; warp < warps; warp++) {
#pragma unroll
        for (int n = 0; n < N; n++)
            values[n] += sums.parts[n][group.index * warps + warp];
    }
    __syncthreads();
}
