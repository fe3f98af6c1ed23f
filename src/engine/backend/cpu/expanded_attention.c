// Expanded attention in the manner of FlashAttention. A tile is a block of one head's queries
// against a block of its keys, and the full matrix of logits is never stored.
#include <math.h>

#include "engine/backend/cpu/gemm.h"

enum { FORWARD_BLOCK_KEYS = 256, BACKWARD_BLOCK_KEYS = 192 };

typedef struct {
    const Backend *backend;
    const ExpandedAttentionArgs *args;
    int64_t heads, width, nope, value; // the last three are qk_dim, its non-RoPE part and v_dim
    int64_t block_queries, block_keys;
    Tensor selected; // I16 [T, seq_len / 16]: a bitmap of selected keys; absent if dense
} HeadTiles;

// A block of queries within one run of tokens (see CausalMask). A run's last block may be shorter.
typedef struct {
    Range rows, tokens;
} QueryBlock;

// The buffers of one tile. Each row of `keys_values` holds a full key and then its value.
typedef struct {
    GemmBuffers gemm;
    Tensor keys_values, logits, weights;
} TileBuffers;

// The three forms of tile GEMM: out = A * B^T, out += A * B and out += A^T * B.
typedef enum { SET_A_BT, ADD_A_B, ADD_AT_B } TileGemmKind;

// Half of each tile on the diagonal is masked, so short sequences use smaller tiles.
enum { BLOCK_QUERIES = 96, LONG_SEQUENCE = 4096 };

static HeadTiles head_tiles_plan(const Backend *backend, const ExpandedAttentionArgs *a,
                                 int64_t block_keys, Workspace *workspace) {
    const int64_t heads = a->logsumexp.cols, width = a->queries.cols / heads;
    HeadTiles tiles = {
        .backend = backend,
        .args = a,
        .heads = heads,
        .width = width,
        .nope = width - a->shared_keys.cols,
        .value = a->out.cols / heads,
        .block_queries =
            min_i64(a->causal_mask.seq_len < LONG_SEQUENCE ? BLOCK_QUERIES : 2 * BLOCK_QUERIES,
                    causal_mask_run_len(&a->causal_mask)),
        .block_keys = min_i64(block_keys, a->causal_mask.seq_len),
    };
    if (tensor_present(a->selection))
        tiles.selected = workspace_tensor(workspace, DTYPE_I16, a->out.rows,
                                          ceil_div(a->causal_mask.seq_len, 16));
    return tiles;
}

static void mark_rows(const void *context, int64_t first, int64_t end) {
    const HeadTiles *tiles = context;
    const Tensor selection = tiles->args->selection;
    for (int64_t t = first; t < end; t++) {
        const int32_t *keys = tensor_at(selection, t, 0);
        const int64_t origin =
            t / causal_mask_queries(&tiles->args->causal_mask) * tiles->args->causal_mask.seq_len;
        uint16_t *bits = tensor_at(tiles->selected, t, 0);
        memset(bits, 0, (size_t)tiles->selected.cols * sizeof *bits);
        for (int64_t i = 0; i < selection.cols && keys[i] >= 0; i++)
            bits[(keys[i] - origin) >> 4] |= (uint16_t)(1 << ((keys[i] - origin) & 15));
    }
}

static void head_tiles_mark_selected(const HeadTiles *tiles) {
    if (tensor_present(tiles->selected))
        parallel_ranges(tiles->backend, mark_rows, tiles, tiles->selected.rows,
                        tiles->args->selection.cols);
}

static int64_t blocks_per_run(const HeadTiles *tiles) {
    return ceil_div(causal_mask_run_len(&tiles->args->causal_mask), tiles->block_queries);
}

static int64_t query_blocks_per_sequence(const HeadTiles *tiles) {
    return causal_mask_runs(&tiles->args->causal_mask) * blocks_per_run(tiles);
}

static QueryBlock query_block(const HeadTiles *tiles, int64_t sequence, int64_t number) {
    const CausalMask *causal_mask = &tiles->args->causal_mask;
    const int64_t run = number / blocks_per_run(tiles),
                  place = number % blocks_per_run(tiles) * tiles->block_queries;
    const int64_t row = sequence * causal_mask_queries(causal_mask) +
                        run * causal_mask_run_len(causal_mask) + place;
    const int64_t count = min_i64(tiles->block_queries, causal_mask_run_len(causal_mask) - place);
    return (QueryBlock){{row, count}, {causal_mask_token(causal_mask, row), count}};
}

// The first key of the first key block that these queries attend to. Key blocks are aligned to the
// start of the sequence.
static int64_t first_key_block(const HeadTiles *tiles, QueryBlock queries) {
    const int64_t start = causal_mask_start(&tiles->args->causal_mask, queries.rows.first);
    return start - start % tiles->args->causal_mask.seq_len % tiles->block_keys;
}

// The part of the key block at `first_key` that is visible to any of the queries.
static Range visible_part_of_block(const HeadTiles *tiles, QueryBlock queries, int64_t first_key) {
    return (Range){first_key, min_i64(tiles->block_keys, range_end(queries.tokens) - first_key)};
}

// One head's part of a [T, H * w] tensor.
static Tensor head_part(const HeadTiles *tiles, Tensor all, int64_t head, Range rows) {
    const int64_t width = all.cols / tiles->heads;
    return tensor_cols(tensor_rows(all, rows.first, rows.count), head * width, width);
}

static TileBuffers take_tile_buffers(const HeadTiles *tiles, Workspace *workspace) {
    const Dtype dtype = tiles->args->out.dtype;
    const int64_t side = max_i64(max_i64(tiles->block_queries, tiles->block_keys),
                                 max_i64(tiles->width, tiles->value));
    TileBuffers buffers;
    buffers.gemm = gemm_take_buffers(tiles->backend, gemm_kernels(tiles->backend, dtype, dtype),
                                     (GemmBounds){side, side, side, DTYPE_F32}, workspace);
    buffers.keys_values =
        take_padded(workspace, dtype, tiles->block_keys, tiles->width + tiles->value);
    buffers.logits = take_padded(workspace, DTYPE_F32, tiles->block_queries, tiles->block_keys);
    buffers.weights = take_padded(workspace, dtype, tiles->block_queries, tiles->block_keys);
    return buffers;
}

static void copy_keys_values(const HeadTiles *tiles, const TileBuffers *buffers, int64_t head,
                             Range keys) {
    const Tensor per_head = head_part(tiles, tiles->args->keys_values, head, keys),
                 shared = tiles->args->shared_keys, to = buffers->keys_values;
    const size_t size = (size_t)dtype_size(to.dtype);
    for (int64_t i = 0; i < keys.count; i++) {
        memcpy(tensor_at(to, i, 0), tensor_at(per_head, i, 0), (size_t)tiles->nope * size);
        memcpy(tensor_at(to, i, tiles->nope), tensor_at(shared, keys.first + i, 0),
               (size_t)shared.cols * size);
        memcpy(tensor_at(to, i, tiles->width), tensor_at(per_head, i, tiles->nope),
               (size_t)tiles->value * size);
    }
}

// Masks the unselected keys in one row of the logits, and returns the row's causally visible
// columns. The row's other columns are zeroed in each tensor of `weights`.
static Range mask_row(const HeadTiles *tiles, const TileBuffers *buffers, QueryBlock queries,
                      Range keys, int64_t row, const Tensor *weights, int weight_count) {
    const int64_t token = queries.tokens.first + row, query = queries.rows.first + row;
    const int64_t end = max_i64(0, min_i64(token + 1 - keys.first, keys.count));
    const int64_t first =
        min_i64(max_i64(0, causal_mask_start(&tiles->args->causal_mask, query) - keys.first), end);
    if (tensor_present(tiles->selected))
        kernels_of(tiles->backend)
            ->attention->mask_logits(tensor_at(buffers->logits, row, 0),
                                     tensor_at(tiles->selected, query,
                                               keys.first % tiles->args->causal_mask.seq_len / 16),
                                     end);
    for (int i = 0; end - first < keys.count && i < weight_count; i++)
        memset(tensor_at(weights[i], row, 0), 0,
               (size_t)(keys.count * dtype_size(weights[i].dtype)));
    return (Range){first, end - first};
}

// The shape of `out` sets the GEMM's M and N.
static Gemm tile_gemm(TileGemmKind kind, Tensor out, Tensor a, Tensor b, int64_t depth) {
    return (Gemm){
        {rows_of(out), kind == SET_A_BT ? (RowView){0} : rows_of(out), out.rows, out.cols},
        {rows_of(a), kind != ADD_AT_B},
        {rows_of(b), kind == SET_A_BT},
        depth};
}

static Tensor corner(Tensor t, int64_t rows, int64_t first_col, int64_t cols) {
    return tensor_cols(tensor_rows(t, 0, rows), first_col, cols);
}

static void zero_rows(Tensor t) {
    for (int64_t row = 0; row < t.rows; row++)
        memset(tensor_at(t, row, 0), 0, (size_t)(t.cols * dtype_size(t.dtype)));
}

// out = factor * x, where x is F32.
static void store_rows(const HeadTiles *tiles, Tensor out, Tensor x, float factor) {
    for (int64_t row = 0; row < out.rows; row++)
        kernels_of(tiles->backend)
            ->attention->scale_row(tensor_at(out, row, 0), out.dtype, tensor_at(x, row, 0),
                                   out.cols, factor);
}

// ---- Forward: each task runs an online softmax for one query block of one head

typedef struct {
    TileBuffers tile;
    Tensor output; // F32 [queries, v], not yet normalized
    OnlineSoftmax *rows;
} ExpandedForwardBuffers;

static ExpandedForwardBuffers take_forward_buffers(const HeadTiles *tiles, Workspace *workspace) {
    ExpandedForwardBuffers buffers = {take_tile_buffers(tiles, workspace)};
    buffers.output = take_padded(workspace, DTYPE_F32, tiles->block_queries, tiles->value);
    buffers.rows = workspace_take(workspace, tiles->block_queries * (int64_t)sizeof *buffers.rows);
    return buffers;
}

static void forward_tile(const HeadTiles *tiles, const ExpandedForwardBuffers *buffers,
                         int64_t head, QueryBlock queries, Range keys) {
    const TileBuffers *tile = &buffers->tile;
    const Gemm qk = tile_gemm(SET_A_BT, corner(tile->logits, queries.rows.count, 0, keys.count),
                              head_part(tiles, tiles->args->queries, head, queries.rows),
                              tile->keys_values, tiles->width);
    const Gemm apply =
        tile_gemm(ADD_A_B, tensor_rows(buffers->output, 0, queries.rows.count), tile->weights,
                  tensor_cols(tile->keys_values, tiles->width, tiles->value), keys.count);
    copy_keys_values(tiles, tile, head, keys);
    gemm_run(&qk, NULL, &tile->gemm);
    for (int64_t row = 0; row < queries.rows.count; row++) {
        const Range visible = mask_row(tiles, tile, queries, keys, row, &tile->weights, 1);
        kernels_of(tiles->backend)
            ->attention->online_softmax(tensor_at(tile->weights, row, visible.first),
                                        tile->weights.dtype,
                                        tensor_at(tile->logits, row, visible.first), visible.count,
                                        tiles->args->scale, &buffers->rows[row]);
    }
    gemm_run(&apply, NULL, &tile->gemm);
}

// Tasks go head by head, so that a head's keys stay in cache, and take the longest blocks first.
static void forward_task(const void *context, int64_t index, Workspace *scratch) {
    const HeadTiles *tiles = context;
    const ExpandedAttentionArgs *a = tiles->args;
    const ExpandedForwardBuffers buffers = take_forward_buffers(tiles, scratch);
    const int64_t blocks = query_blocks_per_sequence(tiles), head = index / blocks % tiles->heads;
    const QueryBlock queries =
        query_block(tiles, index / blocks / tiles->heads, blocks - 1 - index % blocks);

    zero_rows(buffers.output);
    for (int64_t row = 0; row < queries.rows.count; row++)
        buffers.rows[row] =
            (OnlineSoftmax){-INFINITY, 0, tensor_at(buffers.output, row, 0), tiles->value};
    for (int64_t key = first_key_block(tiles, queries); key < range_end(queries.tokens);
         key += tiles->block_keys)
        forward_tile(tiles, &buffers, head, queries, visible_part_of_block(tiles, queries, key));

    const Tensor out = head_part(tiles, a->out, head, queries.rows);
    for (int64_t row = 0; row < queries.rows.count; row++) {
        const float largest = buffers.rows[row].largest * a->scale, sum = buffers.rows[row].sum;
        store_rows(tiles, tensor_rows(out, row, 1), tensor_rows(buffers.output, row, 1), 1 / sum);
        *(float *)tensor_at(a->logsumexp, queries.rows.first + row, head) = largest + logf(sum);
        if (tensor_present(a->largest))
            *(float *)tensor_at(a->largest, queries.rows.first + row, head) = largest;
    }
}

void cpu_expanded_attention(const Backend *backend, const ExpandedAttentionArgs *a,
                            Workspace *workspace) {
    const HeadTiles tiles = head_tiles_plan(backend, a, FORWARD_BLOCK_KEYS, workspace);
    Workspace per_thread = {0};
    take_forward_buffers(&tiles, &per_thread);
    const ThreadWorkspaces workspaces = take_thread_workspaces(backend, workspace, per_thread);
    if (workspace->sizing)
        return;
    head_tiles_mark_selected(&tiles);
    parallel_tasks(backend, forward_task, &tiles,
                   causal_mask_sequences(&a->causal_mask) * tiles.heads *
                       query_blocks_per_sequence(&tiles),
                   workspaces);
}

// ---- Backward
//
// Each tile contributes to the gradients of both its queries and its keys. A task that handles a
// whole head computes both in one pass, with five GEMMs per tile. If there are too few heads for
// the threads, each task takes one key block or one query block instead, and the two passes cost
// seven GEMMs per tile. The sums are the same either way.

typedef struct {
    const ExpandedBackwardArgs *args;
    HeadTiles tiles;
    bool whole_heads;
    Tensor deltas;       // F32 [T, H]: dout . out, the D term of FlashAttention
    Tensor shared_parts; // F32 [S, H * p]: each head's gradient of the shared keys
} ExpandedBackwardJob;

typedef struct {
    TileBuffers tile; // tile.weights holds the probabilities
    Tensor dprobabilities, dlogits;
    Tensor dqueries, dkeys_values; // F32 accumulators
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

// Adds the tile's gradients to `dqueries` if that is present, and to dkeys_values if `to_keys`.
static void backward_tile(const ExpandedBackwardJob *job, const ExpandedBackwardBuffers *buffers,
                          int64_t head, QueryBlock queries, Range keys, Tensor dqueries,
                          bool to_keys) {
    const HeadTiles *t = &job->tiles;
    const TileBuffers *tile = &buffers->tile;
    const Tensor q = head_part(t, t->args->queries, head, queries.rows),
                 dout = head_part(t, job->args->dout, head, queries.rows);
    const Tensor weights[] = {buffers->dlogits, tile->weights};
    const Gemm qk = tile_gemm(SET_A_BT, corner(tile->logits, q.rows, 0, keys.count), q,
                              tile->keys_values, t->width);
    const Gemm value_dots =
        tile_gemm(SET_A_BT, corner(buffers->dprobabilities, q.rows, 0, keys.count), dout,
                  tensor_cols(tile->keys_values, t->width, t->value), t->value);
    gemm_run(&qk, &value_dots, &tile->gemm);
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

// Computes one key block's gradients. Also adds to the whole sequence's `dqueries`, if present.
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
    } else { // longest query blocks first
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

void cpu_expanded_backward(const Backend *backend, const ExpandedBackwardArgs *a,
                           Workspace *workspace) {
    const ExpandedAttentionArgs *f = &a->forward;
    ExpandedBackwardJob job = {a, head_tiles_plan(backend, f, BACKWARD_BLOCK_KEYS, workspace)};
    const int64_t tokens = f->out.rows, heads = job.tiles.heads,
                  all_heads = causal_mask_sequences(&f->causal_mask) * heads;
    job.whole_heads = 5 * round_up(all_heads, backend->threads) <= 7 * all_heads;
    job.deltas = workspace_tensor(workspace, DTYPE_F32, tokens, heads);
    job.shared_parts =
        workspace_tensor(workspace, DTYPE_F32, f->shared_keys.rows, heads * f->shared_keys.cols);
    Workspace per_thread = {0};
    take_backward_buffers(&job, &per_thread);
    const ThreadWorkspaces workspaces = take_thread_workspaces(backend, workspace, per_thread);
    if (workspace->sizing)
        return;
    const int64_t rows = tensor_elements(job.deltas);
    head_tiles_mark_selected(&job.tiles);
    parallel_ranges(backend, find_deltas, &job, rows, job.tiles.value);
    parallel_tasks(backend, backward_task, &job, all_heads * tasks_per_head(&job), workspaces);
    parallel_ranges(backend, add_shared_parts, &job, job.shared_parts.rows, job.shared_parts.cols);
}
