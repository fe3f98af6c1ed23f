// How a product is brought to a form that cuBLASLt has, and the workspace for that.
#pragma once

#include "engine/backend/cuda/workspace/library.h"

typedef enum {
    FORMAT_AS_IS,   // the library reads it where it is
    FORMAT_ROUNDED, // BF16 [lanes, depth]: what its MXFP8 codes would decode to
    FORMAT_PACKED,  // those codes
    FORMAT_SLICED,  // F32 as BF16 slices, one after another along the depth
} OperandFormat;

// An F32 is exactly the sum of three BF16 slices, so the tensor cores can take it. Beside a BF16
// factor each slice makes a product. Two F32 factors make one, of the six pairs that FP32 can see.
enum { SLICES = 3, SLICE_PAIRS = 6 };

typedef struct {
    OperandFormat format;
    Tensor copy; // rounded or sliced
    int slices;
    PackedMx packed;
} OperandWorkspace;

// Unless the library takes the op as it is, it goes an item at a time, and in panels along the
// longer side of `out`. Then no copy has more lanes than a panel or the shorter side.
typedef struct {
    bool direct;
    int64_t rows, cols; // of a panel
    OperandWorkspace a, b;
    Tensor sums; // F32, for a panel; it has no rows if the library writes to `out`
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
