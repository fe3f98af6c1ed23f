// ---- cuBLASLt's workspace, and its layout for MXFP8 operands
#pragma once

#ifdef __cplusplus
extern "C" {
#endif

#include "engine/backend/backend.h"

typedef struct {
    void *memory;
    int64_t bytes;
} CublasWorkspace;

// Takes at most 32 MiB, which serves any number of consecutive GEMMs of up to about this size.
CublasWorkspace take_cublas_workspace(Workspace *workspace, int64_t m, int64_t n, int64_t depth,
                                      bool packed);

enum { PACKED_TILE = 128 };
enum { PACKED_COLS = 16 }; // the N of a GEMM on packed operands is a multiple of this

// An MXFP8 operand packed for cuBLASLt. `outer` is the GEMM's M or N, and `depth` is its K. Both
// are zero-padded to whole tiles, so an operand may also start at any multiple of 128 along
// `outer`.
typedef struct {
    uint8_t *codes;  // E4M3 [outer, depth]
    uint8_t *scales; // outer * depth / 32 bytes, ordered by packed_scale_index()
    int64_t outer, depth;
} PackedMx;

// Rounds both sizes up to whole tiles.
PackedMx take_packed(Workspace *workspace, int64_t outer, int64_t depth);

// Takes a matrix whose rows are aligned to 16 bytes.
Tensor take_matrix(Workspace *workspace, Dtype dtype, int64_t rows, int64_t cols);

// Returns whether `t` is absent, or aligned as the output of an FP8 GEMM must be. A dry run's
// addresses have the same alignment as a real run's, so the planner gets the same answer.
bool is_fp8_gemm_aligned(Tensor t, int64_t step);

// Returns the operand that starts `first` codes into `whole`. The sizes are multiples of 128, and
// `first` is a multiple of 128 * 128.
ANYWHERE PackedMx packed_part(PackedMx whole, int64_t first, int64_t outer, int64_t depth) {
    const PackedMx part = {whole.codes + first, whole.scales + first / MX_BLOCK, outer, depth};
    return part;
}

// Returns the index of the scale of code [outer, k]. Tiles of 128 outer indices by 4 blocks are
// consecutive along K. Within a tile, outer indices i, i + 32, i + 64 and i + 96 share 16 bytes.
ANYWHERE int64_t packed_scale_index(int64_t depth, int64_t outer, int64_t k) {
    const int64_t tile = (outer >> 7) * (depth >> 7) + (k >> 7);
    return tile * 512 + (outer & 31) * 16 + (outer >> 5 & 3) * 4 + (k >> 5 & 3);
}

#ifdef __cplusplus
}
#endif
