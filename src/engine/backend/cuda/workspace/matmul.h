// ---- Dense GEMMs, whose operands may need converting to a format that cuBLASLt supports
#pragma once

#include "engine/backend/cuda/workspace/library.h"

typedef enum {
    FORMAT_AS_IS,   // cuBLASLt reads the operand in place
    FORMAT_ROUNDED, // BF16 [outer, depth]: quantized to MXFP8 and dequantized again
    FORMAT_PACKED,  // MXFP8, as a PackedMx
    FORMAT_SLICED,  // F32 split into BF16 slices, concatenated along K
} OperandFormat;

// An F32 value is exactly the sum of three BF16 slices, which the tensor cores can multiply. With a
// BF16 operand, each slice takes one GEMM. Two F32 operands take a single GEMM over the six pairs
// of slices that matter at FP32 precision.
enum { SLICES = 3, SLICE_PAIRS = 6 };

typedef struct {
    OperandFormat format;
    Tensor copy; // holds a rounded or sliced operand
    int slices;
    PackedMx packed;
} OperandWorkspace;

// Unless cuBLASLt can run the op directly, it runs one batch item at a time, in panels along the
// longer side of `out`. That limits the outer size of each copy to a panel or the shorter side.
typedef struct {
    bool direct;
    int64_t rows, cols; // the size of a panel
    OperandWorkspace a, b;
    Tensor sums; // F32 output for one panel; it has no rows if cuBLASLt writes to `out`
    CublasWorkspace cublas;
} MatmulWorkspace;

MatmulWorkspace matmul_workspace(const Backend *backend, const MatmulArgs *args,
                                 Workspace *workspace);

static inline int64_t matmul_depth(const MatmulArgs *a) {
    return a->transpose_a ? a->a.rows : a->a.cols;
}

// Each slice starts on a multiple of 16 bytes.
static inline int64_t slice_depth(int64_t depth) {
    return round_up(depth, 8);
}
