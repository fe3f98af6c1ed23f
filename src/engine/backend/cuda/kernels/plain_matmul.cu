// A product of any shape and alignment, for the small ones that the library declines.
#include "engine/backend/cuda/kernels/mxfp8.cuh"
#include "engine/backend/cuda/staging.h"

namespace {

constexpr int THREADS = 128;

__device__ __forceinline__ float element(const Tensor &t, const uint8_t *scales, int64_t shift,
                                         bool down, int64_t lane, int64_t at) {
    if (!scales)
        return load(t, down ? at : lane, shift + (down ? lane : at));
    return unpack_e4m3(row_of<uint8_t>(t, lane)[at]).x *
           mx_scale_value(scales[packed_scale_index(t.cols, lane, at)]);
}

// A warp for each element.
__global__ void sum_products(const __grid_constant__ MatmulArgs a, const uint8_t *a_scales,
                             const uint8_t *b_scales, int64_t count) {
    const int64_t number = grid_index() / WARP, depth = a.transpose_a ? a.a.rows : a.a.cols;
    if (number >= count)
        return;
    const int64_t item = number / tensor_elements(a.out), row = number / a.out.cols % a.out.rows,
                  col = number % a.out.cols, out_col = item * a.out_step + col;
    float sum = 0;
#pragma unroll 1
    for (int64_t at = lane_index(); at < depth; at += WARP)
        sum = fmaf(element(a.a, a_scales, item * a.a_step, a.transpose_a, row, at),
                   element(a.b, b_scales, item * a.b_step, !a.transpose_b, col, at), sum);
    sum = warp_sum(sum);
    if (lane_index() == 0)
        store(a.out, row, out_col,
              tensor_present(a.addend) ? load(a.addend, row, out_col) + sum : sum);
}

} // namespace

void multiply_plainly(const MatmulArgs *a, const uint8_t *a_scales, const uint8_t *b_scales) {
    const int64_t count = max_i64(a->batch, 1) * tensor_elements(a->out);
    launch(sum_products, {{ceil_div(count, THREADS / WARP)}, THREADS}, *a, a_scales, b_scales,
           count);
}
