#include "engine/backend/cuda/workspace/indexer.h"

#include "engine/backend/cuda/workspace/key_rows.h"
#include "engine/backend/cuda/workspace/sizes.h"

// At 128k keys this ranks 512 queries at a time, which is about as many as a GPU runs at once.
enum { CHUNK_BYTES = 256 << 20 };

SelectWorkspace select_workspace(const IndexerTopkArgs *a, Workspace *workspace) {
    const CausalMask *s = &a->causal_mask;
    const int64_t cols = round_up(s->seq_len, 64), run = causal_mask_run_len(s);
    SelectWorkspace room = {.bands = a->queries.rows / run * bands_in_run(s)};
    if (s->seq_len <= a->selection.cols) {
        room.chunk_bands = room.bands;
        return room;
    }
    room.chunk_bands = max_i64(1, CHUNK_BYTES / (BAND_QUERIES * cols * 4));
    room.ranks = workspace_tensor(workspace, DTYPE_I32,
                                  min_i64(room.chunk_bands * BAND_QUERIES, a->queries.rows), cols);
    return room;
}

void cuda_indexer_topk_size(const Backend *backend, const IndexerTopkArgs *a,
                            Workspace *workspace) {
    select_workspace(a, workspace);
}

static KeySum key_sum_for(const Backend *backend, const IndexLossArgs *a) {
    const Tensor keys = a->index.keys;
    if (keys.dtype != DTYPE_BF16 || keys.cols > WIDEST_INDEX_HEAD ||
        a->index.weights.cols > MAX_INDEX_HEADS)
        return PLAINLY;
    if (!tensor_present(a->attention.selection))
        return BY_KEY_TILE;
    return backend->any_order ? ATOMICALLY : IN_KEY_ROWS;
}

IndexLossWorkspace index_loss_workspace(const Backend *backend, const IndexLossArgs *a,
                                        Workspace *workspace) {
    enum { SUMMED_AT_ONCE = 256 }; // queries, by sum_by_key()
    IndexLossWorkspace room = {.key_sum = key_sum_for(backend, a)};
    const bool has_rows = room.key_sum == PLAINLY || room.key_sum == IN_KEY_ROWS;
    const int64_t slots = most_slots(&a->attention.selection, &a->attention.causal_mask),
                  heads = room.key_sum == PLAINLY ? a->index.weights.cols : 0;
    const Tensor rows = key_rows_like(a->index.keys, has_rows, slots); // of one query
    const int64_t fit = max_i64(1, CHUNK_BYTES / (4 * slots * (2 + heads) + tensor_bytes(rows)));
    const int64_t queries = min_i64(a->losses.rows, has_rows ? min_i64(fit, SUMMED_AT_ONCE) : fit);
    room.targets = workspace_tensor(workspace, DTYPE_F32, queries, slots);
    room.scores = workspace_tensor(workspace, DTYPE_F32, queries, slots);
    room.key_rows = workspace_tensor(workspace, rows.dtype, queries * rows.rows, rows.cols);
    room.ddots = workspace_tensor(workspace, DTYPE_F32, queries * slots, heads);
    return room;
}

void cuda_index_loss_size(const Backend *backend, const IndexLossArgs *a, Workspace *workspace) {
    index_loss_workspace(backend, a, workspace);
}
