// Expanded attention in tiles: some of one head's queries against some of its keys.
#pragma once

#include "engine/backend/cpu/gemm.h"
#include "engine/backend/cpu/internal.h"

typedef struct {
    const Backend *backend;
    const ExpandedAttentionArgs *args;
    int64_t heads, width, nope, value; // of a query, its part that is the head's own, and a value
    int64_t block_queries, block_keys;
    Tensor selected; // I16 [T, seq_len / 16]: a bit for each key; absent if attention is dense
} HeadTiles;

HeadTiles head_tiles_plan(const Backend *backend, const ExpandedAttentionArgs *a,
                          int64_t block_keys, Workspace *workspace);
void head_tiles_mark_selected(const HeadTiles *tiles);

// A block of queries. Blocks are counted from the start of their run, whose end may cut one short.
typedef struct {
    Range rows, tokens;
} QueryBlock;

int64_t query_blocks_per_sequence(const HeadTiles *tiles);
QueryBlock query_block(const HeadTiles *tiles, int64_t sequence, int64_t number);

// The first token of the first block of keys that these queries see. Those blocks are counted from
// the start of their sequence.
int64_t first_key_block(const HeadTiles *tiles, QueryBlock queries);

// The start of a block of keys, up to the last that the queries see.
Range visible_part_of_block(const HeadTiles *tiles, QueryBlock queries, int64_t first_key);

// One head's part of a [T, H * w] tensor.
Tensor head_part(const HeadTiles *tiles, Tensor all, int64_t head, Range rows);

// What every tile needs. `keys_values` holds a block's whole keys, and then its values.
typedef struct {
    GemmBuffers gemm;
    Tensor keys_values, logits, weights;
} TileBuffers;

TileBuffers take_tile_buffers(const HeadTiles *tiles, Workspace *workspace);
void copy_keys_values(const HeadTiles *tiles, const TileBuffers *buffers, int64_t head, Range keys);

// Masks a token's row of the logits. Returns the columns that it may see, and zeroes the rest of
// that row in each of the `weights`.
Range mask_row(const HeadTiles *tiles, const TileBuffers *buffers, QueryBlock queries, Range keys,
               int64_t row, const Tensor *weights, int weight_count);

typedef enum { SET_A_BT, ADD_A_B, ADD_AT_B } TileGemmKind;

// In as many rows and columns as `out` has.
Gemm tile_gemm(TileGemmKind kind, Tensor out, Tensor a, Tensor b, int64_t depth);

void zero_rows(Tensor t);

// out = factor * x, which is F32.
void store_rows(const HeadTiles *tiles, Tensor out, Tensor x, float factor);
