// ---- A GEMM of any shape and alignment, for small problems that cuBLASLt does not support
#include "engine/backend/cuda/kernels/mxfp8.cuh"
#include "engine/backend/cuda/staging.h"

namespace {

constexpr int THREADS = 128;

__device__ __forceinline__ float element(const Tensor &t, const uint8_t *scales, int64_t shift,
                                         bool colwise, int64_t outer, int64_t k) {
    if (!scales)
        return load(t, colwise ? k : outer, shift + (colwise ? outer : k));
    return unpack_e4m3(row_of<uint8_t>(t, outer)[k]).x *
           mx_scale_value(scales[packed_scale_index(t.cols, outer, k)]);
}

// Runs one warp per output element.
__global__ void fallback_gemm_kernel(const __grid_constant__ MatmulArgs a, const uint8_t *a_scales,
                                     const uint8_t *b_scales, int64_t count) {
    const int64_t number = grid_index() / WARP, depth = a.transpose_a ? a.a.rows : a.a.cols;
    if (number >= count)
        return;
    const int64_t item = number / tensor_elements(a.out), row = number / a.out.cols % a.out.rows,
                  col = number % a.out.cols, out_col = item * a.out_step + col;
    float sum = 0;
#pragma unroll 1
    for (int64_t k = lane_index(); k < depth; k += WARP)
        sum = fmaf(element(a.a, a_scales, item * a.a_step, a.transpose_a, row, k),
                   element(a.b, b_scales, item * a.b_step, !a.transpose_b, col, k), sum);
    sum = warp_sum(sum);
    if (lane_index() == 0)
        store(a.out, row, out_col,
              tensor_present(a.addend) ? load(a.addend, row, out_col) + sum : sum);
}

} // namespace

void fallback_gemm(const MatmulArgs *a, const uint8_t *a_scales, const uint8_t *b_scales) {
    const int64_t count = max_i64(a->batch, 1) * tensor_elements(a->out);
    launch(fallback_gemm_kernel, {{ceil_div(count, THREADS / WARP)}, THREADS}, *a, a_scales,
           b_scales, count);
}
