#include "engine/backend/cuda/workspace/indexer.h"

#include "engine/backend/cuda/workspace/key_rows.h"
#include "engine/backend/cuda/workspace/sizes.h"

// At 128k keys this scores 512 queries per chunk, which is about as many as a GPU runs at once.
enum { CHUNK_BYTES = 256 << 20 };

TopkWorkspace topk_workspace(const IndexerTopkArgs *a, Workspace *workspace) {
    const CausalMask *s = &a->causal_mask;
    const int64_t cols = round_up(s->seq_len, 64), run = causal_mask_run_len(s);
    TopkWorkspace ws = {.tiles = a->queries.rows / run * tiles_in_run(s)};
    if (s->seq_len <= a->selection.cols) {
        ws.chunk_tiles = ws.tiles;
        return ws;
    }
    ws.chunk_tiles = max_i64(1, CHUNK_BYTES / (QUERY_TILE * cols * 4));
    ws.radix_keys = workspace_tensor(workspace, DTYPE_I32,
                                     min_i64(ws.chunk_tiles * QUERY_TILE, a->queries.rows), cols);
    return ws;
}

void cuda_indexer_topk_size(const Backend *backend, const IndexerTopkArgs *a,
                            Workspace *workspace) {
    topk_workspace(a, workspace);
}

static DkMethod choose_dk_method(const Backend *backend, const IndexLossArgs *a) {
    const Tensor keys = a->index.keys;
    if (keys.dtype != DTYPE_BF16 || keys.cols > MAX_INDEX_DIM ||
        a->index.weights.cols > MAX_INDEX_HEADS)
        return DK_FALLBACK;
    if (!tensor_present(a->attention.selection))
        return DK_KEY_TILES;
    return backend->any_order ? DK_ATOMICS : DK_PARTIALS;
}

IndexLossWorkspace index_loss_workspace(const Backend *backend, const IndexLossArgs *a,
                                        Workspace *workspace) {
    enum { SUMMED_AT_ONCE = 256 }; // queries per launch of sum_dk_partials()
    IndexLossWorkspace ws = {.dk_method = choose_dk_method(backend, a)};
    const bool has_partials = ws.dk_method == DK_FALLBACK || ws.dk_method == DK_PARTIALS;
    const int64_t slots = max_slots(&a->attention.selection, &a->attention.causal_mask),
                  heads = ws.dk_method == DK_FALLBACK ? a->index.weights.cols : 0;
    const Tensor rows = dk_partials_like(a->index.keys, has_partials, slots); // for one query
    const int64_t fit = max_i64(1, CHUNK_BYTES / (4 * slots * (2 + heads) + tensor_bytes(rows)));
    const int64_t queries =
        min_i64(a->losses.rows, has_partials ? min_i64(fit, SUMMED_AT_ONCE) : fit);
    ws.targets = workspace_tensor(workspace, DTYPE_F32, queries, slots);
    ws.scores = workspace_tensor(workspace, DTYPE_F32, queries, slots);
    ws.dk_partials = workspace_tensor(workspace, rows.dtype, queries * rows.rows, rows.cols);
    ws.ddots = workspace_tensor(workspace, DTYPE_F32, queries * slots, heads);
    return ws;
}

void cuda_index_loss_size(const Backend *backend, const IndexLossArgs *a, Workspace *workspace) {
    index_loss_workspace(backend, a, workspace);
}
