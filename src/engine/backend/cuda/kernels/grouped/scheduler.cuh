// The tile scheduler of the grouped GEMMs: maps a tile number to an expert and an output tile.
#pragma once

#include "engine/backend/cuda/kernels/elements.cuh"

struct ExpertGroup {
    int number; // past the last group, this is the group count and `rows` is 0
    int first_row, rows;
    int first_row_tile;
};

// Returns the group (one expert's rows) that the number `row_tile` belongs to. A group has the
// numbers from its first_row_tile() up to the next group's, and the last of them may be unused. The
// whole warp calls this. `offsets` may be a slice of a longer list.
template <int HEIGHT>
__device__ __forceinline__ ExpertGroup group_of_row_tile(const Tensor &offsets, int row_tile) {
    const int32_t *at = row_of<int32_t>(offsets, 0);
    const int groups = (int)offsets.cols - 1;
    const auto start = [&](int e) {
        return (int)first_row_tile((unsigned)(at[e] - at[0]), e, HEIGHT);
    };
    int passed = 0;
#pragma unroll 4
    for (int e = 1 + lane_index(); e <= groups; e += WARP)
        passed += start(e) <= row_tile;
    const int e = __reduce_add_sync(ALL_LANES, passed);
    return {e, at[e], at[min(e + 1, groups)] - at[e], start(e)};
}

constexpr int GATE_ROWS = GROUPED_TILE_COLS / 2;

// The part of one operand that an output tile reads.
struct OperandPanel {
    const Tensor *values;
    const int32_t *index; // optional gather index
    int first_row, end_row, first_col;
    // For fused SwiGLU, the panel has GATE_ROWS rows of the gate projection and then the matching
    // rows of the up projection, which are this many rows further down. Otherwise this is 0.
    int up_offset;

    // Returns the row of `values` for the panel's row r, or -1 past the end.
    __device__ __forceinline__ int source_row(int r) const {
        const bool second = up_offset && r >= GATE_ROWS;
        const int row = first_row + r - (second ? GATE_ROWS : 0);
        return row >= end_row ? -1 : index ? index[row] : row + (second ? up_offset : 0);
    }
};

struct GemmTile {
    OperandPanel left, right;
    int depth;
    int64_t out_row;
    int out_col, rows, cols; // a tile with no rows is skipped
    bool last;               // this tile number is past the end, as are all higher ones
};

// Tiles are numbered in column-major order within bands of this many tile rows (swizzling). So
// concurrent tiles cover a nearly square region, and find most of their operands in L2.
constexpr int SWIZZLE_ROWS = 16;

// Sets the tile's size and first column, and returns its first row. A full tile is ROWS x width.
template <int ROWS>
__device__ __forceinline__ int swizzle_tile(GemmTile &tile, int tile_index, int rows, int cols,
                                            int width) {
    const int down = (rows + ROWS - 1) / ROWS, across = (cols + width - 1) / width;
    if (tile_index >= down * across)
        return 0;
    const int top = tile_index / (SWIZZLE_ROWS * across) * SWIZZLE_ROWS,
              height = min(SWIZZLE_ROWS, down - top), within = tile_index - top * across,
              row = (top + within % height) * ROWS;
    tile.out_col = within / height * width;
    tile.rows = min(ROWS, rows - row);
    tile.cols = min(width, cols - tile.out_col);
    return row;
}

// Returns the output tile with this number. The whole warp calls this. With `gate_and_up`, the
// weights are transposed, and a tile covers the same columns of the gate and up projections. The
// returned tile then describes the gate columns.
template <int ROWS, int COLS>
__device__ __forceinline__ GemmTile find_tile(const GroupedMatmulArgs &a, int number,
                                              bool gate_and_up = false) {
    const int all_cols = (int)a.out.cols, depth = (int)a.x.cols,
              across = (all_cols + COLS - 1) / COLS, cols = gate_and_up ? all_cols / 2 : all_cols;
    const ExpertGroup group = group_of_row_tile<ROWS>(a.offsets, number / across);
    GemmTile tile = {.depth = depth, .last = group.number == a.offsets.cols - 1};
    const int row =
        group.first_row + swizzle_tile<ROWS>(tile, number - group.first_row_tile * across,
                                             group.rows, cols, gate_and_up ? COLS / 2 : COLS);
    tile.out_row = row;
    tile.left = {&a.x, row_of<int32_t>(a.x_rows, 0), row, row + tile.rows, 0};
    const int first = a.transpose ? group.number * all_cols + tile.out_col : group.number * depth;
    tile.right = {&a.weights,
                  nullptr,
                  first,
                  first + (a.transpose ? tile.cols : depth),
                  a.transpose ? 0 : tile.out_col,
                  gate_and_up ? cols : 0};
    return tile;
}

template <int ROWS, int COLS>
__device__ __forceinline__ GemmTile find_tile(const GroupedWeightGradArgs &a, int number) {
    const int rows = (int)a.dy.cols, cols = (int)a.x.cols,
              each = (rows + ROWS - 1) / ROWS * ((cols + COLS - 1) / COLS), expert = number / each;
    const int first = row_of<int32_t>(a.offsets, 0)[expert],
              end = row_of<int32_t>(a.offsets, 0)[expert + 1];
    GemmTile tile = {.depth = end - first};
    const int row = swizzle_tile<ROWS>(tile, number % each, rows, cols, COLS);
    tile.out_row = (int64_t)expert * rows + row;
    tile.left = {&a.dy, row_of<int32_t>(a.dy_rows, 0), first, end, row};
    tile.right = {&a.x, row_of<int32_t>(a.x_rows, 0), first, end, tile.out_col};
    if (a.accumulate && !tile.depth)
        tile.rows = 0;
    return tile;
}
