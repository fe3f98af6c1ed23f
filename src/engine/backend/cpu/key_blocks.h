// KEYBLOCKS
#pragma once

#include "engine/backend/cpu/gemm.h"

typedef struct {
    const Backend *backend;
    Tensor selection;
    CausalMask causal_mask;
    int64_t block_tokens, blocks_per_run, count;
    int64_t max_keys; // of any block, rounded up to whole tiles
} KeyBlocks;

typedef struct {
    int64_t first, tokens;   // rows of the queries
    int64_t first_key, keys; // contiguous, unless there is an index
    const int32_t *index;
    int64_t first_token; // that of the first query
} KeyBlock;

KeyBlocks key_blocks_of(const Backend *backend, const AttentionArgs *a);
KeyBlock key_block(const KeyBlocks *blocks, int64_t number);

// The part of its block's keys that one query sees.
Range visible_keys(const KeyBlocks *blocks, const KeyBlock *block, int64_t query);

// Zeroes the rest of a row of weights over the block's keys.
void clear_masked(Tensor weights, int64_t row, const KeyBlock *block, Range visible);

// The block's rows of a [T, H * width] tensor, a head to a row.
Tensor block_heads(const KeyBlock *block, Tensor all, int64_t width);

// For `rows_per_token` rows of `width` against any block's keys.
typedef struct {
    GemmBuffers dot, apply;
} KeyBuffers;

KeyBuffers take_key_buffers(const KeyBlocks *blocks, Dtype dtype, int64_t rows_per_token,
                            int64_t width, Workspace *workspace);
Tensor take_key_weights(const KeyBlocks *blocks, Dtype dtype, int64_t rows_per_token,
                        Workspace *workspace);

// out = x * keys^T
void dot_keys(Tensor out, Tensor x, Tensor keys, const KeyBlock *block, const KeyBuffers *buffers);

// out = weights * keys, in as many rows and columns as out has
void apply_weights(Tensor out, Tensor weights, Tensor keys, const KeyBlock *block,
                   const KeyBuffers *buffers);

typedef struct {
    KeyBlocks blocks;
    void (*prepare)(const void *context, const KeyBlock *block, Tensor inputs, Tensor weights,
                    Workspace *scratch);
    const void *context;
    Tensor dkeys; // F32; overwritten
    Dtype dtype;  // of the factors and weights
    int64_t rows_per_token;
    Workspace prepare_size; // as measured
} KeyGradients;

void key_gradients_run(const KeyGradients *gradients, Workspace *workspace);
