// The threads that share a row, for ops that sum along it. See room/rows.h.
#pragma once

#include "engine/backend/cuda/kernels/launch.cuh"
#include "engine/backend/cuda/workspace/rows.h"

struct Team {
    int size, lane;   // this thread's place in it
    int index, count; // its place in the block, and how many that has
};

__device__ __forceinline__ Team own_team(int size) {
    const int shift = __ffs(size) - 1;
    return {size, thread_index() & (size - 1), thread_index() >> shift, TEAM_BLOCK >> shift};
}

constexpr int MAX_TEAM_SUMS = 4;

// The start of the block's shared memory.
struct TeamSums {
    float parts[MAX_TEAM_SUMS][TEAM_BLOCK / WARP];
};

// A team for each row.
inline Launch team_launch(Tensor t) {
    return {{ceil_div(t.rows, TEAM_BLOCK / team_size(t.cols))}, TEAM_BLOCK, sizeof(TeamSums)};
}

// Replaces each value by its sum over the team. The whole block calls it.
template <int N> __device__ __forceinline__ void sum_over(const Team &team, float (&values)[N]) {
    static_assert(N <= MAX_TEAM_SUMS);
    for (int distance = min(team.size, WARP) / 2; distance; distance /= 2) {
#pragma unroll
        for (int n = 0; n < N; n++)
            values[n] += __shfl_xor_sync(ALL_LANES, values[n], distance);
    }
    if (team.size <= WARP)
        return;
    TeamSums &sums = shared<TeamSums>();
#pragma unroll
    for (int n = 0; n < N; n++) {
        if (lane_index() == 0)
            sums.parts[n][warp_index()] = values[n];
        values[n] = 0;
    }
    __syncthreads();
    const int warps = team.size / WARP;
#pragma unroll 2
    for (int warp = 0; warp < warps; warp++) {
#pragma unroll
        for (int n = 0; n < N; n++)
            values[n] += sums.parts[n][team.index * warps + warp];
    }
    __syncthreads();
}
