// Lists the CUDA ops that need workspace. This folder lays out each workspace in C without CUDA, so
// that any machine can plan for a GPU. An op's launcher calls the same function to get its buffers.
#pragma once

#include "engine/backend/cuda/cuda.h"

// clang-format off
#define FOR_EACH_CUDA_OP_WITH_WORKSPACE(X) \
    X(matmul, MatmulArgs) \
    X(quantize, QuantizeArgs) \
    X(grouped_matmul, GroupedMatmulArgs) \
    X(grouped_weight_grad, GroupedWeightGradArgs) \
    X(expanded_attention, ExpandedAttentionArgs) \
    X(expanded_backward, ExpandedBackwardArgs) \
    X(attention, AttentionArgs) \
    X(attention_backward, AttentionBackwardArgs) \
    X(indexer_topk, IndexerTopkArgs) \
    X(index_loss, IndexLossArgs) \
    X(route, RouteArgs) \
    X(balance_loss, BalanceLossArgs) \
    X(sort_choices, SortChoicesArgs) \
    X(reduce, ReduceArgs) \
    X(embed_backward, EmbedBackwardArgs) \
    X(norm_backward, NormBackwardArgs) \
    X(cross_entropy, CrossEntropyArgs) \
    X(part_softmax, PartSoftmaxArgs) \
    X(part_cross_entropy, PartCrossEntropyArgs)
// clang-format on

#define X(op, Args) void cuda_##op##_size(const Backend *, const Args *, Workspace *);
FOR_EACH_CUDA_OP_WITH_WORKSPACE(X)
#undef X

#define CUDA_SIZE(op, Args) .op.size = cuda_##op##_size,
