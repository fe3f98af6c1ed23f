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

// Counts the entries below `key` in an ascending list that may be padded with -1.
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

// The block's keys, as rows of a [T, width] tensor.
static RowView block_keys(const KeyBlock *block, Tensor all) {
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

// How many of the block's keys come before `key`.
static int64_t keys_below(const KeyBlock *block, int64_t key) {
    return block->index ? count_below(block->index, block->keys, key)
                        : max_i64(0, min_i64(key - block->first_key, block->keys));
}

// ---- Key gradients

enum {
    CHUNK_BYTES_PER_THREAD = 2 << 20,
    MIN_BLOCKS_PER_THREAD = 2,
    MAX_BLOCKS_PER_THREAD = 64,
    EFFICIENT_KEYS = 48, // a GEMM over fewer keys than this spends most of its time packing
    MIN_KEYS = 8,
    COLUMN_STEP = 32,
};

typedef struct {
    const KeyGradients *gradients;
    int64_t chunk_blocks, max_ranges, part_cols, col_parts;
    Tensor inputs, weights; // the rows of all the chunk's blocks, concatenated
    Tensor cuts; // I32 [blocks, ranges + 1]: how many of a block's keys precede each range
    int64_t *range_starts;
    ThreadWorkspaces workspaces;
    int64_t first, end, ranges; // the current chunk's blocks, and its number of key ranges
} GradientJob;

static Tensor stack_of(const GradientJob *job, Tensor stacks, int64_t number,
                       const KeyBlock *block) {
    const KeyGradients *g = job->gradients;
    return tensor_rows(stacks, (number - job->first) * g->blocks.block_tokens * g->rows_per_token,
                       block->tokens * g->rows_per_token);
}

static void prepare_task(const void *context, int64_t index, Workspace *scratch) {
    const GradientJob *job = context;
    const int64_t number = job->end - 1 - index; // longest blocks first
    const KeyBlock block = key_block(&job->gradients->blocks, number);
    job->gradients->prepare(job->gradients->context, &block,
                            stack_of(job, job->inputs, number, &block),
                            stack_of(job, job->weights, number, &block), scratch);
    int32_t *cuts = tensor_at(job->cuts, number - job->first, 0);
    for (int64_t range = 0; range <= job->ranges; range++)
        cuts[range] = (int32_t)keys_below(&block, job->range_starts[range]);
}

static GemmBuffers take_scatter_buffers(const KeyGradients *g, Workspace *workspace) {
    const Backend *backend = g->blocks.backend;
    const GemmBounds bounds = {g->blocks.max_keys, g->dkeys.cols,
                               g->blocks.block_tokens * g->rows_per_token, DTYPE_F32};
    return gemm_take_buffers(backend, gemm_kernels(backend, g->dtype, g->dtype), bounds, workspace);
}

// Advances `*number` past the next block that has keys in this part of dkeys. Returns the GEMM that
// adds that block's gradient, or an empty GEMM if no block is left.
static Gemm next_gemm(const GradientJob *job, int64_t part, int64_t *number) {
    const KeyGradients *g = job->gradients;
    const int64_t range = part / job->col_parts, col = part % job->col_parts * job->part_cols;
    for (; *number < job->end; ++*number) {
        const int32_t *cuts = tensor_at(job->cuts, *number - job->first, range);
        if (cuts[0] == cuts[1])
            continue;
        const KeyBlock block = key_block(&g->blocks, *number);
        const RowView dkeys = rows_from(block_keys(&block, g->dkeys), cuts[0], col);
        const Tensor inputs = stack_of(job, job->inputs, *number, &block),
                     weights = stack_of(job, job->weights, (*number)++, &block);
        return (Gemm){.target = {dkeys, dkeys, cuts[1] - cuts[0],
                                 min_i64(job->part_cols, g->dkeys.cols - col)},
                      .a = {rows_from(rows_of(weights), 0, cuts[0]), false},
                      .b = {rows_from(rows_of(inputs), 0, col), false},
                      .depth = inputs.rows};
    }
    return (Gemm){0};
}

static void scatter_task(const void *context, int64_t part, Workspace *scratch) {
    const GradientJob *job = context;
    const GemmBuffers buffers = take_scatter_buffers(job->gradients, scratch);
    int64_t number = job->first;
    for (Gemm gemm = next_gemm(job, part, &number); gemm.target.rows;) {
        const Gemm next = next_gemm(job, part, &number);
        gemm_run(&gemm, next.target.rows ? &next : NULL, &buffers);
        gemm = next;
    }
}

static int64_t key_of(const KeyBlock *block, int64_t place) {
    return block->index ? block->index[place] : block->first_key + place;
}

// Splits the chunk's keys into ranges of nearly equal work, estimated from a sample of its blocks.
static void split_key_ranges(GradientJob *job) {
    enum { SAMPLED_BLOCKS = 16, SAMPLED_KEYS = 128, BUCKETS = 1024 };
    const KeyBlocks *blocks = &job->gradients->blocks;
    const KeyBlock last = key_block(blocks, job->end - 1);
    const int64_t origin =
        causal_mask_start(&blocks->causal_mask, key_block(blocks, job->first).first);
    const int64_t span = last.first_token + last.tokens - origin, width = ceil_div(span, BUCKETS);
    const int64_t step = ceil_div(blocks->max_keys, SAMPLED_KEYS);
    int32_t counts[BUCKETS] = {0};
    int64_t total = 0;
    for (int64_t i = 0; i < SAMPLED_BLOCKS; i++) {
        const KeyBlock block = key_block(
            blocks, job->first + (job->end - job->first) * (2 * i + 1) / (2 * SAMPLED_BLOCKS));
        for (int64_t place = i % step; place < block.keys; place += step, total++)
            counts[(key_of(&block, place) - origin) / width]++;
    }

    const int64_t for_cache =
        min_i64(ceil_div(span * job->part_cols * 4, blocks->backend->cache_bytes / 2),
                last.keys / (2 * EFFICIENT_KEYS));
    job->ranges = min_i64(
        round_up(max_i64(for_cache, 1), max_i64(blocks->backend->threads / job->col_parts, 1)),
        job->max_ranges);
    for (int64_t range = 0, bucket = 0, below = 0; range < job->ranges; range++) {
        while (below < total * range / job->ranges)
            below += counts[bucket++];
        job->range_starts[range] = origin + bucket * width;
    }
    job->range_starts[job->ranges] = origin + BUCKETS * width;
}

static GradientJob plan_gradients(const KeyGradients *g, Workspace *workspace) {
    const KeyBlocks *blocks = &g->blocks;
    const int64_t threads = blocks->backend->threads, cols = g->dkeys.cols;
    const int64_t block_rows = blocks->block_tokens * g->rows_per_token;
    const int64_t block_bytes = block_rows * (cols + blocks->max_keys) * dtype_size(g->dtype);
    const int64_t blocks_per_thread =
        max_i64(MIN_BLOCKS_PER_THREAD,
                min_i64(CHUNK_BYTES_PER_THREAD / block_bytes, MAX_BLOCKS_PER_THREAD));
    GradientJob job = {
        .gradients = g,
        .chunk_blocks = min_i64(blocks_per_thread * threads, blocks->blocks_per_run),
        .max_ranges = blocks->max_keys / MIN_KEYS,
        // Columns are split only if there are too few keys to occupy all the threads.
        .part_cols = round_up(ceil_div(cols, ceil_div(threads * EFFICIENT_KEYS, blocks->max_keys)),
                              COLUMN_STEP)};
    job.col_parts = ceil_div(cols, job.part_cols);
    const int64_t rows = job.chunk_blocks * block_rows;
    job.inputs = workspace_tensor(workspace, g->dtype, rows, cols);
    job.weights = take_padded(workspace, g->dtype, rows, blocks->max_keys);
    job.cuts = workspace_tensor(workspace, DTYPE_I32, job.chunk_blocks, job.max_ranges + 1);
    job.range_starts = workspace_take(workspace, job.cuts.cols * (int64_t)sizeof(int64_t));

    Workspace per_thread = {0};
    take_scatter_buffers(g, &per_thread);
    job.workspaces = take_thread_workspaces(
        blocks->backend, workspace,
        per_thread.used > g->prepare_size.used ? per_thread : g->prepare_size);
    return job;
}

void key_gradients_run(const KeyGradients *gradients, Workspace *workspace) {
    const KeyBlocks *blocks = &gradients->blocks;
    GradientJob job = plan_gradients(gradients, workspace);
    if (workspace->sizing)
        return;
    cpu_fill(blocks->backend, &(FillArgs){.out = gradients->dkeys}, workspace);
    for (; job.end < blocks->count; job.first = job.end) {
        job.end =
            min_i64(job.first + job.chunk_blocks, round_up(job.first + 1, blocks->blocks_per_run));
        split_key_ranges(&job);
        parallel_tasks(blocks->backend, prepare_task, &job, job.end - job.first, job.workspaces);
        parallel_tasks(blocks->backend, scatter_task, &job, job.ranges * job.col_parts,
                       job.workspaces);
    }
}
