// Attention as small matrix products. A block is some tokens whose heads all meet one list of keys:
// a single token and its selection, which packing gathers, or for dense attention a tile of tokens
// and the keys up to its last.
#pragma once

#include "backend/cpu/gemm.h"
#include "backend/cpu/internal.h"

typedef struct {
    const Backend *backend;
    Tensor selection, starts;
    int64_t seq_len;
    int64_t block_tokens, blocks_per_sequence, count;
    int64_t most_keys; // of any block, rounded up to whole tiles
} KeyBlocks;

typedef struct {
    int64_t first, tokens;
    int64_t first_key, keys; // contiguous, unless there is an index
    const int32_t *index;
} KeyBlock;

KeyBlocks key_blocks_of(const Backend *backend, const AttentionArgs *a);
KeyBlock key_block(const KeyBlocks *blocks, int64_t number);

// The part of its block's keys that one token sees.
typedef struct {
    int64_t first, count;
} Seen;

Seen seen_by(const KeyBlocks *blocks, const KeyBlock *block, int64_t token);

// Zeroes the rest of a row of weights over the block's keys.
void clear_unseen(Tensor weights, int64_t row, const KeyBlock *block, Seen seen);

// The block's rows of a [T, H * width] tensor, a head to a row.
Tensor block_heads(const KeyBlock *block, Tensor all, int64_t width);

// For `rows_per_token` rows of `width` against any block's keys.
typedef struct {
    GemmSpace dot, mix;
} KeySpace;

KeySpace take_key_space(const KeyBlocks *blocks, Dtype dtype, int64_t rows_per_token, int64_t width,
                        Workspace *workspace);
Tensor take_key_weights(const KeyBlocks *blocks, Dtype dtype, int64_t rows_per_token,
                        Workspace *workspace);

// out = x * keys^T
void dot_keys(Tensor out, Tensor x, Tensor keys, const KeyBlock *block, const KeySpace *space);

// out = weights * keys, in as many rows and columns as out has
void mix_keys(Tensor out, Tensor weights, Tensor keys, const KeyBlock *block,
              const KeySpace *space);

// Many tokens add to one key's gradient. To need neither atomics nor a copy for each thread, a
// chunk of blocks goes through two phases. First threads take blocks, and `prepare` fills in each
// one's factors and weights. Then threads take ranges of keys, and add weights^T * factors to
// dkeys, block by block in order.
typedef struct {
    KeyBlocks blocks;
    void (*prepare)(const void *context, const KeyBlock *block, Tensor factors, Tensor weights,
                    Workspace *own);
    const void *context;
    Tensor dkeys; // F32; overwritten
    Dtype dtype;  // of the factors and weights
    int64_t rows_per_token;
    Workspace prepare_needs; // as measured
} KeyGradients;

void key_gradients_size(const KeyGradients *gradients, Workspace *workspace);
void key_gradients_run(const KeyGradients *gradients, Workspace *workspace);
