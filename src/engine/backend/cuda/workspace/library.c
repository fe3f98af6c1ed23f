#include "engine/backend/cuda/workspace/library.h"

// The most is what NVIDIA recommends for Hopper and Blackwell. Products of under a billion
// operations get less, since all they could do with it is split a short sum.
enum { MAX_ROOM = 32 << 20, MIN_ROOM = 16 << 10, MIN_PACKED_ROOM = 1 << 20 };

LibraryWorkspace take_library_workspace(Workspace *workspace, int64_t m, int64_t n, int64_t depth,
                                        bool packed) {
    int64_t bytes = packed ? MIN_PACKED_ROOM : MIN_ROOM;
    while (bytes < MAX_ROOM && 16 * (double)bytes < (double)m * (double)n * (double)depth)
        bytes *= 2;
    return (LibraryWorkspace){workspace_take(workspace, bytes), bytes};
}

PackedMx take_packed(Workspace *workspace, int64_t lanes, int64_t depth) {
    PackedMx packed = {.lanes = round_up(lanes, PACKED_TILE),
                       .depth = round_up(depth, PACKED_TILE)};
    packed.codes = workspace_take(workspace, packed.lanes * packed.depth);
    packed.scales = workspace_take(workspace, packed.lanes * packed.depth / MX_BLOCK);
    return packed;
}

Tensor take_matrix(Workspace *workspace, Dtype dtype, int64_t rows, int64_t cols) {
    const int64_t stride = round_up(cols, 8);
    return (Tensor){workspace_take(workspace, rows * stride * dtype_size(dtype)), dtype, rows, cols,
                    stride};
}

bool suits_packed(Tensor t, int64_t step) {
    const uintptr_t bits = (uintptr_t)t.data | (uintptr_t)((t.stride | step) * dtype_size(t.dtype));
    return !tensor_present(t) || (bits % 16 == 0 && t.cols % PACKED_COLS == 0);
}
