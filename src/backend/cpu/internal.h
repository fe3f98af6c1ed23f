#pragma once

#include "backend/cpu/kernels.h"
#include "backend/cpu/parallel.h"
#include "base/util.h"

#define X(op, Args) void cpu_##op(const Backend *backend, const Args *a, Workspace *workspace);
FOR_EACH_OP(X)
#undef X

#define FOR_EACH_OP_WITH_WORKSPACE(X)             \
    X(reduce, ReduceArgs)                         \
    X(matmul, MatmulArgs)                         \
    X(grouped_matmul, GroupedMatmulArgs)          \
    X(grouped_weight_grad, GroupedWeightGradArgs) \
    X(norm_backward, NormBackwardArgs)            \
    X(index_select, IndexSelectArgs)              \
    X(attention, AttentionArgs)                   \
    X(attention_backward, AttentionBackwardArgs)  \
    X(index_loss, IndexLossArgs)                  \
    X(balance_loss, BalanceLossArgs)              \
    X(embed_backward, EmbedBackwardArgs)          \
    X(quantize, QuantizeArgs)                     \
    X(route, RouteArgs)

#define X(op, Args) \
    void cpu_##op##_size(const Backend *backend, const Args *a, Workspace *workspace);
FOR_EACH_OP_WITH_WORKSPACE(X)
#undef X

Roofline cpu_measure(const Backend *backend);

static inline const CpuKernels *kernels_of(const Backend *backend) {
    return backend->kernels;
}

static inline Tensor workspace_tensor(Workspace *workspace, Dtype dtype, int64_t rows,
                                      int64_t cols) {
    return (Tensor){workspace_take(workspace, rows * cols * dtype_size(dtype)), dtype, rows, cols,
                    cols};
}
