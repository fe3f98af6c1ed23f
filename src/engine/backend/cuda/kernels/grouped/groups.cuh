// The tile scheduler of the grouped GEMMs: maps a tile number to an expert and an output tile.
#pragma once

#include "engine/backend/cuda/kernels/elements.cuh"
#include "engine/backend/cuda/workspace/grouped.h"

struct ExpertGroup {
    int number; // past the last group, this is the group count and `rows` is 0
    int first_row, rows;
    int first_row_tile;
};

// Returns the group that owns a row tile's number, which may be the group's unused one; see
// first_row_tile(). The whole warp calls this. `offsets` may be a slice of a longer list.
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
