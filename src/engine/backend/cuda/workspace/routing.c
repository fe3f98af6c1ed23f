#include "engine/backend/cuda/workspace/routing.h"

#include "engine/backend/cuda/workspace/sizes.h"

// Each warp takes one chunk. There are enough chunks to fill a GPU, unless the counts exceed 4 MiB.
enum { MIN_CHUNK_CHOICES = 256, MAX_CHUNKS = 1024, MAX_COUNTS = 1 << 20 };

static ChoiceCounts take_counts(Tensor choices, int64_t buckets, Workspace *workspace) {
    const int64_t most = min_i64(MAX_CHUNKS, ceil_div(MAX_COUNTS, max_i64(buckets, 1)));
    const int64_t rows =
        max_i64(ceil_div(MIN_CHUNK_CHOICES, choices.cols), ceil_div(choices.rows, most));
    const int64_t chunks = max_i64(1, ceil_div(choices.rows, rows));
    return (ChoiceCounts){workspace_take(workspace, buckets * (chunks + 1) * 4), (int32_t)buckets,
                          (int32_t)chunks, (int32_t)rows};
}

RouteWorkspace route_workspace(const RouteArgs *a, Workspace *workspace) {
    const ChoiceCounts counts = take_counts(a->experts, a->logits.cols, workspace);
    return (RouteWorkspace){counts, workspace_take(workspace, tensor_bytes(a->slot_weights))};
}

BalanceWorkspace balance_workspace(const BalanceLossArgs *a, Workspace *workspace) {
    const ChoiceCounts counts = take_counts(a->all_topk_indices, a->dlogits.cols, workspace);
    return (BalanceWorkspace){counts, workspace_take(workspace, a->dlogits.rows * 4)};
}

ChoiceCounts sort_workspace(const SortChoicesArgs *a, Workspace *workspace) {
    return take_counts(a->experts, a->offsets.cols - 1, workspace);
}

void cuda_route_size(const Backend *backend, const RouteArgs *a, Workspace *workspace) {
    route_workspace(a, workspace);
}

void cuda_balance_loss_size(const Backend *backend, const BalanceLossArgs *a,
                            Workspace *workspace) {
    balance_workspace(a, workspace);
}

void cuda_sort_choices_size(const Backend *backend, const SortChoicesArgs *a,
                            Workspace *workspace) {
    sort_workspace(a, workspace);
}
