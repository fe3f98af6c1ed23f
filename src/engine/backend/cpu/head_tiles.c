#include "engine/backend/cpu/head_tiles.h"

// Half of each tile on the diagonal is wasted, so a short sequence has smaller ones.
enum { BLOCK_QUERIES = 96, LONG_SEQUENCE = 4096 };

HeadTiles head_tiles_plan(const Backend *backend, const ExpandedAttentionArgs *a,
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

void head_tiles_mark_selected(const HeadTiles *tiles) {
    if (tensor_present(tiles->selected))
        parallel_ranges(tiles->backend, mark_rows, tiles, tiles->selected.rows,
                        tiles->args->selection.cols);
}

static int64_t blocks_per_run(const HeadTiles *tiles) {
    return ceil_div(causal_mask_run_len(&tiles->args->causal_mask), tiles->block_queries);
}

int64_t query_blocks_per_sequence(const HeadTiles *tiles) {
    return causal_mask_runs(&tiles->args->causal_mask) * blocks_per_run(tiles);
}

QueryBlock query_block(const HeadTiles *tiles, int64_t sequence, int64_t number) {
    const CausalMask *causal_mask = &tiles->args->causal_mask;
    const int64_t run = number / blocks_per_run(tiles),
                  place = number % blocks_per_run(tiles) * tiles->block_queries;
    const int64_t row = sequence * causal_mask_queries(causal_mask) +
                        run * causal_mask_run_len(causal_mask) + place;
    const int64_t count = min_i64(tiles->block_queries, causal_mask_run_len(causal_mask) - place);
    return (QueryBlock){{row, count}, {causal_mask_token(causal_mask, row), count}};
}

int64_t first_key_block(const HeadTiles *tiles, QueryBlock queries) {
    const int64_t start = causal_mask_start(&tiles->args->causal_mask, queries.rows.first);
    return start - start % tiles->args->causal_mask.seq_len % tiles->block_keys;
}

Range visible_part_of_block(const HeadTiles *tiles, QueryBlock queries, int64_t first_key) {
    return (Range){first_key, min_i64(tiles->block_keys, range_end(queries.tokens) - first_key)};
}

Tensor head_part(const HeadTiles *tiles, Tensor all, int64_t head, Range rows) {
    const int64_t width = all.cols / tiles->heads;
    return tensor_cols(tensor_rows(all, rows.first, rows.count), head * width, width);
}

TileBuffers take_tile_buffers(const HeadTiles *tiles, Workspace *workspace) {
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

void copy_keys_values(const HeadTiles *tiles, const TileBuffers *buffers, int64_t head,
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

Range mask_row(const HeadTiles *tiles, const TileBuffers *buffers, QueryBlock queries, Range keys,
               int64_t row, const Tensor *weights, int weight_count) {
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

Gemm tile_gemm(TileGemmKind kind, Tensor out, Tensor a, Tensor b, int64_t depth) {
    return (Gemm){
        {rows_of(out), kind == SET_A_BT ? (RowView){0} : rows_of(out), out.rows, out.cols},
        {rows_of(a), kind != ADD_AT_B},
        {rows_of(b), kind == SET_A_BT},
        depth};
}

void zero_rows(Tensor t) {
    for (int64_t row = 0; row < t.rows; row++)
        memset(tensor_at(t, row, 0), 0, (size_t)(t.cols * dtype_size(t.dtype)));
}

void store_rows(const HeadTiles *tiles, Tensor out, Tensor x, float factor) {
    for (int64_t row = 0; row < out.rows; row++)
        kernels_of(tiles->backend)
            ->attention->scale_row(tensor_at(out, row, 0), out.dtype, tensor_at(x, row, 0),
                                   out.cols, factor);
}
