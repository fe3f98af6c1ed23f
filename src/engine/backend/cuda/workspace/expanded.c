#include "engine/backend/cuda/workspace/expanded.h"

#include "engine/backend/cuda/workspace/sizes.h"

HeadWidths expanded_widths(const ExpandedAttentionArgs *a) {
    const int64_t heads = a->logsumexp.cols, shared = a->shared_keys.cols;
    return (HeadWidths){(int)heads, (int)(a->queries.cols / heads - shared), (int)shared,
                        (int)(a->out.cols / heads)};
}

bool expanded_takes_tiles(const ExpandedAttentionArgs *a) {
    const HeadWidths w = expanded_widths(a);
    return a->queries.dtype == DTYPE_BF16 && w.own <= EXPANDED_WIDEST_OWN &&
           w.shared <= EXPANDED_WIDEST_SHARED && w.value <= EXPANDED_WIDEST_VALUE;
}

ExpandedWorkspace expanded_workspace(const ExpandedAttentionArgs *a, bool backward,
                                     Workspace *workspace) {
    ExpandedWorkspace room = {0};
    if (backward)
        room.means = workspace_take(workspace, tensor_bytes(a->logsumexp));
    if (!expanded_takes_tiles(a))
        return room;

    // Of one sequence, in whole tiles.
    const int64_t keys = round_up(a->causal_mask.seq_len, EXPANDED_TILE),
                  queries = round_up(causal_mask_queries(&a->causal_mask),
                                     backward ? EXPANDED_TILE : EXPANDED_FORWARD_TILE);
    const int64_t sequences = causal_mask_sequences(&a->causal_mask),
                  band_queries = min_i64(sequences * queries, EXPANDED_BAND),
                  band_keys = backward ? min_i64(sequences * keys, EXPANDED_BAND) : 0;
    if (tensor_present(a->selection))
        room.mask =
            workspace_take(workspace, max_i64(band_queries * keys, band_keys * queries) / 8);
    if (backward)
        room.shared_parts = workspace_take(
            workspace, min_i64(a->logsumexp.cols, EXPANDED_HEADS_AT_ONCE) * band_keys *
                           EXPANDED_WIDEST_SHARED * (int64_t)sizeof(float));
    return room;
}

void cuda_expanded_attention_size(const Backend *backend, const ExpandedAttentionArgs *a,
                                  Workspace *workspace) {
    expanded_workspace(a, false, workspace);
}

void cuda_expanded_backward_size(const Backend *backend, const ExpandedBackwardArgs *a,
                                 Workspace *workspace) {
    expanded_workspace(&a->forward, true, workspace);
}
