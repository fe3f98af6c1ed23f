// The experts' products as numbered tasks, each of which makes one tile of the output.
#pragma once

#include "engine/backend/cuda/kernels/grouped/groups.cuh"

constexpr int TWIN_LANES = GROUPED_TILE_COLS / 2;

// What a task reads of one factor.
struct Panel {
    const Tensor *values;
    const int32_t *index; // optional
    int first_row, end_row, first_col;
    int twin; // if not 0, its rows from TWIN_LANES on are its first ones, but this much further
              // down

    // Where its row r is in `values`; -1 past the last.
    __device__ __forceinline__ int source_row(int r) const {
        const bool second = twin && r >= TWIN_LANES;
        const int row = first_row + r - (second ? TWIN_LANES : 0);
        return row >= end_row ? -1 : index ? index[row] : row + (second ? twin : 0);
    }
};

struct Task {
    Panel left, right;
    int depth;
    int64_t out_row;
    int out_col, rows, cols; // a task with no rows has nothing to do
    bool last;               // and nor has any with a higher number
};

// Tasks go down a band of this many tiles, and then across. So those that run at one time make a
// near square of the output, and find most of their factors in L2.
constexpr int BAND = 16;

// Sets the task's size and column, and returns its row. Tiles are ROWS x width.
template <int ROWS>
__device__ __forceinline__ int place_tile(Task &task, int tile, int rows, int cols, int width) {
    const int down = (rows + ROWS - 1) / ROWS, across = (cols + width - 1) / width;
    if (tile >= down * across)
        return 0;
    const int top = tile / (BAND * across) * BAND, height = min(BAND, down - top),
              within = tile - top * across, row = (top + within % height) * ROWS;
    task.out_col = within / height * width;
    task.rows = min(ROWS, rows - row);
    task.cols = min(width, cols - task.out_col);
    return row;
}

// For whole warps. With `twins` the weights are transposed, and a task has the same columns of both
// halves of the output. It is described by the first.
template <int ROWS, int COLS>
__device__ __forceinline__ Task find_task(const GroupedMatmulArgs &a, int number,
                                          bool twins = false) {
    const int all_cols = (int)a.out.cols, depth = (int)a.x.cols,
              across = (all_cols + COLS - 1) / COLS, cols = twins ? all_cols / 2 : all_cols;
    const Group group = group_of_strip<ROWS>(a.offsets, number / across);
    Task task = {.depth = depth, .last = group.number == a.offsets.cols - 1};
    const int row = group.first_row + place_tile<ROWS>(task, number - group.first_strip * across,
                                                       group.rows, cols, twins ? COLS / 2 : COLS);
    task.out_row = row;
    task.left = {&a.x, row_of<int32_t>(a.x_rows, 0), row, row + task.rows, 0};
    const int first = a.transpose ? group.number * all_cols + task.out_col : group.number * depth;
    task.right = {&a.weights,
                  nullptr,
                  first,
                  first + (a.transpose ? task.cols : depth),
                  a.transpose ? 0 : task.out_col,
                  twins ? cols : 0};
    return task;
}

template <int ROWS, int COLS>
__device__ __forceinline__ Task find_task(const GroupedWeightGradArgs &a, int number) {
    const int rows = (int)a.dy.cols, cols = (int)a.x.cols,
              each = (rows + ROWS - 1) / ROWS * ((cols + COLS - 1) / COLS), expert = number / each;
    const int first = row_of<int32_t>(a.offsets, 0)[expert],
              end = row_of<int32_t>(a.offsets, 0)[expert + 1];
    Task task = {.depth = end - first};
    const int row = place_tile<ROWS>(task, number % each, rows, cols, COLS);
    task.out_row = (int64_t)expert * rows + row;
    task.left = {&a.dy, row_of<int32_t>(a.dy_rows, 0), first, end, row};
    task.right = {&a.x, row_of<int32_t>(a.x_rows, 0), first, end, task.out_col};
    if (a.accumulate && !task.depth)
        task.rows = 0;
    return task;
}
