#include "engine/backend/cpu/key_blocks.h"

enum { DENSE_BLOCK_ROWS = 96 };

KeyBlocks key_blocks_of(const Backend *backend, const AttentionArgs *a) {
    const bool sparse = tensor_present(a->selection);
    const int64_t run_len = causal_mask_run_len(&a->causal_mask);
    KeyBlocks blocks = {backend, a->selection, a->causal_mask};
    blocks.block_tokens =
        sparse ? 1 : min_i64(ceil_div(DENSE_BLOCK_ROWS, a->logsumexp.cols), run_len);
    blocks.blocks_per_run = ceil_div(run_len, blocks.block_tokens);
    blocks.count = a->queries.rows / run_len * blocks.blocks_per_run;
    blocks.max_keys = round_up(sparse ? a->selection.cols : a->causal_mask.seq_len, 32);
    return blocks;
}

// How many of an ascending list, which may end in -1s, are below `key`.
static int64_t count_below(const int32_t *list, int64_t length, int64_t key) {
    int64_t low = 0, high = length;
    while (low < high) {
        const int64_t middle = (low + high) / 2;
        if (list[middle] >= 0 && list[middle] < key)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

KeyBlock key_block(const KeyBlocks *blocks, int64_t number) {
    const CausalMask *causal_mask = &blocks->causal_mask;
    if (tensor_present(blocks->selection)) {
        const int32_t *index = tensor_at(blocks->selection, number, 0);
        const int64_t limit = blocks->selection.cols;
        return (KeyBlock){
            number, 1,
            0,      index[limit - 1] >= 0 ? limit : count_below(index, limit, INT64_MAX),
            index,  causal_mask_token(causal_mask, number)};
    }
    const int64_t place = number % blocks->blocks_per_run * blocks->block_tokens;
    const int64_t first =
        number / blocks->blocks_per_run * causal_mask_run_len(causal_mask) + place;
    const int64_t tokens = min_i64(blocks->block_tokens, causal_mask_run_len(causal_mask) - place),
                  start = causal_mask_start(causal_mask, first),
                  token = causal_mask_token(causal_mask, first);
    return (KeyBlock){first, tokens, start, token + tokens - start, NULL, token};
}

Range visible_keys(const KeyBlocks *blocks, const KeyBlock *block, int64_t query) {
    if (block->index)
        return (Range){0, block->keys};
    const int64_t start = causal_mask_start(&blocks->causal_mask, query);
    return (Range){start - block->first_key, block->first_token + query - block->first + 1 - start};
}

void clear_masked(Tensor weights, int64_t row, const KeyBlock *block, Range visible) {
    const int64_t size = dtype_size(weights.dtype), end = visible.first + visible.count;
    if (visible.count == block->keys)
        return;
    memset(tensor_at(weights, row, 0), 0, (size_t)(visible.first * size));
    memset(tensor_at(weights, row, end), 0, (size_t)((block->keys - end) * size));
}

Tensor block_heads(const KeyBlock *block, Tensor all, int64_t width) {
    return tensor_reshape(tensor_rows(all, block->first, block->tokens), width);
}

KeyBuffers take_key_buffers(const KeyBlocks *blocks, Dtype dtype, int64_t rows_per_token,
                            int64_t width, Workspace *workspace) {
    const GemmKernels *kernels = gemm_kernels(blocks->backend, dtype, dtype);
    const int64_t rows = blocks->block_tokens * rows_per_token;
    KeyBuffers buffers;
    buffers.dot =
        gemm_take_buffers(blocks->backend, kernels,
                          (GemmBounds){rows, blocks->max_keys, width, DTYPE_F32}, workspace);
    buffers.apply = gemm_take_buffers(
        blocks->backend, kernels, (GemmBounds){rows, width, blocks->max_keys, dtype}, workspace);
    return buffers;
}

Tensor take_key_weights(const KeyBlocks *blocks, Dtype dtype, int64_t rows_per_token,
                        Workspace *workspace) {
    return take_padded(workspace, dtype, blocks->block_tokens * rows_per_token, blocks->max_keys);
}

RowView block_keys(const KeyBlock *block, Tensor all) {
    RowView rows = rows_from(rows_of(all), block->first_key, 0);
    rows.index = block->index;
    return rows;
}

void dot_keys(Tensor out, Tensor x, Tensor keys, const KeyBlock *block, const KeyBuffers *buffers) {
    gemm_run(&(Gemm){.target = {.out = rows_of(out), .rows = x.rows, .cols = block->keys},
                     .a = {rows_of(x), true},
                     .b = {block_keys(block, keys), true},
                     .depth = x.cols},
             NULL, &buffers->dot);
}

void apply_weights(Tensor out, Tensor weights, Tensor keys, const KeyBlock *block,
                   const KeyBuffers *buffers) {
    gemm_run(&(Gemm){.target = {.out = rows_of(out), .rows = out.rows, .cols = out.cols},
                     .a = {rows_of(weights), true},
                     .b = {block_keys(block, keys), false},
                     .depth = block->keys},
             NULL, &buffers->apply);
}

int64_t keys_below(const KeyBlock *block, int64_t key) {
    return block->index ? count_below(block->index, block->keys, key)
                        : max_i64(0, min_i64(key - block->first_key, block->keys));
}
