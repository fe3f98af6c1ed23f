#include "engine/backend/cuda/workspace/absorbed.h"

#include "engine/backend/cuda/workspace/sizes.h"

enum {
    WAVE = 128,              // thread blocks that roughly fill a GPU, one per SM
    MIN_SPLIT_SLOTS = 128,   // the fewest keys that are worth a thread block
    MAX_QUERIES = 256,       // per chunk
    CHUNK_BYTES = 448 << 20, // fits a wave of queries with 2,048 of the widest keys each
    FALLBACK_CHUNK_BYTES = 64 << 20,
};

static int64_t rank_of(const AttentionArgs *a) {
    return a->out.cols / a->logsumexp.cols;
}

bool absorbed_on_tensor_cores(const AttentionArgs *a) {
    return a->keys.dtype == DTYPE_BF16 && a->keys.cols <= ABSORBED_WIDTH &&
           rank_of(a) <= ABSORBED_RANK && a->logsumexp.cols <= ABSORBED_HEADS;
}

KvSplits take_kv_splits(const AttentionArgs *a, Workspace *workspace) {
    const int64_t heads = a->logsumexp.cols, blocks = a->queries.rows * ceil_div(heads, HEAD_GROUP),
                  count =
                      min_i64(ceil_div(max_slots(&a->selection, &a->causal_mask), MIN_SPLIT_SLOTS),
                              WAVE / max_i64(blocks, 1)),
                  rows = count * a->queries.rows * heads;
    if (count <= 1)
        return (KvSplits){.count = 1};
    KvSplits splits = {.count = (int)count};
    splits.out =
        workspace_take(workspace, rows * round_up(rank_of(a), 16) * (int64_t)sizeof(float));
    splits.totals = workspace_take(workspace, rows * 2 * (int64_t)sizeof(float));
    return splits;
}

static int64_t chunk_queries(const AttentionArgs *a, int64_t budget, int64_t bytes_each) {
    const int64_t fit = min_i64(max_i64(budget / bytes_each, 1), MAX_QUERIES);
    return min_i64(fit > WAVE ? fit / WAVE * WAVE : fit, a->queries.rows);
}

BackwardChunk take_backward_chunk(const Backend *backend, const AttentionArgs *a,
                                  Workspace *workspace) {
    BackwardChunk c = {.slots = (int)round_up(max_slots(&a->selection, &a->causal_mask), 32),
                       .heads = (int)round_up(a->logsumexp.cols, 16)};
    const int64_t pairs = (int64_t)c.slots * c.heads, weights = pairs * 2 * dtype_size(DTYPE_BF16),
                  rows =
                      backend->any_order ? 0 : tensor_bytes(dk_partials_like(a->keys, 1, c.slots)),
                  p_dp = max_i64(pairs * 2 * dtype_size(DTYPE_F32), rows);
    c.queries = chunk_queries(a, CHUNK_BYTES, p_dp + weights);
    c.p_dp = workspace_take(workspace, c.queries * p_dp);
    c.delta = workspace_take(workspace, c.queries * 2 * c.heads * (int64_t)sizeof(float));
    c.weights = workspace_take(workspace, c.queries * weights);
    if (!backend->any_order) {
        c.dk_partials = dk_partials_like(a->keys, c.queries, c.slots);
        c.dk_partials.data = c.p_dp;
    }
    return c;
}

FallbackChunk take_fallback_chunk(const AttentionArgs *a, bool backward, Workspace *workspace) {
    FallbackChunk c = {.slots = max_slots(&a->selection, &a->causal_mask)};
    const int64_t weights = a->logsumexp.cols * c.slots * (int64_t)sizeof(float),
                  rows = tensor_bytes(dk_partials_like(a->keys, 1, c.slots));
    c.queries = chunk_queries(a, FALLBACK_CHUNK_BYTES, backward ? 2 * weights + rows : weights);
    c.probabilities = workspace_take(workspace, c.queries * weights);
    if (backward) {
        c.ddots = workspace_take(workspace, c.queries * weights);
        c.dk_partials = dk_partials_like(a->keys, c.queries, c.slots);
        c.dk_partials.data = workspace_take(workspace, c.queries * rows);
    }
    return c;
}

void cuda_attention_size(const Backend *backend, const AttentionArgs *a, Workspace *workspace) {
    if (absorbed_on_tensor_cores(a))
        take_kv_splits(a, workspace);
    else
        take_fallback_chunk(a, false, workspace);
}

void cuda_attention_backward_size(const Backend *backend, const AttentionBackwardArgs *a,
                                  Workspace *workspace) {
    if (absorbed_on_tensor_cores(&a->forward))
        take_backward_chunk(backend, &a->forward, workspace);
    else
        take_fallback_chunk(&a->forward, true, workspace);
}
