#pragma once

#include "base/util.h"
#include "engine/backend/cpu/kernels.h"
#include "engine/backend/cpu/parallel.h"

#define X(op, Args) void cpu_##op(const Backend *backend, const Args *a, Workspace *workspace);
FOR_EACH_OP(X)
#undef X

#define FOR_EACH_OP_WITH_WORKSPACE(X)             \
    X(reduce, ReduceArgs)                         \
    X(matmul, MatmulArgs)                         \
    X(grouped_matmul, GroupedMatmulArgs)          \
    X(grouped_weight_grad, GroupedWeightGradArgs) \
    X(norm_backward, NormBackwardArgs)            \
    X(indexer_topk, IndexerTopkArgs)              \
    X(attention, AttentionArgs)                   \
    X(attention_backward, AttentionBackwardArgs)  \
    X(expanded_attention, ExpandedAttentionArgs)  \
    X(expanded_backward, ExpandedBackwardArgs)    \
    X(index_loss, IndexLossArgs)                  \
    X(topk_indices, TopkIndicesArgs)              \
    X(balance_loss, BalanceLossArgs)              \
    X(embed_backward, EmbedBackwardArgs)          \
    X(quantize, QuantizeArgs)                     \
    X(route, RouteArgs)

#define X(op, Args) \
    void cpu_##op##_size(const Backend *backend, const Args *a, Workspace *workspace);
FOR_EACH_OP_WITH_WORKSPACE(X)
#undef X

Roofline cpu_measure(const Backend *backend, Effort effort);

static inline const CpuKernels *kernels_of(const Backend *backend) {
    return backend->kernels;
}

// Its rows are an odd number of cache lines apart, so that a column of them spreads over the sets.
static inline Tensor take_padded(Workspace *workspace, Dtype dtype, int64_t rows, int64_t cols) {
    const int64_t size = dtype_size(dtype), lines = ceil_div(cols * size, CACHE_LINE) | 1;
    return tensor_cols(workspace_tensor(workspace, dtype, rows, lines * CACHE_LINE / size), 0,
                       cols);
}
