// ---- Grouped GEMMs
#pragma once

#include "engine/backend/cuda/workspace/library.h"

#ifdef __cplusplus
extern "C" {
#endif

// Returns the number of a group's first row tile. Only the GPU knows the group sizes. This formula
// wastes at most one tile number per group, but needs no prefix sum to map a tile to its group.
ANYWHERE int64_t first_row_tile(int64_t rows_before, int64_t group, int height) {
    return rows_before / height + group;
}

// An MXFP8 operand has one of two forms. Without hardware support it is multiplied in BF16, which
// represents the dequantized values exactly.
typedef struct {
    Tensor rounded;  // BF16, in the layout of the source
    PackedMx packed; // each group is a separate operand; see packed_group()
} QuantizedOperand;

// Returns one group's operand, given its unpadded shape. With `colwise`, its rows are K.
ANYWHERE PackedMx packed_group(PackedMx whole, int64_t row_tile, int64_t rows, int64_t cols,
                               bool colwise) {
    const int64_t height = round_up(rows, PACKED_TILE), width = round_up(cols, PACKED_TILE);
    return packed_part(whole, row_tile * PACKED_TILE * width, colwise ? width : height,
                       colwise ? height : width);
}

typedef struct {
    CublasWorkspace cublas;
    Tensor sums; // F32 output for one expert, used if cuBLASLt cannot write the real output
} NativeWorkspace;

// The part of Gating that the tensor-core kernel fuses into its epilogue.
typedef enum { EPILOGUE_NONE, EPILOGUE_SWIGLU, EPILOGUE_DSWIGLU } GroupedEpilogue;

enum { GROUPED_TILE_COLS = 256 };

typedef struct {
    GroupedEpilogue epilogue;
    Tensor dscale_parts;     // F32 [R, column tiles]: partial sums of the gradient of the scale
    int64_t experts_at_once; // how many experts' weights are quantized together
    QuantizedOperand x, weights;
    NativeWorkspace native;
} GroupedWorkspace;

GroupedWorkspace grouped_workspace(const Backend *backend, const GroupedMatmulArgs *args,
                                   Workspace *workspace);

typedef struct {
    QuantizedOperand dy, x;
    NativeWorkspace native;
} WeightGradWorkspace;

// The weight gradient needs a workspace only in MXFP8.
WeightGradWorkspace weight_grad_workspace(const Backend *backend, const GroupedWeightGradArgs *args,
                                          Workspace *workspace);

ANYWHERE int64_t weight_grad_rows(const GroupedWeightGradArgs *a) {
    return tensor_present(a->x_rows) ? a->x_rows.rows : a->x.rows;
}

#ifdef __cplusplus
}
#endif
