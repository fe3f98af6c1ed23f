// ---- Absorbed MLA, which attends in the latent space
#pragma once

#include "engine/backend/cuda/workspace/key_rows.h"

#ifdef __cplusplus
extern "C" {
#endif

// The largest key width, latent rank and head count that the tensor-core kernels support.
enum { ABSORBED_WIDTH = 576, ABSORBED_RANK = 512, ABSORBED_HEADS = 128 };

enum { HEAD_GROUP = 64 }; // how many of a query's heads one thread block handles

bool absorbed_on_tensor_cores(const AttentionArgs *a);

// Split-KV, as in Flash-Decoding: a few queries would leave most of the GPU idle, so each query's
// keys are split among thread blocks. Rows here are indexed by [split, query, head].
typedef struct {
    int count;     // if this is 1, the buffers are absent
    float *out;    // [rows, rank rounded up to 16]: outputs that are not yet normalized
    float *totals; // [rows, 2]: the max logit in base 2, and the sum of exp2(logit - max)
} KvSplits;

KvSplits take_kv_splits(const AttentionArgs *a, Workspace *workspace);

// The backward pass works on one chunk of queries at a time. Its kernels exchange subtiles of 16
// slots by 16 heads, stored in a warp's register layout and indexed by [query, slots, heads].
typedef struct {
    int64_t queries;
    int slots, heads;   // per query, rounded up to multiples of 32 and 16
    void *p_dp;         // F32 probabilities P and their gradients dP
    float *delta;       // [queries, 2, heads]: two partial sums of P * dP
    void *weights;      // BF16 probabilities, and the gradients of the query-key dot products
    Tensor dk_partials; // reuses the memory of `p_dp`; absent if atomics are allowed
} BackwardChunk;

BackwardChunk take_backward_chunk(const Backend *backend, const AttentionArgs *a,
                                  Workspace *workspace);

// The fallback kernels, which use no tensor cores, work in chunks in both passes.
typedef struct {
    int64_t queries, slots;
    float *probabilities, *ddots; // [queries, heads, slots]
    Tensor dk_partials;           // only the backward pass uses `dk_partials` and `ddots`
} FallbackChunk;

FallbackChunk take_fallback_chunk(const AttentionArgs *a, bool backward, Workspace *workspace);

#ifdef __cplusplus
}
#endif
