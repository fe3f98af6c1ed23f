// Finding the group of rows that a strip belongs to; see first_row_tile().
#pragma once

#include "engine/backend/cuda/kernels/elements.cuh"
#include "engine/backend/cuda/workspace/grouped.h"

struct ExpertGroup {
    int number; // past the last group, it is their count, and there are no rows
    int first_row, rows;
    int first_row_tile;
};

// The group that has the strip's number, though it may be the wasted one. For whole warps.
// `offsets` may be a part of a longer list.
template <int HEIGHT>
__device__ __forceinline__ ExpertGroup group_of_row_tile(const Tensor &offsets, int row_tile) {
    const int32_t *at = row_of<int32_t>(offsets, 0);
    const int groups = (int)offsets.cols - 1;
    const auto start = [&](int e) {
        return (int)first_row_tile((unsigned)(at[e] - at[0]), e, HEIGHT);
    };
    int passed = 0;
#pragma unroll 4
    for (int e = 1 + lane_index(); e <= groups; e += WARP)
        passed += start(e) <= row_tile;
    const int e = __reduce_add_sync(ALL_LANES, passed);
    return {e, at[e], at[min(e + 1, groups)] - at[e], start(e)};
}
