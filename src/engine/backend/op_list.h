// The list of all ops, and the shape checks and costs that every back end shares (see cost.c).
#pragma once

#include "engine/backend/ops.h"

#define FOR_EACH_OP(X)                            \
    X(fill, FillArgs)                             \
    X(fill_normal, FillNormalArgs)                \
    X(convert, ConvertArgs)                       \
    X(copy_rows, CopyRowsArgs)                    \
    X(add_parts, AddPartsArgs)                    \
    X(blend, BlendArgs)                           \
    X(column_max, ColumnMaxArgs)                  \
    X(set_weights, SetWeightsArgs)                \
    X(reduce, ReduceArgs)                         \
    X(matmul, MatmulArgs)                         \
    X(grouped_matmul, GroupedMatmulArgs)          \
    X(grouped_weight_grad, GroupedWeightGradArgs) \
    X(embed, EmbedArgs)                           \
    X(embed_backward, EmbedBackwardArgs)          \
    X(norm, NormArgs)                             \
    X(norm_backward, NormBackwardArgs)            \
    X(rope_table, RopeTableArgs)                  \
    X(rope, RopeArgs)                             \
    X(swiglu, SwigluArgs)                         \
    X(swiglu_backward, SwigluBackwardArgs)        \
    X(cross_entropy, CrossEntropyArgs)            \
    X(part_softmax, PartSoftmaxArgs)              \
    X(part_cross_entropy, PartCrossEntropyArgs)   \
    X(indexer_topk, IndexerTopkArgs)              \
    X(attention, AttentionArgs)                   \
    X(attention_backward, AttentionBackwardArgs)  \
    X(expanded_attention, ExpandedAttentionArgs)  \
    X(expanded_backward, ExpandedBackwardArgs)    \
    X(index_loss, IndexLossArgs)                  \
    X(topk_indices, TopkIndicesArgs)              \
    X(balance_loss, BalanceLossArgs)              \
    X(quantize, QuantizeArgs)                     \
    X(dequantize, DequantizeArgs)                 \
    X(route, RouteArgs)                           \
    X(route_backward, RouteBackwardArgs)          \
    X(sort_choices, SortChoicesArgs)              \
    X(combine, CombineArgs)                       \
    X(balance_bias, BalanceBiasArgs)              \
    X(adamw, AdamwArgs)

typedef enum {
#define X(op, Args) OP_##op,
    FOR_EACH_OP(X)
#undef X
        OP_COUNT
} Op;

const char *op_name(Op op);

typedef struct {
    double flops;     // two for each multiply-add of a matrix product, unless recomputed or masked
    double bytes;     // of the arguments, each counted once per read and once per write
    bool bf16;        // both factors of its products are
    int64_t shape[4]; // of a matrix product: count, rows, columns, depth
    bool mxfp8;       // the factors of its products count as quantised
    double masked;    // FLOPs beyond `flops`, on pairs of tokens that a selection then drops
    double scores;    // logits that it makes: pairs of tokens, times heads
    double gathered;  // elements of keys that it fetches for one query at a time
    double gating;    // of `bytes`, those of a product's SwiGLU
} OpCost;

// These abort if the shapes do not fit together.
#define X(op, Args) OpCost op##_cost(const Args *args);
FOR_EACH_OP(X)
#undef X
