#include "engine/backend/cuda/workspace/library.h"

// The maximum is what NVIDIA recommends for Hopper and Blackwell. A GEMM of under a billion FLOPs
// gets less, since the workspace could only serve to split an already short K.
enum { MAX_CUBLAS_BYTES = 32 << 20, MIN_CUBLAS_BYTES = 16 << 10, MIN_FP8_CUBLAS_BYTES = 1 << 20 };

CublasWorkspace take_cublas_workspace(Workspace *workspace, int64_t m, int64_t n, int64_t depth,
                                      bool packed) {
    int64_t bytes = packed ? MIN_FP8_CUBLAS_BYTES : MIN_CUBLAS_BYTES;
    while (bytes < MAX_CUBLAS_BYTES && 16 * (double)bytes < (double)m * (double)n * (double)depth)
        bytes *= 2;
    return (CublasWorkspace){workspace_take(workspace, bytes), bytes};
}

PackedMx take_packed(Workspace *workspace, int64_t outer, int64_t depth) {
    PackedMx packed = {.outer = round_up(outer, PACKED_TILE),
                       .depth = round_up(depth, PACKED_TILE)};
    packed.codes = workspace_take(workspace, packed.outer * packed.depth);
    packed.scales = workspace_take(workspace, packed.outer * packed.depth / MX_BLOCK);
    return packed;
}

Tensor take_matrix(Workspace *workspace, Dtype dtype, int64_t rows, int64_t cols) {
    const int64_t stride = round_up(cols, 8);
    return (Tensor){workspace_take(workspace, rows * stride * dtype_size(dtype)), dtype, rows, cols,
                    stride};
}

bool is_fp8_gemm_aligned(Tensor t, int64_t step) {
    const uintptr_t bits = (uintptr_t)t.data | (uintptr_t)((t.stride | step) * dtype_size(t.dtype));
    return !tensor_present(t) || (bits % 16 == 0 && t.cols % PACKED_COLS == 0);
}
