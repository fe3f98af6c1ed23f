// Each task takes one block of one head's queries through its keys, with a running softmax.
#include <math.h>

#include "engine/backend/cpu/head_tiles.h"

enum { BLOCK_KEYS = 256 };

typedef struct {
    TileSpace tile;
    Tensor mixed; // F32 [queries, v]
    RunningSoftmax *rows;
} ForwardSpace;

static ForwardSpace take_forward_space(const HeadTiles *tiles, Workspace *workspace) {
    ForwardSpace space = {take_tile_space(tiles, workspace)};
    space.mixed = take_padded(workspace, DTYPE_F32, tiles->block_queries, tiles->value);
    space.rows = workspace_take(workspace, tiles->block_queries * (int64_t)sizeof *space.rows);
    return space;
}

static void add_tile(const HeadTiles *tiles, const ForwardSpace *space, int64_t head,
                     Queries queries, Range keys) {
    const TileSpace *tile = &space->tile;
    const Gemm dots = tile_product(
        SET_A_BT, tensor_cols(tensor_rows(tile->logits, 0, queries.rows.count), 0, keys.count),
        head_part(tiles, tiles->args->queries, head, queries.rows), tile->keys_values,
        tiles->width);
    const Gemm mix =
        tile_product(ADD_A_B, tensor_rows(space->mixed, 0, queries.rows.count), tile->weights,
                     tensor_cols(tile->keys_values, tiles->width, tiles->value), keys.count);
    copy_keys_values(tiles, tile, head, keys);
    gemm_run(&dots, NULL, &tile->gemm);
    for (int64_t row = 0; row < queries.rows.count; row++) {
        const Range seen = mask_row(tiles, tile, queries, keys, row, &tile->weights, 1);
        kernels_of(tiles->backend)
            ->attention->softmax_step(tensor_at(tile->weights, row, seen.first),
                                      tile->weights.dtype, tensor_at(tile->logits, row, seen.first),
                                      seen.count, tiles->args->scale, &space->rows[row]);
    }
    gemm_run(&mix, NULL, &tile->gemm);
}

// Head by head, so that its keys stay in the caches; and within a head, the longest first.
static void forward_task(const void *context, int64_t index, Workspace *own) {
    const HeadTiles *tiles = context;
    const ExpandedAttentionArgs *a = tiles->args;
    const ForwardSpace space = take_forward_space(tiles, own);
    const int64_t blocks = query_blocks_per_sequence(tiles), head = index / blocks % tiles->heads;
    const Queries queries =
        query_block(tiles, index / blocks / tiles->heads, blocks - 1 - index % blocks);

    zero_rows(space.mixed);
    for (int64_t row = 0; row < queries.rows.count; row++)
        space.rows[row] =
            (RunningSoftmax){-INFINITY, 0, tensor_at(space.mixed, row, 0), tiles->value};
    for (int64_t key = first_key_block(tiles, queries); key < range_end(queries.tokens);
         key += tiles->block_keys)
        add_tile(tiles, &space, head, queries, keys_seen(tiles, queries, key));

    const Tensor out = head_part(tiles, a->out, head, queries.rows);
    for (int64_t row = 0; row < queries.rows.count; row++) {
        const float largest = space.rows[row].largest * a->scale, sum = space.rows[row].sum;
        store_rows(tiles, tensor_rows(out, row, 1), tensor_rows(space.mixed, row, 1), 1 / sum);
        *(float *)tensor_at(a->logsumexp, queries.rows.first + row, head) = largest + logf(sum);
        if (tensor_present(a->largest))
            *(float *)tensor_at(a->largest, queries.rows.first + row, head) = largest;
    }
}

static ThreadWorkspaces plan_forward(HeadTiles *tiles, const Backend *backend,
                                     const ExpandedAttentionArgs *a, Workspace *workspace) {
    *tiles = head_tiles_plan(backend, a, BLOCK_KEYS, workspace);
    Workspace one = {0};
    take_forward_space(tiles, &one);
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
