// Computes the absorbed form of MLA (see AttentionArgs) as small GEMMs, one block at a time. A
// block is a set of query tokens and the keys that all their heads use. In sparse attention it is
// one token and its selected keys, which are gathered during packing. In dense attention it is
// several consecutive tokens, and the keys from the start of the first one's document up to the
// last token.
#pragma once

#include "engine/backend/cpu/gemm.h"

typedef struct {
    const Backend *backend;
    Tensor selection;
    CausalMask causal_mask;
    int64_t block_tokens, blocks_per_run, count;
    int64_t max_keys; // the largest key count of any block, rounded up to whole tiles
} KeyBlocks;

typedef struct {
    int64_t first, tokens;   // the block's query rows
    int64_t first_key, keys; // the keys are contiguous, unless `index` lists them
    const int32_t *index;
    int64_t first_token; // the token of the first query
} KeyBlock;

KeyBlocks key_blocks_of(const Backend *backend, const AttentionArgs *a);
KeyBlock key_block(const KeyBlocks *blocks, int64_t number);

// The range of the block's keys that one of its queries attends to.
Range visible_keys(const KeyBlocks *blocks, const KeyBlock *block, int64_t query);

// Zeroes one row of `weights` outside the `visible` range.
void clear_masked(Tensor weights, int64_t row, const KeyBlock *block, Range visible);

// The block's rows of a [T, H * width] tensor, reshaped to one head per row.
Tensor block_heads(const KeyBlock *block, Tensor all, int64_t width);

// GEMM buffers for multiplying `rows_per_token` rows of `width` columns by any block's keys.
typedef struct {
    GemmBuffers dot, apply;
} KeyBuffers;

KeyBuffers take_key_buffers(const KeyBlocks *blocks, Dtype dtype, int64_t rows_per_token,
                            int64_t width, Workspace *workspace);
Tensor take_key_weights(const KeyBlocks *blocks, Dtype dtype, int64_t rows_per_token,
                        Workspace *workspace);

// out = x * keys^T
void dot_keys(Tensor out, Tensor x, Tensor keys, const KeyBlock *block, const KeyBuffers *buffers);

// out = weights * keys, where the shape of `out` sets M and N
void apply_weights(Tensor out, Tensor weights, Tensor keys, const KeyBlock *block,
                   const KeyBuffers *buffers);

// Computes the gradient of keys that many tokens attend to, with neither atomics nor per-thread
// copies. Each chunk of blocks goes through two phases. First, `prepare` fills in each block's
// inputs and weights, in parallel. Then dkeys is split into parts that fit in the L2 cache, and one
// thread adds weights^T * inputs to each part, block by block in a fixed order.
typedef struct {
    KeyBlocks blocks;
    void (*prepare)(const void *context, const KeyBlock *block, Tensor inputs, Tensor weights,
                    Workspace *scratch);
    const void *context;
    Tensor dkeys; // F32; overwritten
    Dtype dtype;  // of the inputs and weights
    int64_t rows_per_token;
    Workspace prepare_size; // the result of a size query for `prepare`
} KeyGradients;

void key_gradients_run(const KeyGradients *gradients, Workspace *workspace);
