#pragma once

#include "engine/backend/cuda/kernels/tiles.cuh"

// Multiplies a warp's 16 keys, as rows, by all the indexer heads of one query.
template <int HEADS, int DIM, typename Keys>
__device__ __forceinline__ void compute_dots(Accum (&dots)[HEADS / 16],
                                             const Tile<HEADS, DIM> &heads, Keys keys) {
#pragma unroll
    for (int k = 0; k < DIM / 16; k++) {
        const Fragment left = keys(k);
#pragma unroll
        for (int n = 0; n < HEADS / 16; n++)
            warp_mma(dots[n], left, load_b_nk(heads, 16 * n, 16 * k));
    }
}

// `dscores` belongs to the warp's keys, and `weights` to the 16 heads of `dots`.
__device__ __forceinline__ Fragment ddots_of(Accum dots, const float *dscores,
                                             const float *weights) {
#pragma unroll
    for (int i = 0; i < 8; i++) {
        float &dot = dots.v[i / 4][i % 4];
        dot = dot > 0 ? dscores[accum_row(i % 4)] * weights[accum_col(i / 4, i)] : 0;
    }
    return accum_to_a(dots);
}
