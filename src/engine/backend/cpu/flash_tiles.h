// What the forward and backward passes of flash attention share. A tile is a block of queries
// against a block of one KV head's keys. Its rows are the queries of all the heads in that KV
// head's group, token by token, so the group shares each packed block of keys, and a GEMM over the
// rows sums over the group.
#pragma once

#include "engine/backend/cpu/gemm.h"

typedef struct {
    const Backend *backend;
    const FlashAttentionArgs *args;
    int64_t heads, group, width; // `width` is that of a query
    int64_t block_tokens, block_rows, block_keys;
    int32_t *row_index; // for each row of a tile, how many heads after the first row it is stored
    Tensor selected;    // I16 [T, seq_len / 16]: a bitmap of selected keys; absent if dense
} FlashTiles;

// A block of queries within one run of tokens (see CausalMask). A run's last block may be shorter.
typedef struct {
    Range rows, tokens;
    int64_t kv_head;
} QueryBlock;

typedef struct {
    GemmBuffers gemm;
    Tensor joined_keys; // each key followed by its shared key; absent without shared keys
    Tensor logits, weights;
} TileBuffers;

// One KV head's full keys and values, for a range of tokens.
typedef struct {
    Range tokens;
    Tensor keys, values;
} KeyBlock;

FlashTiles flash_tiles_plan(const Backend *backend, const FlashAttentionArgs *a, int64_t block_keys,
                            Workspace *workspace);

// Fills the tables in the workspace, so it must not run in a size query.
void flash_tiles_prepare(const FlashTiles *tiles);

TileBuffers take_tile_buffers(const FlashTiles *tiles, Workspace *workspace);

int64_t query_blocks_per_sequence(const FlashTiles *tiles);
QueryBlock query_block(const FlashTiles *tiles, int64_t sequence, int64_t kv_head, int64_t number);

// The first key of the first key block that these queries attend to. Key blocks are aligned to the
// start of the sequence.
int64_t first_key_block(const FlashTiles *tiles, QueryBlock queries);

// The part of the key block at `first_key` that the tile of these queries covers.
Range tile_keys(const FlashTiles *tiles, QueryBlock queries, int64_t first_key);

KeyBlock load_key_block(const FlashTiles *tiles, const TileBuffers *buffers, int64_t kv_head,
                        Range tokens);

// The keys of a tile that the block's i-th token attends to, counted from the tile's first key.
Range visible_columns(const FlashTiles *tiles, QueryBlock queries, int64_t i, Range keys);

// Masks the unselected keys in a row of the tile's logits, which belongs to the query `query`.
void mask_unselected(const FlashTiles *tiles, float *logits, int64_t query, Range keys,
                     Range visible);

// A tile's rows of a contiguous tensor [T, H * w].
static inline RowView tile_rows(const FlashTiles *tiles, Tensor all, QueryBlock queries) {
    const int64_t width = all.cols / tiles->heads;
    return (RowView){tensor_at(all, queries.rows.first, queries.kv_head * tiles->group * width),
                     all.dtype, width * dtype_size(all.dtype), tiles->row_index};
}

// Zeroes the columns of one row that are before `visible`, or between its end and `cols`.
static inline void zero_hidden(Tensor weights, int64_t row, Range visible, int64_t cols) {
    if (visible.count < cols)
        memset(tensor_at(weights, row, 0), 0, (size_t)(cols * dtype_size(weights.dtype)));
}

static inline void zero_rows(Tensor t) {
    for (int64_t row = 0; row < t.rows; row++)
        memset(tensor_at(t, row, 0), 0, (size_t)(t.cols * dtype_size(t.dtype)));
}

// The three forms of tile GEMM: out = A * B^T, out += A * B and out += A^T * B.
typedef enum { SET_A_BT, ADD_A_B, ADD_AT_B } TileGemmKind;

// The shape of `out` sets the GEMM's M and N.
static inline Gemm tile_gemm(TileGemmKind kind, Tensor out, RowView a, RowView b, int64_t depth) {
    return (Gemm){
        {rows_of(out), kind == SET_A_BT ? (RowView){0} : rows_of(out), out.rows, out.cols},
        {a, kind != ADD_AT_B},
        {b, kind == SET_A_BT},
        depth};
}

static inline Tensor corner(Tensor t, int64_t rows, int64_t cols) {
    return tensor_cols(tensor_rows(t, 0, rows), 0, cols);
}
