#include "engine/backend/cuda/kernels/tiles.cuh"

#include "cuda/support/tile_matmul.h"

namespace {

struct Tiles {
    Tile<16, 16> a, b, out;
};

__global__ void multiply(Tensor out, Tensor rounded, Tensor a, Tensor b, bool transpose_a,
                         bool transpose_b) {
    Tiles &s = shared<Tiles>();
    const auto same_row = [](int row) { return row; };
    fetch_tile<WARP>(s.a, a, 0, true, same_row);
    fetch_tile<WARP>(s.b, b, 0, false, same_row);
    cp_async_commit();
    cp_async_wait<0>();
    __syncthreads();
    Accum sums = {};
    warp_mma(sums, transpose_a ? load_a_km(s.a, 0, 0) : load_a_mk(s.a, 0, 0),
             transpose_b ? load_b_nk(s.b, 0, 0) : load_b_kn(s.b, 0, 0));
    store_accum(s.out, 0, 0, sums);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 8; i++) {
        store(out, accum_row(i % 4), accum_col(i / 4, i % 4), sums.v[i / 4][i % 4]);
        store(rounded, lane_index() / 2, lane_index() % 2 * 8 + i,
              bf16_to_f32(s.out.at[lane_index() / 2][lane_index() % 2 * 8 + i]));
    }
}

} // namespace

void gpu_tile_matmul(const MatmulArgs *a, Tensor rounded) {
    launch(multiply, {{1}, WARP, sizeof(Tiles)}, a->out, rounded, a->a, a->b, a->transpose_a,
           a->transpose_b);
}
