// The ops that need workspace. This folder says how each divides it, in C and without CUDA, so that
// any machine can plan for a GPU. A kernel's launcher calls the same function for its parts.
#pragma once

#include "backend/cuda/cuda.h"

#define PRODUCT_SIZES(X) X(matmul, MatmulArgs) X(quantize, QuantizeArgs)

#define GROUPED_SIZES(X) \
    X(grouped_matmul, GroupedMatmulArgs) X(grouped_weight_grad, GroupedWeightGradArgs)

#define EXPANDED_SIZES(X) \
    X(expanded_attention, ExpandedAttentionArgs) X(expanded_backward, ExpandedBackwardArgs)

#define ABSORBED_SIZES(X) X(attention, AttentionArgs) X(attention_backward, AttentionBackwardArgs)

#define INDEXER_SIZES(X) X(index_select, IndexSelectArgs) X(index_loss, IndexLossArgs)

#define ROUTING_SIZES(X) \
    X(route, RouteArgs) X(balance_loss, BalanceLossArgs) X(sort_choices, SortChoicesArgs)

#define ROW_SIZES(X)                     \
    X(reduce, ReduceArgs)                \
    X(embed_backward, EmbedBackwardArgs) \
    X(norm_backward, NormBackwardArgs)   \
    X(cross_entropy, CrossEntropyArgs)   \
    X(part_softmax, PartSoftmaxArgs) X(part_cross_entropy, PartCrossEntropyArgs)

#define FOR_EACH_CUDA_OP_WITH_WORKSPACE(X) \
    PRODUCT_SIZES(X)                       \
    GROUPED_SIZES(X)                       \
    EXPANDED_SIZES(X) ABSORBED_SIZES(X) INDEXER_SIZES(X) ROUTING_SIZES(X) ROW_SIZES(X)

#define X(op, Args) void cuda_##op##_size(const Backend *, const Args *, Workspace *);
FOR_EACH_CUDA_OP_WITH_WORKSPACE(X)
#undef X

#define CUDA_SIZE(op, Args) .op.size = cuda_##op##_size,
