// Attention in MLA's expanded form. Its kernels are in expanded/.
#include "engine/backend/cuda/kernels/expanded/backward.cuh"
#include "engine/backend/cuda/kernels/expanded/forward.cuh"
#include "engine/backend/cuda/kernels/expanded/plain.cuh"

using namespace expanded;

namespace {

// Calls run() with the narrowest shape that holds the heads.
template <typename Run> void with_shape(HeadWidths widths, Run run) {
    using Narrow = Shape<32, 32, 64>;
    using Middle = Shape<128, 64, 128>;
    using Wide = Shape<EXPANDED_WIDEST_OWN, EXPANDED_WIDEST_SHARED, EXPANDED_WIDEST_VALUE>;
    if (Narrow::holds(widths))
        run(Narrow());
    else if (Middle::holds(widths))
        run(Middle());
    else
        run(Wide());
}

constexpr int MEAN_LANES = 8;

// means[i] = dout[i] . out[i], where a row is one head's.
__global__ void find_means(float *means, Tensor dout, Tensor out) {
    const int64_t row = grid_index() / MEAN_LANES;
    float sum = 0;
    for (int col = lane_index() % MEAN_LANES * VEC8; row < out.rows && col < out.cols;
         col += MEAN_LANES * VEC8) {
        const Vec8 a = load_vec8(dout, row, col), b = load_vec8(out, row, col);
#pragma unroll
        for (int i = 0; i < VEC8; i++)
            sum = fmaf(a.v[i], b.v[i], sum);
    }
    sum = warp_sum<MEAN_LANES>(sum);
    if (row < out.rows && lane_index() % MEAN_LANES == 0)
        means[row] = sum;
}

} // namespace

void cuda_expanded_attention(const Backend *, const ExpandedAttentionArgs *a,
                             Workspace *workspace) {
    const ExpandedWorkspace room = expanded_workspace(a, false, workspace);
    const Problem p = problem_of(a);
    if (expanded_takes_tiles(a))
        with_shape(expanded_widths(a),
                   [&](auto shape) { attend_in_tiles<decltype(shape)>(p, room); });
    else
        attend_plainly(p);
}

void cuda_expanded_backward(const Backend *, const ExpandedBackwardArgs *a, Workspace *workspace) {
    const ExpandedAttentionArgs *f = &a->forward;
    const ExpandedWorkspace room = expanded_workspace(f, true, workspace);
    const HeadWidths widths = expanded_widths(f);
    Problem p = problem_of(f);
    p.d = heads_of(widths, a->dqueries, a->dkeys_values, a->dshared_keys, a->dout);
    p.means = room.means;
    launch(find_means, {{ceil_div(tensor_elements(f->logsumexp) * MEAN_LANES, THREADS)}, THREADS},
           room.means, tensor_reshape(a->dout, widths.value), tensor_reshape(f->out, widths.value));
    if (expanded_takes_tiles(f))
        with_shape(widths, [&](auto shape) { go_back_in_tiles<decltype(shape)>(p, room); });
    else
        go_back_plainly(p);
}
