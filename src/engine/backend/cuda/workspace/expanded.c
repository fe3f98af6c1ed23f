#include "engine/backend/cuda/workspace/expanded.h"

#include "engine/backend/cuda/workspace/sizes.h"

HeadWidths expanded_widths(const ExpandedAttentionArgs *a) {
    const int64_t heads = a->logsumexp.cols, rope = a->shared_keys.cols;
    return (HeadWidths){(int)heads, (int)(a->queries.cols / heads - rope), (int)rope,
                        (int)(a->out.cols / heads)};
}

bool expanded_on_tensor_cores(const ExpandedAttentionArgs *a) {
    const HeadWidths w = expanded_widths(a);
    return a->queries.dtype == DTYPE_BF16 && w.nope <= EXPANDED_MAX_NOPE &&
           w.rope <= EXPANDED_MAX_ROPE && w.value <= EXPANDED_MAX_VALUE;
}

ExpandedWorkspace expanded_workspace(const ExpandedAttentionArgs *a, bool backward,
                                     Workspace *workspace) {
    ExpandedWorkspace ws = {0};
    if (backward)
        ws.delta = workspace_take(workspace, tensor_bytes(a->logsumexp));
    if (!expanded_on_tensor_cores(a))
        return ws;

    // These lengths are per sequence, rounded up to whole tiles.
    const int64_t keys = round_up(a->causal_mask.seq_len, EXPANDED_TILE),
                  queries = round_up(causal_mask_queries(&a->causal_mask),
                                     backward ? EXPANDED_TILE : EXPANDED_FORWARD_TILE);
    const int64_t sequences = causal_mask_sequences(&a->causal_mask),
                  chunk_queries = min_i64(sequences * queries, EXPANDED_CHUNK),
                  chunk_keys = backward ? min_i64(sequences * keys, EXPANDED_CHUNK) : 0;
    if (tensor_present(a->selection))
        ws.mask =
            workspace_take(workspace, max_i64(chunk_queries * keys, chunk_keys * queries) / 8);
    if (backward)
        ws.dk_rope_partials =
            workspace_take(workspace, min_i64(a->logsumexp.cols, EXPANDED_HEADS_AT_ONCE) *
                                          chunk_keys * EXPANDED_MAX_ROPE * (int64_t)sizeof(float));
    return ws;
}

void cuda_expanded_attention_size(const Backend *backend, const ExpandedAttentionArgs *a,
                                  Workspace *workspace) {
    expanded_workspace(a, false, workspace);
}

void cuda_expanded_backward_size(const Backend *backend, const ExpandedBackwardArgs *a,
                                 Workspace *workspace) {
    expanded_workspace(&a->forward, true, workspace);
}
