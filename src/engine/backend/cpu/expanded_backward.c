// Every tile adds to the gradients of its queries and of its keys. A task that has a whole head
// does both at once, in five products. If there are too few heads for the threads, tasks take one
// block of keys or of queries, and each tile is visited twice, in seven. The sums are the same
// either way.
#include "engine/backend/cpu/head_tiles.h"

enum { BACKWARD_BLOCK_KEYS = 192 };

typedef struct {
    const ExpandedBackwardArgs *args;
    HeadTiles tiles;
    bool whole_heads;
    Tensor deltas;       // F32 [T, H]: dout . out
    Tensor shared_parts; // F32 [S, H * p]: each head's gradient of the shared keys
    ThreadWorkspaces workspaces;
} ExpandedBackwardJob;

typedef struct {
    TileBuffers tile; // its weights are the probabilities
    Tensor dprobabilities, dlogits;
    Tensor dqueries, dkeys_values; // F32 sums
} ExpandedBackwardBuffers;

static ExpandedBackwardBuffers take_backward_buffers(const ExpandedBackwardJob *job,
                                                     Workspace *workspace) {
    const HeadTiles *t = &job->tiles;
    ExpandedBackwardBuffers buffers = {take_tile_buffers(t, workspace)};
    buffers.dprobabilities = take_padded(workspace, DTYPE_F32, t->block_queries, t->block_keys);
    buffers.dlogits = take_padded(workspace, t->args->out.dtype, t->block_queries, t->block_keys);
    buffers.dqueries = take_padded(
        workspace, DTYPE_F32,
        job->whole_heads ? causal_mask_queries(&t->args->causal_mask) : t->block_queries, t->width);
    buffers.dkeys_values = take_padded(workspace, DTYPE_F32, t->block_keys, t->width + t->value);
    return buffers;
}

static Tensor corner(Tensor t, int64_t rows, int64_t first_col, int64_t cols) {
    return tensor_cols(tensor_rows(t, 0, rows), first_col, cols);
}

// Adds to `dqueries` if that is present, and to the space's dkeys_values if `to_keys`.
static void backward_tile(const ExpandedBackwardJob *job, const ExpandedBackwardBuffers *buffers,
                          int64_t head, QueryBlock queries, Range keys, Tensor dqueries,
                          bool to_keys) {
    const HeadTiles *t = &job->tiles;
    const TileBuffers *tile = &buffers->tile;
    const Tensor q = head_part(t, t->args->queries, head, queries.rows),
                 dout = head_part(t, job->args->dout, head, queries.rows);
    const Tensor weights[] = {buffers->dlogits, tile->weights};
    const Gemm dots = tile_gemm(SET_A_BT, corner(tile->logits, q.rows, 0, keys.count), q,
                                tile->keys_values, t->width);
    const Gemm value_dots =
        tile_gemm(SET_A_BT, corner(buffers->dprobabilities, q.rows, 0, keys.count), dout,
                  tensor_cols(tile->keys_values, t->width, t->value), t->value);
    gemm_run(&dots, &value_dots, &tile->gemm);
    gemm_run(&value_dots, NULL, &tile->gemm);
    for (int64_t row = 0; row < q.rows; row++) {
        const Range visible = mask_row(t, tile, queries, keys, row, weights, 2);
        kernels_of(t->backend)
            ->attention->online_softmax_backward(
                tensor_at(buffers->dlogits, row, visible.first),
                tensor_at(tile->weights, row, visible.first), q.dtype,
                tensor_at(tile->logits, row, visible.first),
                tensor_at(buffers->dprobabilities, row, visible.first), visible.count,
                t->args->scale,
                *(float *)tensor_at(t->args->logsumexp, queries.rows.first + row, head),
                *(float *)tensor_at(job->deltas, queries.rows.first + row, head));
    }
    const Gemm sums[] = {
        tile_gemm(ADD_AT_B, corner(buffers->dkeys_values, keys.count, 0, t->width),
                  buffers->dlogits, q, q.rows),
        tile_gemm(ADD_AT_B, corner(buffers->dkeys_values, keys.count, t->width, t->value),
                  tile->weights, dout, q.rows),
        tile_gemm(ADD_A_B, dqueries, buffers->dlogits, tile->keys_values, keys.count)};
    for (int i = to_keys ? 0 : 2; i < (tensor_present(dqueries) ? 3 : 2); i++)
        gemm_run(&sums[i], NULL, &tile->gemm);
}

// `dqueries` is optional, and has a row for each query of the sequence.
static void finish_key_block(const ExpandedBackwardJob *job, const ExpandedBackwardBuffers *buffers,
                             int64_t head, int64_t first_key, Tensor dqueries) {
    const HeadTiles *t = &job->tiles;
    const CausalMask *causal_mask = &t->args->causal_mask;
    const int64_t sequence = first_key / causal_mask->seq_len;
    const Range keys = {first_key,
                        min_i64(t->block_keys, (sequence + 1) * causal_mask->seq_len - first_key)};
    copy_keys_values(t, &buffers->tile, head, keys);
    zero_rows(buffers->dkeys_values);
    for (int64_t number = 0; number < query_blocks_per_sequence(t); number++) {
        const QueryBlock queries = query_block(t, sequence, number);
        if (first_key_block(t, queries) > first_key)
            break;
        if (range_end(queries.tokens) > first_key)
            backward_tile(job, buffers, head, queries, visible_part_of_block(t, queries, first_key),
                          tensor_rows(dqueries,
                                      queries.rows.first % causal_mask_queries(causal_mask),
                                      queries.rows.count),
                          true);
    }
    const Tensor out = head_part(t, job->args->dkeys_values, head, keys),
                 sums = buffers->dkeys_values;
    store_rows(t, tensor_cols(out, 0, t->nope), sums, 1);
    store_rows(t, head_part(t, job->shared_parts, head, keys), tensor_advance(sums, t->nope), 1);
    store_rows(t, tensor_cols(out, t->nope, t->value), tensor_advance(sums, t->width), 1);
}

static void finish_query_block(const ExpandedBackwardJob *job,
                               const ExpandedBackwardBuffers *buffers, int64_t head,
                               QueryBlock queries) {
    const HeadTiles *t = &job->tiles;
    const Tensor sums = tensor_rows(buffers->dqueries, 0, queries.rows.count);
    zero_rows(sums);
    for (int64_t key = first_key_block(t, queries); key < range_end(queries.tokens);
         key += t->block_keys) {
        const Range keys = visible_part_of_block(t, queries, key);
        copy_keys_values(t, &buffers->tile, head, keys);
        backward_tile(job, buffers, head, queries, keys, sums, false);
    }
    store_rows(t, head_part(t, job->args->dqueries, head, queries.rows), sums, 1);
}

static int64_t tasks_per_head(const ExpandedBackwardJob *job) {
    const HeadTiles *t = &job->tiles;
    return job->whole_heads ? 1
                            : ceil_div(t->args->causal_mask.seq_len, t->block_keys) +
                                  query_blocks_per_sequence(t);
}

static void backward_task(const void *context, int64_t index, Workspace *scratch) {
    const ExpandedBackwardJob *job = context;
    const HeadTiles *t = &job->tiles;
    const ExpandedBackwardBuffers buffers = take_backward_buffers(job, scratch);
    const CausalMask *causal_mask = &t->args->causal_mask;
    const int64_t all_heads = causal_mask_sequences(causal_mask) * t->heads,
                  part = index / all_heads;
    const int64_t sequence = index % all_heads / t->heads, head = index % t->heads;
    const Range keys = {sequence * causal_mask->seq_len, causal_mask->seq_len},
                rows = {sequence * causal_mask_queries(causal_mask),
                        causal_mask_queries(causal_mask)};
    if (job->whole_heads) {
        zero_rows(buffers.dqueries);
        for (int64_t key = keys.first; key < range_end(keys); key += t->block_keys)
            finish_key_block(job, &buffers, head, key, buffers.dqueries);
        store_rows(t, head_part(t, job->args->dqueries, head, rows), buffers.dqueries, 1);
    } else if (part * t->block_keys < keys.count) {
        finish_key_block(job, &buffers, head, keys.first + part * t->block_keys, (Tensor){0});
    } else { // the longest first
        finish_query_block(job, &buffers, head,
                           query_block(t, sequence, tasks_per_head(job) - 1 - part));
    }
}

static void find_deltas(const void *context, int64_t first, int64_t end) {
    const ExpandedBackwardJob *job = context;
    const Tensor out = tensor_reshape(job->tiles.args->out, job->tiles.value),
                 dout = tensor_reshape(job->args->dout, job->tiles.value);
    for (int64_t row = first; row < end; row++)
        ((float *)job->deltas.data)[row] =
            kernels_of(job->tiles.backend)
                ->attention->dot(tensor_at(out, row, 0), tensor_at(dout, row, 0), out.dtype,
                                 out.cols);
}

static void add_shared_parts(const void *context, int64_t first, int64_t end) {
    const ExpandedBackwardJob *job = context;
    const int64_t width = job->args->dshared_keys.cols;
    for (int64_t token = first; token < end; token++) {
        float *restrict sum = tensor_at(job->args->dshared_keys, token, 0);
        const float *restrict part = tensor_at(job->shared_parts, token, 0);
        memset(sum, 0, (size_t)width * sizeof *sum);
        for (int64_t head = 0; head < job->tiles.heads; head++, part += width) {
            for (int64_t i = 0; i < width; i++)
                sum[i] += part[i];
        }
    }
}

static ExpandedBackwardJob plan_backward(const Backend *backend, const ExpandedBackwardArgs *a,
                                         Workspace *workspace) {
    const ExpandedAttentionArgs *f = &a->forward;
    ExpandedBackwardJob job = {a, head_tiles_plan(backend, f, BACKWARD_BLOCK_KEYS, workspace)};
    const int64_t tokens = f->out.rows, heads = job.tiles.heads,
                  all_heads = causal_mask_sequences(&f->causal_mask) * heads;
    job.whole_heads = 5 * round_up(all_heads, backend->threads) <= 7 * all_heads;
    job.deltas = workspace_tensor(workspace, DTYPE_F32, tokens, heads);
    job.shared_parts =
        workspace_tensor(workspace, DTYPE_F32, f->shared_keys.rows, heads * f->shared_keys.cols);
    Workspace one = {0};
    take_backward_buffers(&job, &one);
    job.workspaces = take_thread_workspaces(backend, workspace, one);
    return job;
}

void cpu_expanded_backward_size(const Backend *backend, const ExpandedBackwardArgs *a,
                                Workspace *workspace) {
    plan_backward(backend, a, workspace);
}

void cpu_expanded_backward(const Backend *backend, const ExpandedBackwardArgs *a,
                           Workspace *workspace) {
    const ExpandedBackwardJob job = plan_backward(backend, a, workspace);
    const int64_t rows = tensor_elements(job.deltas);
    head_tiles_mark_selected(&job.tiles);
    parallel_ranges(backend, find_deltas, &job, rows, job.tiles.value);
    parallel_tasks(backend, backward_task, &job,
                   causal_mask_sequences(&a->forward.causal_mask) * job.tiles.heads *
                       tasks_per_head(&job),
                   job.workspaces);
    parallel_ranges(backend, add_shared_parts, &job, job.shared_parts.rows, job.shared_parts.cols);
}
