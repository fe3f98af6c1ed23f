// Workspace of attention in the latent space.
#pragma once

#include "engine/backend/cuda/workspace/key_rows.h"

#ifdef __cplusplus
extern "C" {
#endif

// What the tensor cores' kernels can hold.
enum { ABSORBED_WIDTH = 576, ABSORBED_RANK = 512, ABSORBED_HEADS = 128 };

enum { HEAD_GROUP = 64 }; // the heads of a query that one block takes

bool absorbed_on_tensor_cores(const AttentionArgs *a);

// A few queries, as in decoding, would leave most of the GPU idle. Then each one's keys are cut
// into parts. Rows here are by part, query and head.
typedef struct {
    int count;     // with 1 there is nothing else
    float *out;    // [rows, rank rounded up to 16], not normalised
    float *totals; // [rows, 2]: the largest logit over ln 2, and the sum that is relative to it
} KvSplits;

KvSplits take_kv_splits(const AttentionArgs *a, Workspace *workspace);

// The backward pass takes a chunk of queries at a time. Its kernels hand on patches of 16 slots by
// 16 heads, in the order of a warp's registers; patches are by query, slots and heads.
typedef struct {
    int64_t queries;
    int slots, heads;   // for each query, rounded up to 32 and 16
    void *p_dp;         // F32 probabilities and their gradients
    float *delta;       // [queries, 2, heads]: two parts of the sum of the products of those
    void *weights;      // BF16 probabilities, and the gradients of queries . keys
    Tensor dk_partials; // in the place of `products`; absent if sums may be in any order
} BackwardChunk;

BackwardChunk take_backward_chunk(const Backend *backend, const AttentionArgs *a,
                                  Workspace *workspace);

// Without tensor cores, either pass takes a chunk at a time.
typedef struct {
    int64_t queries, slots;
    float *probabilities, *ddots; // [queries, heads, slots]
    Tensor dk_partials;           // this and `ddots` are for the backward pass
} FallbackChunk;

FallbackChunk take_fallback_chunk(const AttentionArgs *a, bool backward, Workspace *workspace);

#ifdef __cplusplus
}
#endif
