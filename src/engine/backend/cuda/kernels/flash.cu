// Launches flash attention, for GQA and for MLA's expanded form. The main kernels are in flash/.
#include "engine/backend/cuda/kernels/flash/backward.cuh"
#include "engine/backend/cuda/kernels/flash/fallback.cuh"
#include "engine/backend/cuda/kernels/flash/forward.cuh"

using namespace flash;

namespace {

// Calls callback() with the smallest PaddedHeadDims that fits the heads.
template <typename Callback> void with_shape(HeadWidths widths, Callback callback) {
    using Narrow = PaddedHeadDims<32, 32, 64>;
    using Middle = PaddedHeadDims<128, 64, 128>;
    using Wide = PaddedHeadDims<FLASH_MAX_NOPE, FLASH_MAX_ROPE, FLASH_MAX_VALUE>;
    using NarrowGqa = PaddedHeadDims<64, 0, 64>;
    using WideGqa = PaddedHeadDims<FLASH_MAX_GQA_WIDTH, 0, FLASH_MAX_GQA_WIDTH>;
    if (NarrowGqa::fits(widths))
        callback(NarrowGqa());
    else if (WideGqa::fits(widths))
        callback(WideGqa());
    else if (Narrow::fits(widths))
        callback(Narrow());
    else if (Middle::fits(widths))
        callback(Middle());
    else
        callback(Wide());
}

constexpr int DELTA_LANES = 8;

// Computes FlashAttention's delta[i] = dout[i] . out[i], where row i is one head of one query.
__global__ void compute_delta(float *delta, Tensor dout, Tensor out) {
    const int64_t row = grid_index() / DELTA_LANES;
    float sum = 0;
    for (int col = lane_index() % DELTA_LANES * VEC8; row < out.rows && col < out.cols;
         col += DELTA_LANES * VEC8) {
        const Vec8 a = load_vec8(dout, row, col), b = load_vec8(out, row, col);
#pragma unroll
        for (int i = 0; i < VEC8; i++)
            sum = fmaf(a.v[i], b.v[i], sum);
    }
    sum = warp_sum<DELTA_LANES>(sum);
    if (row < out.rows && lane_index() % DELTA_LANES == 0)
        delta[row] = sum;
}

} // namespace

void cuda_flash_attention(const Backend *, const FlashAttentionArgs *a, Workspace *workspace) {
    const FlashWorkspace ws = flash_workspace(a, false, workspace);
    const FlashParams p = params_of(a);
    if (flash_on_tensor_cores(a))
        with_shape(flash_widths(a),
                   [&](auto shape) { forward_on_tensor_cores<decltype(shape)>(p, ws); });
    else
        forward_fallback(p);
}

void cuda_flash_backward(const Backend *, const FlashBackwardArgs *a, Workspace *workspace) {
    const FlashAttentionArgs *f = &a->forward;
    const FlashWorkspace ws = flash_workspace(f, true, workspace);
    const HeadWidths widths = flash_widths(f);
    FlashParams p = params_of(f);
    p.d = head_views(f, a->dqueries, a->dkeys, a->dvalues, a->dshared_keys, a->dout);
    p.delta = ws.delta;
    launch(compute_delta,
           {{ceil_div(tensor_elements(f->logsumexp) * DELTA_LANES, THREADS)}, THREADS}, ws.delta,
           tensor_reshape(a->dout, widths.value), tensor_reshape(f->out, widths.value));
    if (flash_on_tensor_cores(f))
        with_shape(widths, [&](auto shape) { backward_on_tensor_cores<decltype(shape)>(p, ws); });
    else
        backward_fallback(p);
}
