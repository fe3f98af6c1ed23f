#include "backend/cpu/key_blocks.h"

enum { DENSE_BLOCK_ROWS = 96, CHUNK_TOKENS_PER_THREAD = 32 };

KeyBlocks key_blocks_of(const Backend *backend, const AttentionArgs *a) {
    const bool sparse = tensor_present(a->selection);
    KeyBlocks blocks = {backend, a->selection, a->starts, a->seq_len};
    blocks.block_tokens =
        sparse ? 1 : min_i64(ceil_div(DENSE_BLOCK_ROWS, a->logsumexp.cols), a->seq_len);
    blocks.blocks_per_sequence = ceil_div(a->seq_len, blocks.block_tokens);
    blocks.count = a->keys.rows / a->seq_len * blocks.blocks_per_sequence;
    blocks.most_keys = round_up(sparse ? a->selection.cols : a->seq_len, 32);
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

static int64_t document_start(const KeyBlocks *blocks, int64_t token) {
    return *(const int32_t *)tensor_at(blocks->starts, token, 0);
}

KeyBlock key_block(const KeyBlocks *blocks, int64_t number) {
    if (tensor_present(blocks->selection)) {
        const int32_t *index = tensor_at(blocks->selection, number, 0);
        return (KeyBlock){number, 1, 0, count_below(index, blocks->selection.cols, INT64_MAX),
                          index};
    }
    const int64_t place = number % blocks->blocks_per_sequence * blocks->block_tokens;
    const int64_t first = number / blocks->blocks_per_sequence * blocks->seq_len + place;
    const int64_t tokens = min_i64(blocks->block_tokens, blocks->seq_len - place),
                  start = document_start(blocks, first);
    return (KeyBlock){first, tokens, start, first + tokens - start, NULL};
}

Seen seen_by(const KeyBlocks *blocks, const KeyBlock *block, int64_t token) {
    if (block->index)
        return (Seen){0, block->keys};
    const int64_t start = document_start(blocks, token);
    return (Seen){start - block->first_key, token + 1 - start};
}

void clear_unseen(Tensor weights, int64_t row, const KeyBlock *block, Seen seen) {
    const int64_t size = dtype_size(weights.dtype), end = seen.first + seen.count;
    if (seen.count == block->keys)
        return;
    memset(tensor_at(weights, row, 0), 0, (size_t)(seen.first * size));
    memset(tensor_at(weights, row, end), 0, (size_t)((block->keys - end) * size));
}

Tensor block_heads(const KeyBlock *block, Tensor all, int64_t width) {
    return tensor_reshape(tensor_rows(all, block->first, block->tokens), width);
}

KeySpace take_key_space(const KeyBlocks *blocks, Dtype dtype, int64_t rows_per_token, int64_t width,
                        Workspace *workspace) {
    const GemmKernels *kernels = gemm_kernels(blocks->backend, dtype, dtype);
    const int64_t rows = blocks->block_tokens * rows_per_token;
    KeySpace space;
    space.dot = gemm_take_space(kernels, (GemmBounds){rows, blocks->most_keys, width, DTYPE_F32},
                                workspace);
    space.mix =
        gemm_take_space(kernels, (GemmBounds){rows, width, blocks->most_keys, dtype}, workspace);
    return space;
}

Tensor take_key_weights(const KeyBlocks *blocks, Dtype dtype, int64_t rows_per_token,
                        Workspace *workspace) {
    return workspace_tensor(workspace, dtype, blocks->block_tokens * rows_per_token,
                            blocks->most_keys);
}

static Rows block_keys(const KeyBlock *block, Tensor all) {
    Rows rows = rows_from(rows_of(all), block->first_key, 0);
    rows.index = block->index;
    return rows;
}

void dot_keys(Tensor out, Tensor x, Tensor keys, const KeyBlock *block, const KeySpace *space) {
    gemm_run(&(Gemm){.target = {.out = rows_of(out), .rows = x.rows, .cols = block->keys},
                     .a = {rows_of(x), true},
                     .b = {block_keys(block, keys), true},
                     .depth = x.cols},
             &space->dot);
}

void mix_keys(Tensor out, Tensor weights, Tensor keys, const KeyBlock *block,
              const KeySpace *space) {
    gemm_run(&(Gemm){.target = {.out = rows_of(out), .rows = out.rows, .cols = out.cols},
                     .a = {rows_of(weights), true},
                     .b = {block_keys(block, keys), false},
                     .depth = block->keys},
             &space->mix);
}

typedef struct {
    const KeyGradients *gradients;
    int64_t chunk_blocks, key_ranges;
    Tensor factors, weights; // of every block in the chunk
    ThreadWorkspaces workspaces;
    int64_t first, end; // the blocks of the current chunk
} GradientJob;

static Tensor stack_of(const GradientJob *job, Tensor stacks, int64_t number,
                       const KeyBlock *block) {
    const KeyGradients *g = job->gradients;
    return tensor_rows(stacks, (number - job->first) * g->blocks.block_tokens * g->rows_per_token,
                       block->tokens * g->rows_per_token);
}

static void prepare_task(const void *context, int64_t index, Workspace *own) {
    const GradientJob *job = context;
    const int64_t number = job->end - 1 - index; // the longest first
    const KeyBlock block = key_block(&job->gradients->blocks, number);
    job->gradients->prepare(job->gradients->context, &block,
                            stack_of(job, job->factors, number, &block),
                            stack_of(job, job->weights, number, &block), own);
}

static GemmSpace take_scatter_space(const KeyGradients *g, Workspace *workspace) {
    const GemmBounds bounds = {g->blocks.most_keys, g->dkeys.cols,
                               g->blocks.block_tokens * g->rows_per_token, DTYPE_F32};
    return gemm_take_space(gemm_kernels(g->blocks.backend, g->dtype, g->dtype), bounds, workspace);
}

// Neighbouring tokens have much the same keys, so one block's cut the work into nearly equal parts.
static int64_t range_start(const GradientJob *job, int64_t range) {
    if (range == 0 || range == job->key_ranges)
        return range == 0 ? 0 : job->gradients->dkeys.rows;
    const KeyBlock block = key_block(&job->gradients->blocks, (job->first + job->end) / 2);
    const int64_t place = block.keys * range / job->key_ranges;
    return block.index ? block.index[place] : block.first_key + place;
}

static int64_t keys_below(const KeyBlock *block, int64_t key) {
    return block->index ? count_below(block->index, block->keys, key)
                        : max_i64(0, min_i64(key - block->first_key, block->keys));
}

static void scatter_task(const void *context, int64_t range, Workspace *own) {
    const GradientJob *job = context;
    const KeyGradients *g = job->gradients;
    const GemmSpace space = take_scatter_space(g, own);
    const int64_t first_key = range_start(job, range), end_key = range_start(job, range + 1);
    for (int64_t number = job->first; number < job->end; number++) {
        const KeyBlock block = key_block(&g->blocks, number);
        const int64_t first = keys_below(&block, first_key), end = keys_below(&block, end_key);
        if (first == end)
            continue;
        const Rows dkeys = rows_from(block_keys(&block, g->dkeys), first, 0);
        const Tensor factors = stack_of(job, job->factors, number, &block);
        gemm_run(
            &(Gemm){.target = {dkeys, dkeys, end - first, g->dkeys.cols},
                    .a = {rows_from(rows_of(stack_of(job, job->weights, number, &block)), 0, first),
                          false},
                    .b = {rows_of(factors), false},
                    .depth = factors.rows},
            &space);
    }
}

static GradientJob plan_gradients(const KeyGradients *g, Workspace *workspace) {
    const KeyBlocks *blocks = &g->blocks;
    const int64_t threads = blocks->backend->threads;
    const int64_t blocks_per_thread =
        tensor_present(blocks->selection) ? CHUNK_TOKENS_PER_THREAD : 2;
    GradientJob job = {.gradients = g,
                       .chunk_blocks =
                           min_i64(blocks_per_thread * threads, blocks->blocks_per_sequence),
                       .key_ranges = min_i64(threads, blocks->most_keys / 8)};
    const int64_t rows = job.chunk_blocks * blocks->block_tokens * g->rows_per_token;
    job.factors = workspace_tensor(workspace, g->dtype, rows, g->dkeys.cols);
    job.weights = workspace_tensor(workspace, g->dtype, rows, blocks->most_keys);

    Workspace one = {0};
    take_scatter_space(g, &one);
    job.workspaces = take_thread_workspaces(
        blocks->backend, workspace, one.used > g->prepare_needs.used ? one : g->prepare_needs);
    return job;
}

void key_gradients_size(const KeyGradients *gradients, Workspace *workspace) {
    plan_gradients(gradients, workspace);
}

void key_gradients_run(const KeyGradients *gradients, Workspace *workspace) {
    const KeyBlocks *blocks = &gradients->blocks;
    GradientJob job = plan_gradients(gradients, workspace);
    cpu_fill(blocks->backend, &(FillArgs){.out = gradients->dkeys}, workspace);
    for (; job.end < blocks->count; job.first = job.end) {
        job.end = min_i64(job.first + job.chunk_blocks,
                          round_up(job.first + 1, blocks->blocks_per_sequence));
        parallel_tasks(blocks->backend, prepare_task, &job, job.end - job.first, job.workspaces);
        parallel_tasks(blocks->backend, scatter_task, &job, job.key_ranges, job.workspaces);
    }
}
