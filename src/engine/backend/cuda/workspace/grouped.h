// How the experts' products are done, and the workspace for it.
#pragma once

#include "engine/backend/cuda/workspace/library.h"

#ifdef __cplusplus
extern "C" {
#endif

// Groups of rows are cut into strips, though only the GPU knows their sizes. A group's strips are
// numbered from here. That wastes at most one number for each group, and needs no running sum: any
// block can find its own group.
ANYWHERE int64_t first_row_tile(int64_t rows_before, int64_t group, int height) {
    return rows_before / height + group;
}

// A factor in MXFP8 has one of these forms. Without native products it is multiplied in BF16,
// which holds exactly what its codes would decode to.
typedef struct {
    Tensor rounded;  // laid out as its source is
    PackedMx packed; // each group is a factor of its own: see packed_group()
} QuantizedOperand;

// Of a group that has that shape before it is padded. With `down`, its depth is its rows.
ANYWHERE PackedMx packed_group(PackedMx whole, int64_t row_tile, int64_t rows, int64_t cols,
                               bool colwise) {
    const int64_t height = round_up(rows, PACKED_TILE), width = round_up(cols, PACKED_TILE);
    return packed_part(whole, row_tile * PACKED_TILE * width, colwise ? width : height,
                       colwise ? height : width);
}

typedef struct {
    CublasWorkspace cublas;
    Tensor sums; // F32, for one expert, where the library cannot write to the output itself
} NativeWorkspace;

// What of Gating the tensor cores' kernel does as it writes a tile.
typedef enum { EPILOGUE_NONE, EPILOGUE_SWIGLU, EPILOGUE_DSWIGLU } GroupedEpilogue;

enum { GROUPED_TILE_COLS = 256 };

typedef struct {
    GroupedEpilogue epilogue;
    Tensor dscale_parts;     // F32 [R, tiles across]
    int64_t experts_at_once; // whose weights are quantised
    QuantizedOperand x, weights;
    NativeWorkspace native;
} GroupedWorkspace;

GroupedWorkspace grouped_workspace(const Backend *backend, const GroupedMatmulArgs *args,
                                   Workspace *workspace);

typedef struct {
    QuantizedOperand dy, x;
    NativeWorkspace native;
} WeightGradWorkspace;

// Only for MXFP8.
WeightGradWorkspace weight_grad_workspace(const Backend *backend, const GroupedWeightGradArgs *args,
                                          Workspace *workspace);

ANYWHERE int64_t weight_grad_rows(const GroupedWeightGradArgs *a) {
    return tensor_present(a->x_rows) ? a->x_rows.rows : a->x.rows;
}

#ifdef __cplusplus
}
#endif
