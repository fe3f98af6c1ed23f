// From the gradient of the indexer's scores to those of its queries, weights and keys. The dots of
// heads with keys are found again, and `ddots` is their gradient.
#include "engine/backend/cuda/kernels/index_by_key.cuh"
#include "engine/backend/cuda/kernels/index_by_query.cuh"
#include "engine/backend/cuda/kernels/sums.cuh"

namespace {

__global__ void go_back_plainly(const __grid_constant__ LossChunk c) {
    const IndexerTopkArgs &a = c.args.index;
    const int64_t query = c.first_query + blockIdx.x, heads = a.weights.cols, width = a.keys.cols;
    const Attended attended = c.attended(blockIdx.x);
    const auto ddot = [&](int slot, int64_t head) -> float & {
        return row_of<float>(c.room.ddots, pair_of(c, slot))[head];
    };
    for (int head = warp_index(); head < heads; head += (int)blockDim.x / WARP) {
        float dweight = 0;
        for (int slot = lane_index(); slot < attended.count; slot += WARP) {
            const float dot = plain_dot(a.queries, query, head, a.keys, attended.key(slot)),
                        dscore = row_of<float>(c.room.scores, blockIdx.x)[slot];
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
            store_key_row(c.room.key_rows, pair_of(c, slot), col, sum);
        }
    }
}

template <int HEADS, int DEPTH> void go_back_on_tensor_cores(const LossChunk &c) {
    launch(go_back_by_query<HEADS, DEPTH>,
           {{c.queries}, THREADS, sizeof(QueryShared<HEADS, DEPTH>)}, c);
    if (c.room.key_sum != BY_KEY_TILE)
        return;
    const CausalMask &causal_mask = c.args.attention.causal_mask;
    const int64_t from = c.first_query / causal_mask_queries(&causal_mask) * causal_mask.seq_len,
                  to = causal_mask_token(&causal_mask, c.first_query + c.queries - 1) + 1;
    launch(go_back_by_key<HEADS, DEPTH>,
           {{ceil_div(to - from, TILE_KEYS)}, TILE_THREADS, sizeof(KeyTileShared<HEADS, DEPTH>)}, c,
           tensor_reshape(c.args.index.queries, c.args.dkeys.cols), (int)from);
}

} // namespace

void find_index_gradients(const LossChunk &c) {
    const int64_t heads = c.args.dweights.cols;
    if (c.room.key_sum == PLAINLY)
        launch(go_back_plainly, {{c.queries}, c.room.scores.cols > 512 ? THREADS : WARP}, c);
    else if (heads <= 16 && c.args.dkeys.cols <= 32)
        go_back_on_tensor_cores<16, 32>(c);
    else if (heads <= 32)
        go_back_on_tensor_cores<32, WIDEST_INDEX_HEAD>(c);
    else
        go_back_on_tensor_cores<MAX_INDEX_HEADS, WIDEST_INDEX_HEAD>(c);
    if (c.room.key_rows.rows)
        sum_by_key(c.args.dkeys,
                   {c.room.key_rows, c.args.attention.selection, c.args.attention.causal_mask,
                    c.first_query, c.queries, c.room.scores.cols});
}
