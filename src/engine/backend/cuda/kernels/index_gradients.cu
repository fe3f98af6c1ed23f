// The indexer's backward pass, from the gradient of its scores to those of its queries, weights and
// keys. The dot products of heads with keys are recomputed, and `ddots` is their gradient.
#include "engine/backend/cuda/kernels/index_by_key.cuh"
#include "engine/backend/cuda/kernels/index_by_query.cuh"
#include "engine/backend/cuda/kernels/sums.cuh"

namespace {

__global__ void indexer_backward_fallback(const __grid_constant__ IndexLossChunk c) {
    const IndexerTopkArgs &a = c.args.index;
    const int64_t query = c.first_query + blockIdx.x, heads = a.weights.cols, width = a.keys.cols;
    const AttendedKeys attended = c.attended(blockIdx.x);
    const auto ddot = [&](int slot, int64_t head) -> float & {
        return row_of<float>(c.ws.ddots, pair_index(c, slot))[head];
    };
    for (int head = warp_index(); head < heads; head += (int)blockDim.x / WARP) {
        float dweight = 0;
        for (int slot = lane_index(); slot < attended.count; slot += WARP) {
            const float dot = fallback_dot(a.queries, query, head, a.keys, attended.key(slot)),
                        dscore = row_of<float>(c.ws.scores, blockIdx.x)[slot];
            dweight = fmaf(dscore, fmaxf(dot, 0), dweight);
            ddot(slot, head) = dot > 0 ? dscore * row_of<float>(a.weights, query)[head] : 0;
        }
        dweight = warp_sum(dweight);
        if (lane_index() == 0)
            row_of<float>(c.args.dweights, query)[head] = dweight;
    }
    __syncthreads();
    for (int64_t col = thread_index(); col < heads * width; col += blockDim.x) {
        float sum = 0;
#pragma unroll 1
        for (int slot = 0; slot < attended.count; slot++)
            sum = fmaf(ddot(slot, col / width), load(a.keys, attended.key(slot), col % width), sum);
        store(c.args.dqueries, query, col, sum);
    }
    for (int slot = thread_index(); slot < attended.count; slot += (int)blockDim.x) {
        for (int col = 0; col < width; col += VEC8) {
            Vec8 sum = {};
#pragma unroll 1
            for (int head = 0; head < heads; head++) {
#pragma unroll
                for (int i = 0; i < VEC8; i++) {
                    if (col + i < width)
                        sum.v[i] = fmaf(ddot(slot, head),
                                        load(a.queries, query, head * width + col + i), sum.v[i]);
                }
            }
            store_dk_partial(c.ws.dk_partials, pair_index(c, slot), col, sum);
        }
    }
}

template <int HEADS, int DIM> void backward_on_tensor_cores(const IndexLossChunk &c) {
    launch(indexer_backward_dq<HEADS, DIM>, {{c.queries}, THREADS, sizeof(QueryShared<HEADS, DIM>)},
           c);
    if (c.ws.dk_method != DK_KEY_TILES)
        return;
    const CausalMask &causal_mask = c.args.attention.causal_mask;
    const int64_t from = c.first_query / causal_mask_queries(&causal_mask) * causal_mask.seq_len,
                  to = causal_mask_token(&causal_mask, c.first_query + c.queries - 1) + 1;
    launch(indexer_backward_dk<HEADS, DIM>,
           {{ceil_div(to - from, TILE_KEYS)}, TILE_THREADS, sizeof(KeyTileShared<HEADS, DIM>)}, c,
           tensor_reshape(c.args.index.queries, c.args.dkeys.cols), (int)from);
}

} // namespace

void indexer_backward(const IndexLossChunk &c) {
    const int64_t heads = c.args.dweights.cols;
    if (c.ws.dk_method == DK_FALLBACK)
        launch(indexer_backward_fallback, {{c.queries}, c.ws.scores.cols > 512 ? THREADS : WARP},
               c);
    else if (heads <= 16 && c.args.dkeys.cols <= 32)
        backward_on_tensor_cores<16, 32>(c);
    else if (heads <= 32)
        backward_on_tensor_cores<32, MAX_INDEX_DIM>(c);
    else
        backward_on_tensor_cores<MAX_INDEX_HEADS, MAX_INDEX_DIM>(c);
    if (c.ws.dk_partials.rows)
        sum_dk_partials(c.args.dkeys,
                        {c.ws.dk_partials, c.args.attention.selection, c.args.attention.causal_mask,
                         c.first_query, c.queries, c.ws.scores.cols});
}
