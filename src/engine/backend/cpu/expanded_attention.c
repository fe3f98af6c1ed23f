// Each task takes one block of one head's queries through its keys, with a running softmax.
#include <math.h>

#include "engine/backend/cpu/head_tiles.h"

enum { FORWARD_BLOCK_KEYS = 256 };

typedef struct {
    TileBuffers tile;
    Tensor output; // F32 [queries, v]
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
    const Gemm dots = tile_gemm(
        SET_A_BT, tensor_cols(tensor_rows(tile->logits, 0, queries.rows.count), 0, keys.count),
        head_part(tiles, tiles->args->queries, head, queries.rows), tile->keys_values,
        tiles->width);
    const Gemm apply =
        tile_gemm(ADD_A_B, tensor_rows(buffers->output, 0, queries.rows.count), tile->weights,
                  tensor_cols(tile->keys_values, tiles->width, tiles->value), keys.count);
    copy_keys_values(tiles, tile, head, keys);
    gemm_run(&dots, NULL, &tile->gemm);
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

// Head by head, so that its keys stay in the caches; and within a head, the longest first.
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

static ThreadWorkspaces plan_forward(HeadTiles *tiles, const Backend *backend,
                                     const ExpandedAttentionArgs *a, Workspace *workspace) {
    *tiles = head_tiles_plan(backend, a, FORWARD_BLOCK_KEYS, workspace);
    Workspace one = {0};
    take_forward_buffers(tiles, &one);
    return take_thread_workspaces(backend, workspace, one);
}

void cpu_expanded_attention_size(const Backend *backend, const ExpandedAttentionArgs *a,
                                 Workspace *workspace) {
    plan_forward(&(HeadTiles){0}, backend, a, workspace);
}

void cpu_expanded_attention(const Backend *backend, const ExpandedAttentionArgs *a,
                            Workspace *workspace) {
    HeadTiles tiles;
    const ThreadWorkspaces workspaces = plan_forward(&tiles, backend, a, workspace);
    head_tiles_mark_selected(&tiles);
    parallel_tasks(backend, forward_task, &tiles,
                   causal_mask_sequences(&a->causal_mask) * tiles.heads *
                       query_blocks_per_sequence(&tiles),
                   workspaces);
}
